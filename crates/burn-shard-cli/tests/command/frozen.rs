//! How frozen weights are held and saved: in their file's dtype, or in four bits.

use std::fs;

use burn_shard_format::{Dtype, Weights, write_weights};
use serde_json::Value;

use crate::support::*;

const RUN: &str = "finetune --data @tokens.jsonl --batch-size 5 --lr 0.004 --schedule constant";

/// A model's weights in `f32`, as the folder `wide`.
fn widen(scratch: &Scratch, model: &str) {
    scratch.copy_model(model, "wide", |_| ());
    let all = tensors(case(model)).into_iter();
    let all: Vec<_> = all
        .map(|(name, (shape, values))| (name, shape, values))
        .collect();
    let path = scratch.path("wide/model.safetensors");
    let _ = fs::remove_file(&path);
    write_weights(&path, &all).unwrap();
}

fn state_bytes(scratch: &Scratch, out: &str) -> u64 {
    let summary = scratch.json(&format!("{out}/summary.json"));
    let members = summary["members"].as_array().unwrap().iter();
    members
        .map(|member| member["state_bytes"].as_u64().unwrap())
        .sum()
}

#[test]
fn an_infinity_in_a_half_precision_weight_is_named() {
    const NAME: &str = "model.layers.0.mlp.down_proj.weight";
    const EVAL: &str = "eval --model own --data @tokens.jsonl --devices cpu:3";
    for (model, infinity) in [("recent/mistral", 0x7c00u16), ("windows/mistral", 0x7f80)] {
        let scratch = Scratch::new();
        scratch.copy_model(model, "own", |_| ());
        assert!(!scratch.run(EVAL).1.contains("infinity"));

        let weights = Weights::open(scratch.path("own")).unwrap();
        let (path, start) = weights.location(NAME).unwrap();
        let mut bytes = fs::read(path).unwrap();
        bytes[start as usize..][..2].copy_from_slice(&infinity.to_le_bytes());
        fs::write(path, bytes).unwrap();
        scratch.refuses(EVAL, &format!("`{NAME}` holds a NaN or an infinity"));
    }
}

#[test]
fn half_precision_gives_the_bits_of_f32_in_less_memory() {
    for (model, flags) in [
        ("qwen2", "--lora-rank 2 --devices cpu:3"),
        (
            "qwen2",
            "--lora-rank 2 --devices cpu:2 --precision bf16 --shard optimizer",
        ),
        (
            "recent/mistral",
            "--freeze mlp|embed --devices cpu:3 --recompute --perturb sam",
        ),
        (
            "windows/gemma3",
            "--lora-rank 1 --lora-targets v_proj --devices cpu:4 --perturb mezo",
        ),
    ] {
        let scratch = Scratch::new();
        widen(&scratch, model);
        scratch.run(&format!(
            "{RUN} --steps 2 {flags} --model @{model} --out narrow"
        ));
        scratch.run(&format!("{RUN} --steps 2 {flags} --model wide --out out"));
        assert_eq!(scratch.metrics("narrow"), scratch.metrics("out"));
        assert_eq!(scratch.weights("narrow"), scratch.weights("out"));
        assert!(state_bytes(&scratch, "narrow") < state_bytes(&scratch, "out"));
        let export = Weights::open(scratch.path("narrow/model")).unwrap();
        assert!(
            export
                .shapes()
                .all(|(name, _)| export.dtype(name) == Some(Dtype::F32))
        );
    }
}

#[test]
fn a_resume_may_unfreeze_a_narrow_weight_and_freeze_a_trained_one() {
    let scratch = Scratch::new();
    widen(&scratch, "qwen2");
    for (model, out) in [("@qwen2", "narrow"), ("wide", "out")] {
        for flags in [
            "--steps 1 --freeze mlp",
            "--steps 2 --freeze attn",
            "--steps 3 --freeze attn|embed",
        ] {
            scratch.run(&format!(
                "{RUN} --model {model} --out {out} --devices cpu:3 --resume {flags}"
            ));
        }
    }
    assert_eq!(scratch.metrics("narrow"), scratch.metrics("out"));
    assert_eq!(scratch.weights("narrow"), scratch.weights("out"));
}

