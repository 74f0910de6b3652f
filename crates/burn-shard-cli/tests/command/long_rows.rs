//! Rows that are longer than the sequence, or that hold several.

use serde_json::{Value, json};

use crate::support::*;

const PREVIEW: &str = "--model @llama --data rows.jsonl";

fn printed(scratch: &Scratch, args: &str) -> Vec<[Vec<i64>; 2]> {
    let lines = scratch.run(&format!("preview --json {args}")).0;
    let row = |line: &str| {
        let row: Value = serde_json::from_str(line).unwrap();
        ["input_ids", "labels"].map(|key| serde_json::from_value(row[key].clone()).unwrap())
    };
    lines.lines().map(row).collect()
}

#[test]
fn a_text_is_split_so_that_each_token_is_predicted_once() {
    let scratch = Scratch::new();
    scratch.make_llama("long", [1, 8, 8, 1, 8]);
    let text = String::from_iter((0..60).map(|line| format!("Line {line} of the café's log. ")));
    scratch.write_rows("rows.jsonl", [json!({"text": text})]);
    let [[whole, _]] = &printed(&scratch, "--model long --data rows.jsonl")[..] else {
        panic!("it fits");
    };
    for (flag, limit) in [("", 256), ("--seq-len 2", 2), ("--seq-len 37", 37)] {
        let pieces = printed(&scratch, &format!("{PREVIEW} {flag}"));
        assert!(pieces.iter().all(|[ids, _]| ids.len() <= limit));
        let pairs = pieces
            .iter()
            .flat_map(|[ids, labels]| ids.iter().zip(&labels[1..]));
        assert!(pairs.eq(whole.iter().zip(&whole[1..])));
    }
    assert_eq!(scratch.eval(PREVIEW)["tokens"], whole.len() - 1);
}

#[test]
fn each_piece_begins_with_the_bos_token() {
    let scratch = Scratch::new();
    scratch.copy_model("llama", "model", |_| ());
    scratch.edit_json("model/tokenizer.json", |tokenizer| {
        tokenizer["post_processor"] = json!({
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<|start|>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
            "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<|start|>": {"id": "<|start|>", "ids": [257], "tokens": ["<|start|>"]}},
        });
    });
    scratch.write_rows("rows.jsonl", [json!({"text": "abcdef"})]);
    assert_eq!(
        scratch.rows("--model model --data rows.jsonl --seq-len 4"),
        ["<|start|>⟦abc⟧", "<|start|>c⟦de⟧", "<|start|>e⟦f<|end|>⟧"]
    );
}

#[test]
fn another_row_loses_its_end_only_if_that_was_asked_for() {
    let scratch = Scratch::new();
    let row = |reply: String| json!({"prompt": "Go", "completion": reply});
    scratch.write_rows("rows.jsonl", [row("ok".into()), row("x".repeat(300))]);
    scratch.refuses(
        &format!("eval {PREVIEW}"),
        "line 2: it is longer than the sequence of 256 tokens",
    );
    scratch.refuses(
        &format!("eval {PREVIEW} --seq-len 100 --long-rows refuse"),
        "--long-rows",
    );
    // Each prompt has 21 tokens, and each reply ends with two.
    for (flags, tokens) in [
        ("--seq-len 100", 4 + 79),
        ("--long-rows truncate", 4 + 235),
        ("--long-rows drop", 4),
        ("--long-rows split --seq-len 10", 4 + 302),
    ] {
        assert_eq!(
            scratch.eval(&format!("{PREVIEW} {flags}"))["tokens"],
            tokens,
            "{flags}"
        );
    }
}

#[test]
fn packed_sequences_do_not_see_each_other() {
    let scratch = Scratch::new();
    scratch.write_rows(
        "apart.jsonl",
        [
            json!({"input_ids": [5, 6, 7]}),
            json!({"input_ids": [8, 9, 10, 11]}),
        ],
    );
    let want = scratch.eval("--model @llama --data apart.jsonl");
    let packed = |name: &str, bounds: Value| {
        let row = json!({"input_ids": [5, 6, 7, 8, 9, 10, 11, 0], "attention_mask": [1, 1, 1, 1, 1, 1, 1, 0], name: bounds});
        scratch.write_rows("rows.jsonl", [row]);
    };
    for (name, bounds) in [
        ("position_ids", json!([0, 1, 2, 0, 1, 2, 3, 1])),
        ("seq_lengths", json!([3, 4])),
    ] {
        packed(name, bounds);
        assert_eq!(scratch.eval(PREVIEW), want);
    }
    for (name, bounds) in [
        ("position_ids", json!([0, 1, 2, 7, 8, 9, 10, 11])),
        ("seq_lengths", json!([3, 3])),
        ("cu_seqlens", json!([0, 3, 7])),
    ] {
        packed(name, bounds);
        scratch.refuses(&format!("eval {PREVIEW}"), name);
    }
}

#[test]
fn yarn_stretches_gemmas_context_too() {
    let scratch = Scratch::new();
    scratch.write_rows("rows.jsonl", [json!({"input_ids": Vec::from_iter(0..100)})]);
    let losses = [32, 128].map(|positions| {
        scratch.copy_model("windows/gemma3", "model", |config| {
            config["max_position_embeddings"] = json!(positions);
            config["rope_parameters"] = Value::Null;
            config["rope_scaling"] =
                json!({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32});
        });
        scratch.eval("--model model --data rows.jsonl")
    });
    assert_eq!((&losses[0], &losses[0]["tokens"]), (&losses[1], &json!(99)));
}
