//! One dataset in every spelling and every kind of file, and files that are broken.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use serde_json::{Value, json};

use crate::support::*;

const PAIRS: [[&str; 2]; 3] = [
    ["Two plus two?", "Four, \"exactly\"."],
    ["Translate:\nbonjour; ça va", "hello\nthere"],
    ["1", "2"],
];

fn jsonl(row: impl Fn(&str, &str) -> Value) -> String {
    PAIRS
        .iter()
        .map(|[question, reply]| format!("{}\n", row(question, reply)))
        .collect()
}

fn table(header: &str, separator: &str) -> String {
    let row = |pair: &[&str; 2]| {
        pair.map(|cell| format!("\"{}\"", cell.replace('"', "\"\"")))
            .join(separator)
    };
    format!(
        "{header}\n{}\n",
        PAIRS.iter().map(row).collect::<Vec<_>>().join("\n")
    )
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

fn eval(name: &str, content: impl AsRef<[u8]>) -> Value {
    let scratch = Scratch::new();
    scratch.write(name, content);
    scratch.eval(&format!("--model @llama --devices plain --data {name}"))
}

#[test]
fn a_conversation_gives_one_loss_in_any_spelling_and_any_file() {
    let turn = |role: &str, content: &str| json!({"role": role, "content": content});
    let messages = jsonl(|q, a| json!({"messages": [turn("user", q), turn("assistant", a)]}));
    let want = eval("a.jsonl", &messages);
    // A token for each byte of a reply, for `<|end|>`, and for the line break after that.
    assert_eq!(
        want["tokens"],
        PAIRS
            .iter()
            .map(|[_, reply]| reply.len() + 2)
            .sum::<usize>()
    );

    let rows: Vec<Value> = messages
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let csv = table("prompt,completion", ",");
    let utf16: Vec<u8> = format!("\u{feff}{}", table("prompt\tcompletion", "\t"))
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let in_cells: String = rows
        .iter()
        .map(|row| format!("\"{}\"\n", row["messages"].to_string().replace('"', "\"\"")))
        .collect();
    let files = [
        ("a.jsonl", jsonl(|q, a| json!({"prompt": q, "completion": a, "messages": null})).into_bytes()),
        ("a.jsonl", jsonl(|q, a| json!({"prompt": [turn("user", q)], "completion": [turn("assistant", a)]})).into()),
        ("a.jsonl", jsonl(|q, a| {
            let (instruction, input) = q.split_once('\n').unwrap_or((q, ""));
            json!({"Instruction": instruction, "input": input, "OUTPUT": a})
        }).into()),
        ("a.jsonl", jsonl(|q, a| json!({"conversations": [{"from": "human", "value": q}, {"from": "GPT", "value": a}]})).into()),
        ("a.jsonl", jsonl(|q, a| json!({"messages": [turn("user", q), {"role": "assistant", "content": [{"type": "text", "text": a}]}]})).into()),
        ("a.txt", format!("\u{feff}\r\n{}", messages.replace('\n', "\r\n \r\n")).into()),
        ("a.json", format!("{:#}", json!(rows)).into()),
        ("a.json.gz", gzip(&json!(rows).to_string())),
        ("a.csv", csv.clone().into()),
        ("a.csv", format!("\u{feff}My data, 2026\n\n{},\n", table(" Prompt;COMPLETION ", ";")).replace(",\n", ";\n").replace('\n', "\r\n").into()),
        ("a.csv", format!("messages\n{in_cells}").into()),
        ("a.CSV.gz", gzip(&csv)),
        ("a.txt", utf16),
        ("a.parquet", std::fs::read(case("pairs.parquet")).unwrap()),
    ];
    for (index, (name, content)) in files.into_iter().enumerate() {
        assert_eq!(eval(name, content), want, "file {index}");
    }
}

#[test]
fn a_system_prompt_and_earlier_turns_count_alike_in_any_spelling() {
    let want = eval("a.jsonl", json!({"messages": [
        {"role": "system", "content": "s"}, {"role": "user", "content": "a"}, {"role": "assistant", "content": "bb"},
        {"role": "user", "content": "c"}, {"role": "assistant", "content": "ddd"},
    ]}).to_string());
    assert_eq!(want["tokens"], 4 + 5);
    let turns = [
        ("human", "a"),
        ("gpt", "bb"),
        ("human", "c"),
        ("gpt", "ddd"),
    ]
    .map(|(from, value)| json!({"from": from, "value": value}));
    for row in [
        json!({"system": "s", "history": [["a", "bb"]], "instruction": "c", "output": "ddd"}),
        json!({"system": "s", "conversations": turns}),
    ] {
        assert_eq!(eval("a.json", row.to_string()), want);
    }
}

#[test]
fn a_text_is_its_tokens_and_the_end_of_text() {
    // In this vocabulary, `a` is 64.
    let want = eval(
        "a.jsonl",
        "{\"input_ids\": [64, 65, 66, 256]}\n{\"input_ids\": [67, 256, 0], \"attention_mask\": [1, 1, 0]}",
    );
    for (name, content) in [
        ("a.jsonl", "{\"text\": \"abc\"}\n{\"text\": \"d\"}"),
        ("a.txt", "abc\r\n\r\nd\r\n"),
        ("a.csv", "text,label\nabc,1\nd,0"),
        ("a.csv", "label, text\n1, abc\n0, d"),
    ] {
        assert_eq!(eval(name, content), want, "{name}");
    }
}

#[test]
fn rows_that_lose_tokens_are_counted() {
    let scratch = Scratch::new();
    scratch.write(
        "a.csv",
        format!(
            "id,prompt,completion\n1,a,b\n2,a,{0}\n3,{0},b\n4,a,\n",
            "x".repeat(50)
        ),
    );
    let error = scratch.run("finetune --model @llama --data a.csv --out out --seq-len 30 --batch-size 1 --no-shuffle").1;
    for expected in [
        "2 of 4 rows are truncated to 30 tokens",
        "2 of 4 rows have no target",
        r#"["id"] are not used"#,
        "step 3 has no token",
    ] {
        assert!(error.contains(expected), "{error}");
    }
    assert_eq!(scratch.column("out", "tokens"), [3.0, 10.0, 0.0, 0.0]);
}

#[test]
fn a_broken_file_names_its_line_and_its_cause() {
    let (scratch, good) = (Scratch::new(), "{\"text\": \"ab\"}\n\n");
    let after_good = |row: &str| format!("{good}{row}\n{good}").into_bytes();
    let files = [
        (
            "a.jsonl",
            after_good(r#"{"text": "ab""#),
            "a.jsonl, line 3: the row that starts here is not a JSON object",
        ),
        (
            "a.jsonl",
            after_good(r#"{"input_ids": [1, 263]}"#),
            "line 3: token id 263 is outside the vocabulary of 263",
        ),
        (
            "a.jsonl",
            after_good(r#"{"input_ids": [1, 2], "labels": [1]}"#),
            "line 3: there are 2 `input_ids`, but `labels` has 1",
        ),
        (
            "a.jsonl",
            after_good(r#"{"question": "a"}"#),
            "line 3: a row needs `text`",
        ),
        (
            "a.jsonl",
            after_good(r#"{"text": "a", "instruction": "b", "output": "c"}"#),
            "line 3: it is ambiguous",
        ),
        (
            "a.jsonl",
            after_good(r#"{"prompt": "a", "chosen": "b", "rejected": "c"}"#),
            "line 3: it is preference data",
        ),
        (
            "a.jsonl",
            after_good(r#"{"messages": [{"role": "critic", "content": "a"}]}"#),
            "message 1 of `messages`: the role `critic`",
        ),
        (
            "a.jsonl",
            after_good(r#"{"messages": [{"role": "assistant", "tool_calls": [{}]}]}"#),
            "no place for `tool_calls`",
        ),
        (
            "a.jsonl",
            after_good(&format!("{{\"text\": {}", "[".repeat(500))),
            "line 3: a row may be nested at most",
        ),
        (
            "a.jsonl",
            after_good(&format!("{{\"text\": \"{}\"}}", "a".repeat(17 << 20))),
            "line 3: a row may have at most 16 MiB",
        ),
        (
            "a.jsonl",
            b"{\"text\": \"caf\xe9\"}".to_vec(),
            "line 1: is not UTF-8",
        ),
        (
            "a.jsonl",
            format!(r#"{{"text": "]\"]", "a": {}"#, "[".repeat(127)).into(),
            "line 1: a row may be nested at most 127 deep",
        ),
        (
            "a.json",
            b"[\n{\"text\": \"ab\"},\n".to_vec(),
            "line 3: the file ends inside its array",
        ),
        ("a.jsonl", b"\n".to_vec(), "has no rows"),
        (
            "a.jsonl",
            br#"{"input_ids": [1, 2], "labels": [-100, -100]}"#.to_vec(),
            "no row has a token to predict",
        ),
        (
            "a.csv",
            b"title\r\nprompt,completion\r\n\"a\r\nb\",c\r\n\r\nd,e,f\r\n".to_vec(),
            "a.csv, line 6: the row has 3 cells, but the header 2",
        ),
        (
            "a.csv",
            b"text\na\n\"b\nc\n".to_vec(),
            "a.csv, line 3: a quote in the row that starts here is never closed",
        ),
        (
            "a.csv",
            b"label, text\n1, \"a\"\n".to_vec(),
            "a.csv, line 2: a space stands between a separator and a quote",
        ),
        (
            "a.csv",
            b"text,Text\na,b\n".to_vec(),
            "two columns are named `text`",
        ),
        (
            "a.csv",
            b"question,answer\na,b\n".to_vec(),
            "has no header with the columns",
        ),
        ("a.gz", gzip(&good.repeat(99))[..30].to_vec(), "a.gz: "),
        (
            "a.parquet",
            std::fs::read(case("pairs.parquet")).unwrap()[..200].to_vec(),
            "a.parquet: ",
        ),
        ("a.xlsx", b"PK\x03\x04\0\0".to_vec(), "an Excel workbook"),
        ("a.bin", b"\x01\0\0".to_vec(), "is not JSON, CSV"),
        ("a.csv", b"text\na\nb\0".to_vec(), "line 3: has a NUL byte"),
    ];
    for (name, content, cause) in files {
        scratch.write(name, content);
        scratch.refuses(
            &format!("finetune --model @llama --data {name} --out out"),
            cause,
        );
    }
    assert!(!scratch.path("out").exists());

    scratch.write(
        "both.jsonl",
        r#"{"text": "abcdef", "instruction": "b", "output": "c"}"#,
    );
    let tokens = |format| {
        scratch.eval(&format!(
            "--model @llama --data both.jsonl --data-format {format}"
        ))["tokens"]
            .clone()
    };
    assert_eq!([tokens("text"), tokens("alpaca")], [6, 3]);
}

#[test]
fn without_a_template_only_a_plain_completion_works() {
    let scratch = Scratch::new();
    scratch.copy_model("gpt2", "base", |_| ());
    std::fs::remove_file(scratch.path("base/chat_template.jinja")).unwrap();
    scratch.write("a.jsonl", r#"{"prompt": "ab", "completion": "cd"}"#);
    scratch.write(
        "b.jsonl",
        r#"{"input_ids": [64, 65, 66, 67, 256], "labels": [-100, -100, 66, 67, 256]}"#,
    );
    assert_eq!(
        scratch.eval("--model base --data a.jsonl"),
        scratch.eval("--model base --data b.jsonl")
    );
    scratch.refuses(
        "eval --model base --data @chats.jsonl",
        "line 1: a conversation needs a chat template",
    );
}
