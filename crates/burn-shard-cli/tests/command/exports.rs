//! What a run leaves for other programs: a model's dtype, config and card, and TensorBoard's file.

use std::fs;

use burn_shard_format::{Dtype, Weights};
use serde_json::json;

use crate::support::*;

const RUN: &str = "finetune --data @tokens.jsonl --steps 2 --batch-size 3";

#[test]
fn a_narrower_export_is_the_f32_one_rounded() {
    let scratch = Scratch::new();
    scratch.run(&format!("{RUN} --model @llama --out out --save-every 2"));
    for (flag, dtype, name) in [
        ("bf16", Dtype::BF16, "bfloat16"),
        ("f16", Dtype::F16, "float16"),
    ] {
        scratch.run(&format!(
            "{RUN} --model @llama --out {flag} --export-dtype {flag}"
        ));
        scratch.run(&format!("consolidate out rounded-{flag} --dtype {flag}"));
        assert_eq!(
            scratch.weights(flag),
            tensors(scratch.path(&format!("rounded-{flag}")))
        );
        let export = Weights::open(scratch.path(flag).join("model")).unwrap();
        assert!(
            export
                .shapes()
                .all(|(name, _)| export.dtype(name) == Some(dtype))
        );
        assert_eq!(
            scratch.json(&format!("{flag}/model/config.json"))["dtype"],
            name
        );
    }
}

#[test]
fn a_weight_that_f16_cannot_hold_does_not_cost_the_run() {
    let scratch = Scratch::new();
    let run = format!("{RUN} --model @llama --out out --steps 1 --lr 1e5");
    scratch.refuses(&format!("{run} --export-dtype f16"), "which F16 cannot");
    let said = scratch
        .run(&format!("{run} --export-dtype bf16 --resume"))
        .1;
    assert!(said.contains("resuming from"), "{said}");
}

#[test]
fn windows_and_rotary_settings_survive_an_export_and_transformers_4s_spelling() {
    let scratch = Scratch::new();
    let loss = |model: &str| scratch.loss(&format!("--model {model} --data @windows/tokens.jsonl"));
    for model in ["mistral", "qwen2-yarn", "gemma3"] {
        let want = loss(&format!("@windows/{model}"));
        scratch.run(&format!(
            "{RUN} --model @windows/{model} --out {model} --lr 0"
        ));
        assert_eq!(loss(model), want);

        let path = format!("{model}/model/config.json");
        let mut config = scratch.json(&path);
        for key in ["rope_parameters", "layer_types"] {
            config.as_object_mut().unwrap().remove(key);
        }
        config["sliding_window_pattern"] = json!(2);
        scratch.write(&path, config.to_string());
        assert_eq!(loss(model), want);

        config["sliding_window"] = json!(200);
        scratch.write(&path, config.to_string());
        assert!(
            (loss(model) / want - 1.0).abs() > 1e-4,
            "the window of {model} does nothing"
        );
    }
}

#[test]
fn the_card_has_the_base_model_and_the_settings_as_text() {
    let scratch = Scratch::new();
    scratch.copy_model("llama", "<b>base", |_| ());
    let mut command = scratch.command(&format!(
        "{RUN} --model <b>base --out out --lora-rank 2 --lr 0.003"
    ));
    assert!(
        command
            .args(["--freeze", "v_proj|\n# title"])
            .output()
            .unwrap()
            .status
            .success()
    );
    for (folder, library) in [("model", "transformers"), ("adapter", "peft")] {
        let card = scratch.text(&format!("out/{folder}/README.md"));
        assert!(
            card.starts_with(&format!("---\nlibrary_name: {library}\n")),
            "{card}"
        );
        let in_blocks = card.lines().filter_map(|line| line.strip_prefix("    "));
        let lines: Vec<_> = in_blocks
            .map(|line| Vec::from_iter(line.split_whitespace()).join(" "))
            .collect();
        for want in [
            "base model <b>base",
            "--lora-rank 2",
            "--lr 0.003",
            r"--freeze v_proj|\n# title",
        ] {
            assert!(
                lines.iter().any(|line| line == want),
                "{want} is not in {card}"
            );
        }
    }
}

