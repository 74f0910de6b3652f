//! `preview`, and `--chat-template`, whose effect it shows.

use serde_json::json;

use crate::support::*;

const ROWS: &str = r#"{"prompt": "Hi", "completion": "Grüß dich"}
{"prompt": "a question that is too long to leave room", "completion": "x"}
{"text": "\u001b[0m ⟧"}"#;
const TEMPLATE: &str = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}\
    {% if add_generation_prompt %}assistant: {% endif %}";

#[test]
fn the_trained_tokens_are_marked_and_all_rows_are_counted() {
    let scratch = Scratch::new();
    scratch.write("rows.jsonl", ROWS);
    let preview = "preview --model @llama --data rows.jsonl --seq-len 40";
    let said = scratch.run(preview).0;
    for want in [
        "row 1: 34 tokens, 13 trained\n  <|start|>user\n  Hi<|end|>\n  <|start|>assistant\n  ⟦Grüß dich<|end|>\n  ⟧\n",
        "row 2: 40 tokens, 0 trained, cut, dropped\n",
        "  \\u001b⟦[0m \\u27e7<|end|>⟧\n",
        "3 rows: 1 cut to 40 tokens, 1 dropped",
    ] {
        assert!(said.contains(want), "{want:?} is not in {said}");
    }
    let said = scratch.run(&format!("{preview} --rows 1")).0;
    assert!(
        !said.contains("row 2") && said.contains("3 rows: 1 cut"),
        "{said}"
    );
    // A run would refuse this, and here is where one sees why.
    let said = scratch
        .run(&format!("{preview} --data @chats.jsonl --seq-len 2"))
        .0;
    assert!(said.contains("cut, dropped"), "{said}");
}

#[test]
fn the_rows_in_json_have_the_loss_of_the_data() {
    let scratch = Scratch::new();
    scratch.write("rows.jsonl", ROWS);
    let data = "--model @llama --data rows.jsonl @chats.jsonl --seq-len 40";
    let (rows, counts) = scratch.run(&format!("preview {data} --json"));
    assert!(
        counts.contains(&format!("{} rows: ", rows.lines().count())),
        "{counts}"
    );
    scratch.write("tokens.jsonl", rows);
    assert_eq!(
        scratch.eval("--model @llama --data tokens.jsonl"),
        scratch.eval(data)
    );
}

#[test]
fn a_template_from_a_file_is_used_and_exported_as_if_the_model_had_it() {
    let scratch = Scratch::new();
    scratch.copy_model("llama", "edited", |_| ());
    scratch.write("edited/chat_template.jinja", TEMPLATE);
    scratch.copy_model("llama", "listed", |_| ());
    let mut config = scratch.json("listed/tokenizer_config.json");
    config["chat_template"] = json!("{{ messages }}");
    scratch.write("listed/tokenizer_config.json", config.to_string());
    scratch.write("own.jinja", format!("\u{feff}{TEMPLATE}"));
    scratch.write("own.json", json!({"chat_template": TEMPLATE}).to_string());

    let flags = "--model listed --chat-template own.jinja";
    scratch.run(&format!(
        "finetune {flags} --data @chats.jsonl --out out --lr 0"
    ));
    assert!(scratch.json("out/model/tokenizer_config.json")["chat_template"].is_null());
    for command in [
        "eval --data @chats.jsonl",
        "preview --data @chats.jsonl",
        "generate --prompt Hi --max-tokens 6",
    ] {
        let said = |model: &str| scratch.run(&format!("{command} {model}")).0;
        let want = said("--model edited");
        assert_ne!(said("--model listed"), want);
        for model in [
            flags,
            "--model listed --chat-template own.json",
            "--model out/model",
        ] {
            assert_eq!(said(model), want);
        }
    }

    for (content, cause) in [
        ("{% for m in messages %}", "bad.jinja: syntax error"),
        ("chatml", "never reads `messages`"),
        ("{}", "JSON without a `chat_template`"),
    ] {
        scratch.write("bad.jinja", content);
        scratch.refuses(
            "preview --model @llama --data @tokens.jsonl --chat-template bad.jinja",
            cause,
        );
    }
}