#[test]
fn four_bits_are_held_moved_and_saved_in_four_bits() {
    let scratch = Scratch::new();
    let run = format!("{RUN} --model @llama --lora-rank 1 --devices cpu:3 --steps 2 --resume");
    scratch.run(&format!("{run} --out wide"));
    scratch.run(&format!("{run} --out out --quantize nf4"));
    let (wide, projections) = (tensors(case("llama")), 3 * 7);
    let sizes = wide.iter().filter(|(name, _)| name.contains("_proj"));
    let sizes: Vec<_> = sizes.map(|(_, (_, values))| values.len() as u64).collect();
    let saved: u64 = sizes
        .iter()
        .map(|len| 4 * len - 36 * len.div_ceil(64))
        .sum();
    assert_eq!(
        state_bytes(&scratch, "wide") - state_bytes(&scratch, "out"),
        saved
    );

    // Each weight goes to two other members in the forward pass, and most in the backward pass too.
    let moved = |out: &str| {
        scratch.json(&format!("{out}/summary.json"))["bytes_moved_per_step"]
            .as_u64()
            .unwrap()
    };
    assert!((3 * saved..=4 * saved).contains(&(moved("wide") - moved("out"))));

    let listed: Value = serde_json::from_str(&scratch.run("inspect out --json").0).unwrap();
    let listed = listed["tensors"].as_array().unwrap().iter();
    let quantized: Vec<_> = listed.filter(|tensor| tensor["dtype"] == "NF4").collect();
    assert_eq!(quantized.len(), projections);
    for tensor in quantized {
        assert_eq!(
            tensor["shape"],
            Value::from(wide[tensor["name"].as_str().unwrap()].0.clone())
        );
    }
    scratch.refuses(
        &format!("{run} --out out"),
        "--quantize was nf4, and is now none",
    );
    scratch.refuses(
        &format!("{RUN} --model @llama --out new --quantize nf4"),
        "needs --lora-rank",
    );
}

#[test]
fn four_bits_give_the_same_bits_offloaded_and_track_them_in_bf16() {
    let scratch = Scratch::new();
    let run =
        format!("{RUN} --model @qwen2 --lora-rank 2 --quantize nf4 --devices cpu:3 --steps 2");
    for (out, flags) in [
        ("out", ""),
        ("disk", "--offload spill"),
        ("bf16", "--precision bf16"),
    ] {
        scratch.run(&format!("{run} --out {out} {flags}"));
    }
    assert_eq!(scratch.metrics("disk"), scratch.metrics("out"));
    assert_eq!(scratch.weights("disk"), scratch.weights("out"));
    assert_near(
        &scratch.column("bf16", "loss"),
        &scratch.column("out", "loss"),
        0.02,
    );
}

#[cfg(unix)]
#[test]
fn checkpoints_share_what_is_frozen_and_each_stays_whole() {
    use std::os::unix::fs::MetadataExt;
    let scratch = Scratch::new();
    let run = format!(
        "{RUN} --model @qwen2 --lora-rank 2 --devices cpu:3 --save-every 1 --out out --resume"
    );
    scratch.run(&format!("{run} --steps 2"));
    scratch.run(&format!("{run} --steps 3"));
    for name in scratch.names("out/checkpoints/step-3") {
        let links = scratch
            .path("out/checkpoints/step-3")
            .join(&name)
            .metadata()
            .unwrap()
            .nlink();
        assert!(
            name.starts_with("export") || links == if name.starts_with("frozen") { 3 } else { 1 },
            "{name}"
        );
    }
    for step in [1, 2] {
        fs::remove_dir_all(scratch.path(&format!("out/checkpoints/step-{step}"))).unwrap();
    }
    scratch.run("verify out");
    scratch.run("consolidate out again");
    assert_eq!(tensors(scratch.path("again")), scratch.weights("out"));
}