/// The step and the loss of each event that has one, read by the layout of TensorBoard's own files.
fn charted_losses(mut file: &[u8]) -> Vec<(u8, f32)> {
    let masked_checksum = |bytes: &[u8]| {
        let step = |crc: u32, _| crc >> 1 ^ if crc & 1 == 1 { 0x82f6_3b78 } else { 0 };
        let crc = !bytes
            .iter()
            .fold(!0, |crc, byte| (0..8).fold(crc ^ u32::from(*byte), step));
        crc.rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
    };
    let mut losses = Vec::new();
    while let Some((len, rest)) = file.split_first_chunk::<8>() {
        let (event, after) = rest[4..].split_at(u64::from_le_bytes(*len) as usize);
        assert_eq!(
            [&rest[..4], &after[..4]],
            [masked_checksum(len), masked_checksum(event)]
        );
        let tag = b"\x0a\x0atrain/loss\x15";
        if let Some(at) = event.windows(tag.len()).position(|run| run == tag) {
            assert_eq!(
                [event[0], event[9]],
                [0x09, 0x10],
                "a time and a step come first"
            );
            let value = event[at + tag.len()..].first_chunk().unwrap();
            losses.push((event[10], f32::from_le_bytes(*value)));
        }
        file = &after[4..];
    }
    losses
}

#[test]
fn tensorboard_gets_each_step_once_even_if_a_resume_takes_it_again() {
    let scratch = Scratch::new();
    let run = format!("{RUN} --model @llama --out out --save-every 1 --resume");
    scratch.run(&run);
    fs::remove_dir_all(scratch.path("out/checkpoints/step-2")).unwrap();
    scratch.run(&format!("{run} --steps 3"));
    let [name] = &scratch.names("out/tensorboard")[..] else {
        panic!("there is not one file");
    };
    assert!(name.starts_with("events.out.tfevents."));
    let losses = scratch
        .column("out", "loss")
        .into_iter()
        .map(|loss| loss as f32);
    let file = fs::read(scratch.path("out/tensorboard").join(name)).unwrap();
    assert_eq!(charted_losses(&file), Vec::from_iter((1..).zip(losses)));
}

#[test]
fn no_export_holds_a_path_that_was_not_typed_and_no_card_holds_any() {
    let scratch = Scratch::new();
    scratch.copy_model("llama", "private/base", |config| {
        config["_name_or_path"] = json!("/secret/llama")
    });
    scratch.edit_json("private/base/tokenizer_config.json", |config| {
        config["tokenizer_file"] = json!("/secret/tokenizer.json");
    });
    scratch.write("private/rows.jsonl", r#"{"text": "Hello."}"#);
    scratch.run("finetune --model private/base --data private/rows.jsonl --out out --lora-rank 2");
    let here = scratch.path("private").to_str().unwrap().to_owned();
    for folder in ["out/model", "out/adapter"] {
        for name in scratch.names(folder) {
            let content = scratch.bytes(&format!("{folder}/{name}"));
            let content = String::from_utf8_lossy(&content);
            assert!(
                !content.contains("secret") && !content.contains(&here),
                "{name}"
            );
            assert_eq!(
                content.contains("private"),
                name == "adapter_config.json",
                "{name}"
            );
        }
    }
}

/// transformers replaces the steps of a tokenizer by those of its class, unless that is the general one.
#[test]
fn an_export_keeps_the_tokenizers_own_way_of_splitting_words() {
    for (has_own_rule, class) in [(true, "PreTrainedTokenizerFast"), (false, "GPT2Tokenizer")] {
        let scratch = Scratch::new();
        scratch.copy_model("llama", "model", |_| ());
        scratch.edit_json("model/tokenizer_config.json", |config| {
            config["tokenizer_class"] = json!("GPT2Tokenizer")
        });
        scratch.edit_json("model/tokenizer.json", |tokenizer| {
            tokenizer["pre_tokenizer"]["use_regex"] = json!(true);
            if has_own_rule {
                let steps = json!([{"type": "Digits", "individual_digits": true}, tokenizer["pre_tokenizer"]]);
                tokenizer["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": steps});
            }
        });
        scratch.write("rows.jsonl", r#"{"text": "a\n\n1"}"#);
        scratch.run("finetune --model model --data rows.jsonl --out out");
        assert_eq!(
            scratch.json("out/model/tokenizer_config.json")["tokenizer_class"],
            class
        );
        let [before, after] =
            ["model", "out/model"].map(|own| scratch.json(&format!("{own}/tokenizer.json")));
        assert_eq!(before["pre_tokenizer"], after["pre_tokenizer"]);
    }
}

#[test]
fn the_adapter_of_a_deep_model_has_every_layers_own_factors() {
    let scratch = Scratch::new();
    scratch.make_llama("model", [80, 8, 8, 1, 8]);
    scratch.write("rows.jsonl", r#"{"input_ids": [1, 2, 3, 4]}"#);
    scratch.run(
        "finetune --model model --data rows.jsonl --out out --lora-rank 2 --lr 0.1 --devices plain",
    );
    assert_eq!(
        tensors(scratch.path("out/adapter/adapter_model.safetensors")).len(),
        80 * 7 * 2
    );
    let [merged, adapted] = ["out", "model --adapter out"]
        .map(|own| scratch.loss(&format!("--model {own} --data rows.jsonl --devices plain")));
    assert_near(&[adapted], &[merged], 1e-5);
}
