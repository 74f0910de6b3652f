//! `--column`, and the refusals that suggest it.

use crate::support::*;

const PAIR: &str = r#"{"prompt": "Why?", "completion": "So."}"#;

fn tokens(scratch: &Scratch, file: &str, content: &str, flags: &str) -> String {
    scratch.write(file, content);
    scratch
        .run(&format!(
            "preview --model @llama --json --data {file} {flags}"
        ))
        .0
}

#[test]
fn a_refusal_suggests_the_flags_that_give_the_usual_rows() {
    let scratch = Scratch::new();
    let chat = r#"[{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So."}]"#;
    for (file, content, usual) in [
        (
            "a.jsonl",
            r#"{"Answer": "So.", "id": "7", "Question": "Why?"}"#,
            PAIR,
        ),
        (
            "a.jsonl",
            r#"{"instruction": "Why?", "response": "So."}"#,
            PAIR,
        ),
        (
            "a.jsonl",
            r#"{"frage": "Why?", "antwort": "So.", "n": 3}"#,
            PAIR,
        ),
        (
            "a.jsonl",
            &format!(r#"{{"source": "web", "talk": {chat}}}"#),
            PAIR,
        ),
        (
            "a.jsonl",
            r#"{"instruction": "Why?", "context": "c", "response": "So.", "category": "qa"}"#,
            r#"{"instruction": "Why?", "input": "c", "output": "So."}"#,
        ),
        (
            "a.jsonl",
            r#"{"title": "t", "url": "u", "content": "abc"}"#,
            r#"{"text": "abc"}"#,
        ),
        ("a.csv", "My data\n\nID;Question;Answer\n1;Why?;So.\n", PAIR),
        ("a.csv", "User Message,Bot Message\nWhy?,So.\n", PAIR),
        (
            "a.csv",
            &format!("dialog\n\"{}\"\n", chat.replace('"', "\"\"")),
            PAIR,
        ),
    ] {
        scratch.write(file, content);
        let output = scratch
            .command(&format!("eval --model @llama --data {file}"))
            .output()
            .unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        let (_, flags) = said.split_once(" try ").unwrap_or_else(|| panic!("{said}"));
        assert_eq!(
            tokens(&scratch, file, content, flags),
            tokens(&scratch, "usual.jsonl", usual, ""),
            "{flags}"
        );
    }
}

#[test]
fn columns_may_swap_or_take_the_place_of_a_field() {
    let scratch = Scratch::new();
    let want = tokens(&scratch, "usual.jsonl", PAIR, "");
    for (file, content, flags) in [
        (
            "a.jsonl",
            r#"{"prompt": "So.", "completion": "Why?"}"#,
            "--column prompt=completion --column completion=prompt",
        ),
        (
            "a.jsonl",
            r#"{"prompt": "other", "text": "Why?", "completion": "So."}"#,
            "--column Prompt=TEXT",
        ),
        (
            "a.csv",
            "prompt,labels\nWhy?,So.\n",
            "--column completion=labels",
        ),
    ] {
        assert_eq!(tokens(&scratch, file, content, flags), want);
    }
    // The evaluation's file has the usual names.
    scratch.run("finetune --model @llama --data a.csv --column completion=labels --eval-data usual.jsonl --out out");
}

#[test]
fn a_column_that_would_do_nothing_is_refused() {
    let scratch = Scratch::new();
    scratch.write("a.jsonl", PAIR);
    for (flags, cause) in [
        ("prompt", "is not FIELD=NAME"),
        ("prompt=questoin", "names a column that is not there"),
        ("question=prompt", "as in --column prompt=question"),
        ("promt=question", "`promt` is not a field"),
        ("text=a --column text=b", "`text` has a column already"),
    ] {
        scratch.refuses(
            &format!("eval --model @llama --data a.jsonl --column {flags}"),
            cause,
        );
    }
}

#[test]
fn a_row_that_lacks_a_named_column_is_refused_for_that() {
    let scratch = Scratch::new();
    for (file, content) in [
        ("a.csv", "id,answer\n1,So.\n"),
        (
            "a.jsonl",
            "{\"question\": \"Why?\", \"answer\": \"So.\"}\n{\"answer\": \"So.\"}",
        ),
    ] {
        scratch.write(file, content);
        scratch.refuses(
            &format!("eval --model @llama --data {file} --column prompt=question --column completion=answer"),
            "--column prompt=question names a column that is not there",
        );
    }
}
