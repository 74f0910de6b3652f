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
