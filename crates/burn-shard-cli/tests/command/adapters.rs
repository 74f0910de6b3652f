//! Adapters that PEFT wrote, against what it computed with them.

use std::fs;

use serde_json::{Value, json};

use crate::{
    recordings::{ADAPTER_DATA as DATA, ADAPTER_STEPS as STEPS, adapters, assert_steps_match},
    support::*,
};

#[test]
fn evaluation_and_replies_match_peft() {
    let scratch = Scratch::new();
    for (recorded, base, adapter) in adapters() {
        let loss = scratch.loss(&format!("{base} {adapter} {DATA} --devices plain"));
        assert_near(&[loss], &[recorded["before"].as_f64().unwrap()], 2e-6);
        let reply = format!(
            "generate {base} {adapter} --raw --prompt Hello --max-tokens 8 --devices cpu:3"
        );
        assert_eq!(
            scratch.run(&reply).0.strip_suffix('\n'),
            recorded["reply"].as_str()
        );
    }
}

#[test]
fn training_goes_on_as_in_peft_through_a_resume_and_both_exports_have_its_loss() {
    for (recorded, base, adapter) in adapters() {
        println!("{adapter}");
        let scratch = Scratch::new();
        let run = format!("finetune {base} {adapter} {DATA} {STEPS} --out out --resume");
        scratch.run(&format!("{run} --devices cpu:3 --steps 2"));
        scratch.run(&format!("{run} --devices cpu:4 --recompute --pack"));
        assert_steps_match(&scratch, &recorded);
        let losses = [format!("{base} --adapter out"), "--model out".to_owned()]
            .map(|model| scratch.loss(&format!("{model} {DATA}")));
        assert_near(&losses, &[recorded["after"].as_f64().unwrap(); 2], 2e-5);

        let given = case(&format!(
            "adapters/{}/adapter_model.safetensors",
            recorded["name"].as_str().unwrap()
        ));
        let written = tensors(scratch.path("out/adapter/adapter_model.safetensors"));
        let is_copy = |name: &&String| {
            name.contains(".modules_to_save.") || name.contains(".original_module.")
        };
        assert!(
            written
                .keys()
                .eq(tensors(given).keys().filter(|name| !is_copy(name)))
        );
    }
}

#[test]
fn our_own_adapter_comes_back_with_its_tokens_and_its_template() {
    for model in ["llama", "qwen2", "gpt2"] {
        let scratch = Scratch::new();
        scratch.write(
            "rows.jsonl",
            r#"{"prompt": "a<x>b", "completion": "<x>c<x>"}"#,
        );
        scratch.write(
            "own.jinja",
            "{% for m in messages %}[{{ m.content }}]<|end|>{% endfor %}",
        );
        let tokens = "--add-tokens <x>,<a>,<b>,<c>,<d>,<e>,<f> --chat-template own.jinja";
        scratch.run(&format!(
            "finetune --model @{model} --data rows.jsonl --out out --lora-rank 2 --steps 2 --lr 0.05 {tokens}"
        ));
        let [adapted, merged] = [
            format!("@{model} --adapter out/adapter"),
            "out/model".into(),
        ]
        .map(|model| scratch.loss(&format!("--model {model} --data rows.jsonl")));
        assert_near(&[adapted], &[merged], 2e-6);
    }
}

#[test]
fn what_would_change_the_arithmetic_is_refused_by_name() {
    let scratch = Scratch::new();
    let run = format!("finetune --model @qwen2 {DATA} --out out --adapter");
    let source = fs::read(case("adapters/nf4/adapter_config.json")).unwrap();
    let weights = "adapter_model.safetensors";
    fs::create_dir(scratch.path("edited")).unwrap();
    scratch.refuses(&format!("{run} edited"), "has no adapter_config.json");
    scratch.write("edited/adapter_config.json", &source);
    scratch.write("edited/adapter_model.bin", "");
    scratch.refuses(&format!("{run} edited"), "has pickled weights");
    fs::copy(
        case(&format!("adapters/nf4/{weights}")),
        scratch.path("edited").join(weights),
    )
    .unwrap();

    for (key, value, cause) in [
        ("use_dora", json!(true), "`use_dora` is true"),
        ("bias", json!("lora_only"), "`bias` is \"lora_only\""),
        (
            "init_lora_weights",
            json!("pissa_niter_4"),
            "`init_lora_weights`",
        ),
        (
            "trainable_token_indices",
            json!([0]),
            "`trainable_token_indices`",
        ),
        ("peft_type", json!("IA3"), "`peft_type`"),
        ("task_type", json!("SEQ_CLS"), "`task_type`"),
        (
            "of_a_later_release",
            json!({"on": 1}),
            "`of_a_later_release`",
        ),
        (
            "r",
            json!(4),
            "has shape [50, 3], but the model and the adapter's config give [50, 4]",
        ),
        (
            "rank_pattern",
            json!({"q_proj": "two"}),
            "in `rank_pattern`, `q_proj` is \"two\"",
        ),
        (
            "target_modules",
            json!("(q_proj"),
            "`target_modules` has an invalid pattern",
        ),
        (
            "target_modules",
            json!(["q_proj"]),
            "no place for `base_model.model.model.layers.0.mlp.down_proj",
        ),
        (
            "target_modules",
            json!("all-linear"),
            "k_proj.lora_B.weight`",
        ),
        (
            "modules_to_save",
            json!(["lm_head"]),
            "`base_model.model.lm_head.weight`, which it lacks",
        ),
    ] {
        let mut config: Value = serde_json::from_slice(&source).unwrap();
        config[key] = value;
        scratch.write("edited/adapter_config.json", config.to_string());
        scratch.refuses(&format!("{run} edited"), cause);
    }
    scratch.refuses(&format!("{run} @adapters/nf4 --lora-rank 2"), "not both");
    scratch.refuses(&format!("{run} @adapters/saved-head"), "has shape");
    assert!(!scratch.path("out").exists());

    scratch.run(&format!("{run} @adapters/nf4 --steps 1 --resume"));
    scratch.refuses(
        &format!("eval --model out --adapter out {DATA}"),
        "merged into this model already",
    );
    scratch.refuses(
        &format!("{run} @adapters/names --resume"),
        "holds another run",
    );
}
