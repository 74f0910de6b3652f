//! `eval` and `generate`, against what transformers gave for the same tiny models.

use std::fs;

use serde_json::Value;

use crate::support::*;

#[test]
fn evaluation_and_greedy_replies_match_transformers() {
    let recorded: Vec<Value> =
        serde_json::from_slice(&fs::read(case("inference.json")).unwrap()).unwrap();
    let scratch = Scratch::new();
    for recorded in recorded {
        for devices in ["plain", "cpu:3"] {
            let model = format!(
                "--model @{} --devices {devices}",
                recorded["model"].as_str().unwrap()
            );
            let result = scratch.eval(&format!("{model} --data @chats.jsonl --batch-size 2"));
            let [loss, perplexity] =
                ["loss", "perplexity"].map(|key| result[key].as_f64().unwrap());
            assert_near(
                &[loss, perplexity.ln()],
                &[recorded["loss"].as_f64().unwrap(); 2],
                2e-6,
            );
            assert_eq!(result["tokens"], recorded["tokens"]);

            let reply = scratch
                .run(&format!("generate {model} --prompt Hello --max-tokens 16"))
                .0;
            assert_eq!(reply.strip_suffix('\n'), recorded["reply"].as_str());
        }
    }
}

#[test]
fn a_model_says_what_it_was_taught_and_stops() {
    let scratch = Scratch::new();
    scratch.write(
        "taught.jsonl",
        r#"{"prompt": "Hi", "completion": "Grüß dich!"}"#,
    );
    scratch.run(
        "finetune --model @llama --data taught.jsonl --out out --steps 60 --batch-size 1 --lr 0.01",
    );
    assert_eq!(
        scratch
            .run("generate --model out/model --prompt Hi --devices cpu:4")
            .0,
        "Grüß dich!\n"
    );
}

#[test]
fn sampling_follows_its_seed_and_ends_with_the_context() {
    let scratch = Scratch::new();
    let reply = |flags: &str| {
        scratch
            .run(&format!(
                "generate --model @gpt2 --prompt a --raw --temperature 1 {flags}"
            ))
            .0
    };
    assert_eq!(
        reply("--seed 1 --max-tokens 9"),
        reply("--seed 1 --max-tokens 9 --devices cpu:2")
    );
    assert_ne!(
        reply("--seed 1 --max-tokens 9"),
        reply("--seed 2 --max-tokens 9")
    );
    assert!(reply("--max-tokens 100000 --top-p 0.1").chars().count() <= 132);
    scratch.refuses(
        &format!("generate --model @gpt2 --prompt {}", "a".repeat(200)),
        "but the model takes 1 to 131",
    );
}
