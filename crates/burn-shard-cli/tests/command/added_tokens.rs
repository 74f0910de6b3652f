//! `--add-tokens`. The tiny models have 263 rows for a tokenizer of 258 ids.

use serde_json::json;

use crate::support::*;

const SEVEN: &str = "<a>,<b>,<c>,<d>,<e>,<f>,<tool>";
/// The model, its tables in its files, and a pattern for all its other weights.
const MODELS: [(&str, &[&str], &str); 3] = [
    (
        "llama",
        &["model.embed_tokens.weight", "lm_head.weight"],
        "layers|norm",
    ),
    (
        "qwen2",
        &["model.embed_tokens.weight", "lm_head.weight"],
        "layers|norm",
    ),
    ("gpt2", &["transformer.wte.weight"], r"\.h\.|wpe|ln_f"),
];

/// Qwen2's tokenizer class adds an `<|endoftext|>` of its own.
fn first_new_id(model: &str) -> usize {
    if model == "qwen2" { 259 } else { 258 }
}

fn scratch() -> Scratch {
    let scratch = Scratch::new();
    let texts = [
        "Call <tool> now.",
        "<a><b> and <tool>",
        "x<c><d>",
        "<e>y<f>",
        "<tool>!",
    ];
    scratch.write("data.txt", texts.join("\n"));
    scratch
}

fn finetune(model: &str, flags: &str) -> String {
    format!(
        "finetune --model @{model} --data data.txt --devices cpu:3 --batch-size 5 --schedule constant {flags}"
    )
}

#[test]
fn new_rows_start_at_the_mean_of_the_old() {
    for (model, tables, _) in MODELS {
        let first = first_new_id(model);
        for (tokens, count) in [(SEVEN, 7), ("<a>,<tool>", 2)] {
            let (new_rows, rows) = (first..first + count, (first + count).max(263));
            let scratch = scratch();
            scratch.run(&finetune(
                model,
                &format!("--add-tokens {tokens} --lr 0 --steps 1 --out out"),
            ));
            assert_eq!(scratch.json("out/model/config.json")["vocab_size"], rows);
            let start = tensors(case(model));
            for (name, (shape, values)) in scratch.weights("out") {
                let old = &start[&name].1;
                if !tables.contains(&name.as_str()) {
                    assert_eq!(&values, old);
                    continue;
                }
                assert_eq!(shape[0], rows);
                let width = shape[1];
                let mean = |column| old.iter().skip(column).step_by(width).sum::<f32>() / 263.0;
                for (index, value) in values.into_iter().enumerate() {
                    if new_rows.contains(&(index / width)) {
                        assert!((value - mean(index % width)).abs() < 1e-6);
                    } else {
                        assert_eq!(value, old[index]);
                    }
                }
            }
        }
    }
}

#[test]
fn training_only_the_new_rows_leaves_the_others_bit_equal() {
    for (model, tables, others) in MODELS {
        let start = tensors(case(model));
        let first = first_new_id(model);
        let tables = tables.iter().filter(|name| start.contains_key(**name));
        let slices: String = tables
            .clone()
            .map(|name| format!(" --freeze-slice {name}:0:0..{first}"))
            .collect();
        for only_new in [
            format!("--freeze {others} {slices}"),
            "--lora-rank 2".to_owned(),
        ] {
            let scratch = scratch();
            let flags = format!(
                "--add-tokens {SEVEN} --lr 0.01 --weight-decay 0.5 --steps 3 --out out {only_new}"
            );
            scratch.run(&finetune(model, &flags));
            let trained = scratch.weights("out");
            for name in tables.clone() {
                let (shape, values) = &trained[*name];
                let (old, new) = values.split_at(first * shape[1]);
                assert_eq!(old, &start[*name].1[..old.len()]);
                assert_ne!(
                    new[..shape[1]],
                    new[6 * shape[1]..],
                    "the new rows began alike"
                );
                if only_new.contains("lora") {
                    let adapter = tensors(scratch.path("out/adapter/adapter_model.safetensors"));
                    assert_eq!(adapter[&format!("base_model.model.{name}")], trained[*name]);
                }
            }
        }
    }
}

#[test]
fn the_export_tokenizes_as_the_run_did_and_a_resume_has_the_same_bits() {
    let scratch = scratch();
    scratch.copy_model("llama", "declared", |_| ());
    let mut config = scratch.json("declared/tokenizer_config.json");
    config["added_tokens_decoder"] = json!({"258": {"content": "<pad>", "special": true}});
    scratch.write("declared/tokenizer_config.json", config.to_string());
    let run = |flags| {
        format!(
            "{} --model declared --lr 0.01 --resume {flags}",
            finetune("llama", "")
        )
    };
    let adding = format!("--add-tokens {SEVEN} --eval-data data.txt");
    scratch.run(&run(format!("{adding} --steps 4 --out whole")));
    scratch.run(&run(format!("{adding} --steps 2 --out out")));
    scratch.refuses(
        &run("--steps 4 --out out".into()),
        "holds another run: --add-tokens was",
    );
    scratch.run(&run(format!("{adding} --steps 4 --out out")));
    assert_eq!(scratch.weights("out"), scratch.weights("whole"));

    let evaluation =
        scratch.eval("--model out/model --data data.txt --devices cpu:3 --batch-size 5");
    assert_eq!(evaluation, scratch.json("out/summary.json")["eval"]);
    let config = scratch.json("out/model/tokenizer_config.json");
    assert_eq!(config["added_tokens_decoder"]["265"]["content"], "<tool>");
    scratch.write("text.txt", "<pad><tool><a>");
    scratch.write(
        "ids.jsonl",
        json!({"input_ids": [258, 265, 259, 256]}).to_string(),
    );
    assert_eq!(
        scratch.eval("--model out/model --data text.txt"),
        scratch.eval("--model out/model --data ids.jsonl")
    );
}

#[test]
fn a_token_that_would_not_be_new_is_refused() {
    let scratch = scratch();
    for (tokens, cause) in [
        (
            "<a>,<|end|>",
            "the tokenizer has it already, with the id 256",
        ),
        ("x", "the tokenizer has it already"),
        ("<a>,<a>", "it is given twice"),
        ("<a>,,<b>", "it is blank"),
    ] {
        scratch.refuses(
            &finetune("llama", &format!("--out out --add-tokens {tokens}")),
            cause,
        );
    }
    assert!(!scratch.path("out").exists());
}

#[test]
fn a_token_with_an_accent_is_decoded_as_it_is_or_refused() {
    let scratch = Scratch::new();
    scratch.write("rows.jsonl", r#"{"prompt": "Go", "completion": "café"}"#);
    let run = "finetune --data rows.jsonl --out out --add-tokens café --lr 0.01 --steps 60 --batch-size 1";
    // transformers gives this type of model a decoder of its own, whatever the export says.
    scratch.refuses(&format!("{run} --model @qwen2"), "would decode it as");
    scratch.run(&format!("{run} --model @llama"));
    assert_eq!(scratch.run("generate --model out --prompt Go").0, "café\n");
}
