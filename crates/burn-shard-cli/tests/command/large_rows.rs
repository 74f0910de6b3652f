//! Rows that are far longer than the sequence, and templates that write too much.

use serde_json::{Value, json};

use crate::support::*;

fn eval(scratch: &Scratch, row: Value) -> Value {
    scratch.write("row.jsonl", row.to_string());
    scratch.eval("--model @llama --devices plain --data row.jsonl --long-rows truncate")
}

#[test]
fn a_long_chat_has_the_tokens_of_its_start() {
    let chat = |turns: usize| {
        let role = |turn: usize| ["user", "assistant"][turn % 2];
        let message = |turn| json!({"role": role(turn), "content": format!("Turn {turn}.")});
        json!({"messages": Vec::from_iter((0..turns).map(message))})
    };
    let scratch = Scratch::new();
    assert_eq!(eval(&scratch, chat(10_000)), eval(&scratch, chat(30)));
}

#[test]
fn a_long_text_has_the_tokens_of_its_start() {
    let text = |bytes: usize| json!({"text": "Naïve café. ".repeat(bytes / 14)});
    let scratch = Scratch::new();
    assert_eq!(eval(&scratch, text(15 << 20)), eval(&scratch, text(1000)));
}

#[test]
fn a_template_that_writes_without_end_is_refused() {
    let scratch = Scratch::new();
    scratch.copy_model("llama", "model", |_| ());
    let endless = "{% for i in range(99999) %}{{ 'x' * 99999 }}{% endfor %}";
    scratch.write("model/chat_template.jinja", endless);
    scratch.refuses(
        "eval --model model --data @chats.jsonl",
        "more than 128 MiB",
    );
}
