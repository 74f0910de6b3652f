//! Values arrive as they are written, and a file that cannot be read is named.

use serde_json::json;

use crate::support::*;

fn scratch() -> Scratch {
    let scratch = Scratch::new();
    scratch.write(
        "bare.jinja",
        "{% for m in messages %}{{ m.content }}|{% endfor %}",
    );
    scratch
}

fn rows(scratch: &Scratch, data: &str) -> Vec<String> {
    scratch.rows(&format!(
        "--model @llama --chat-template bare.jinja --data {data}"
    ))
}

#[test]
fn a_number_keeps_its_spelling() {
    let scratch = scratch();
    scratch.write(
        "rows.jsonl",
        r#"{"prompt": 1.50, "Answer": 1208925819614629174706176}
           {"messages": [{"role": "user", "content": 1e3}, {"from": "gpt", "value": -0.10, "weight": 1.0}]}"#,
    );
    assert_eq!(
        rows(&scratch, "rows.jsonl --column completion=answer"),
        ["1.50|⟦1208925819614629174706176|⟧", "1e3|⟦-0.10|⟧"]
    );
    let call = r#"{"role": "assistant", "tool_calls": {"name": "f", "arguments": {"n": 1208925819614629174706176}}}"#;
    scratch.write("rows.jsonl", format!(r#"{{"messages": [{call}]}}"#));
    scratch.refuses(
        "preview --model @llama --data rows.jsonl",
        "more than 64 bits",
    );
}

#[test]
fn a_tsv_file_may_be_quoted_or_not() {
    let scratch = scratch();
    for (cells, want) in [
        (
            "\"Hamlet\" by?\tHim\n\"To be\tor not\n5\" long?\tyes\n",
            &[
                "\"Hamlet\" by?|⟦Him|⟧",
                "\"To be|⟦or not|⟧",
                "5\" long?|⟦yes|⟧",
            ][..],
        ),
        ("\"Open\tend", &["\"Open|⟦end|⟧"]),
        ("\"\"\"A\"\" b\"\t\"c\nd\"\n", &["\"A\" b|⟦c\nd|⟧"]),
    ] {
        scratch.write("rows.tsv", format!("prompt\tcompletion\n{cells}"));
        assert_eq!(rows(&scratch, "rows.tsv"), want);
    }
    for (content, cause) in [
        (
            "prompt\tcompletion\na\t\"b\nc\td\"\n",
            "line 2: it is ambiguous",
        ),
        (
            "prompt,completion\na,b\n\"Hamlet\" by?,Him\n",
            "line 3: text follows the closing quote",
        ),
    ] {
        scratch.write("rows.tsv", content);
        scratch.refuses("preview --model @llama --data rows.tsv", cause);
    }
}

#[test]
fn parquets_bytes_are_text_and_its_other_columns_do_no_harm() {
    let (scratch, file) = (scratch(), "@parquet/odd-columns.parquet");
    assert_eq!(rows(&scratch, file), ["Café?|⟦0.1|⟧"]);
    let args = format!("preview --model @llama --data {file}");
    assert!(!scratch.run(&args).1.contains("panicked"));
    scratch.refuses(
        &format!("{args} --column prompt=picture"),
        "`prompt` is not a string",
    );
}

#[cfg(target_os = "linux")]
#[test]
fn a_small_file_that_stands_for_gigabytes_is_refused_within_one() {
    let scratch = Scratch::new();
    scratch.copy_folder(case("adapters/names"), "adapter");
    let refuses = |args: &str, cause: &str| {
        let args = format!("preview --model @qwen2 {args}");
        let output = scratch
            .in_shell(r#"ulimit -d 1048576; exec "$@""#, &args)
            .output()
            .unwrap();
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(1) && error.contains(cause),
            "{args}: {error}"
        );
    };
    for name in ["long-list", "long-list-among-short", "repeated-string"] {
        refuses(
            &format!("--data @parquet/{name}.parquet"),
            "a row may have at most",
        );
    }
    let ones = format!("[{}1]", "1,".repeat(8_000_000));
    scratch.write("a.jsonl", format!(r#"{{"input_ids": {ones}}}"#));
    scratch.write("b.jsonl", format!(r#"{{"input_ids": "{ones}"}}"#));
    scratch.write("c.csv", format!("input_ids\n\"{ones}\""));
    for name in ["a.jsonl", "b.jsonl", "c.csv"] {
        refuses(&format!("--data {name}"), "4 million values");
    }
    for (pattern, count, cause) in [
        (r"\pL{150}", 1000, "too large"),
        ("a", 20_000, "at most 10000"),
    ] {
        scratch.edit_json("adapter/adapter_config.json", |config| {
            config["rank_pattern"] = (0..count)
                .map(|index| (format!("{pattern}{index}"), json!(2)))
                .collect();
        });
        refuses("--data @tokens.jsonl --adapter adapter", cause);
    }
}

#[test]
fn another_format_is_named_with_a_way_on() {
    let scratch = Scratch::new();
    for (start, cause) in [
        (&b"\x28\xb5\x2f\xfd"[..], "`zstd -d`"),
        (b"\xfd7zXZ\0", "`xz -d`"),
        (b"BZh91AY&SY", "`bzip2 -d`"),
        (b"\xff\xff\xff\xff\x78\0", "Arrow"),
        (b"PK\x03\x04", "save the sheet as CSV"),
        (b"\x80\x04\x95", "pickle"),
        (
            b"version https://git-lfs.github.com/spec/v1\n",
            "`git lfs pull`",
        ),
    ] {
        scratch.write("rows.jsonl", start);
        scratch.refuses("preview --model @llama --data rows.jsonl", cause);
    }
}
