//! Bad models and settings get a message that names the cause, before anything is written.

use std::fs;

use serde_json::json;

use crate::support::*;

const RUN: &str = "finetune --data @tokens.jsonl --out out --model";

/// A copy of the tiny Llama with its tensors edited.
fn edited(scratch: &Scratch, edit: impl FnOnce(&mut Tensors)) {
    scratch.copy_weights("llama", "edited", edit);
}

#[test]
fn several_ranks_need_the_flag_and_the_flag_needs_the_feature() {
    let scratch = Scratch::new();
    let mut command = scratch.command(&format!("{RUN} @llama"));
    let output = command.env("OMPI_COMM_WORLD_SIZE", "4").output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(said.contains("one of 4 ranks"), "{said}");
    scratch.refuses(&format!("{RUN} @llama --hybrid"), "it needs --mpi");
    #[cfg(not(feature = "mpi"))]
    scratch.refuses(&format!("{RUN} @llama --mpi"), "`--features mpi`");
    assert!(!scratch.path("out").exists());
}

#[test]
fn a_bad_model_is_refused() {
    let scratch = Scratch::new();
    for (key, value, cause) in [
        (
            "model_type",
            json!("mamba"),
            "the architecture `mamba` is not supported",
        ),
        (
            "rope_parameters",
            json!({"rope_type": "longrope"}),
            "the rotary type `longrope`",
        ),
        (
            "intermediate_size",
            json!(42),
            "gate_proj.weight` has shape [41, 28], but the config gives [42, 28]",
        ),
        (
            "num_hidden_layers",
            json!(2),
            "the config has no place for `model.layers.2.",
        ),
        (
            "tie_word_embeddings",
            json!(false),
            "missing from the weights: `lm_head.weight`",
        ),
        ("hidden_size", json!("wide"), "`hidden_size` is \"wide\""),
    ] {
        scratch.copy_model("llama", "model", |config| config[key] = value);
        scratch.refuses(&format!("{RUN} model"), cause);
    }
    for (key, value, cause) in [
        (
            "final_logit_softcapping",
            json!(30.0),
            "`final_logit_softcapping` is not supported",
        ),
        (
            "use_bidirectional_attention",
            json!(true),
            "`use_bidirectional_attention`",
        ),
        (
            "layer_types",
            json!(["sliding_attention"]),
            "lists 1 layers, but there are 3",
        ),
        (
            "rope_parameters",
            json!({"rope_theta": 5.0}),
            "may have only `full_attention`",
        ),
    ] {
        scratch.copy_model("windows/gemma3", "gemma", |config| config[key] = value);
        scratch.refuses(&format!("{RUN} gemma"), cause);
    }

    scratch.copy_model("qwen2", "parts", |_| ());
    let part = "parts/model-00002-of-00003.safetensors";
    scratch.write(part, &fs::read(scratch.path(part)).unwrap()[..9000]);
    scratch.refuses(
        &format!("{RUN} parts"),
        "model-00002-of-00003.safetensors: is truncated",
    );
    fs::remove_file(scratch.path(part)).unwrap();
    scratch.refuses(&format!("{RUN} parts"), "model-00002-of-00003.safetensors");
    scratch.refuses(
        &format!("{RUN} ./nowhere"),
        "is neither a folder nor a hub id",
    );
    assert!(!scratch.path("out").exists());
}

#[test]
fn a_bad_setting_is_refused() {
    let scratch = Scratch::new();
    for (flags, cause) in [
        ("--devices cpu:0", "names no devices"),
        ("--devices cuda:77", "cuda"),
        ("--devices wgpu:77", "wgpu"),
        ("--batch-size 0", "the batch size must be at least 1"),
        (
            "--lr -1",
            "the learning rate must be finite and not negative",
        ),
        ("--seq-len 1000", "the model's 256 positions"),
        ("--keep 0", "to keep must be at least 1"),
        ("--freeze (", "regex"),
        (
            "--freeze layer\\.0",
            "no parameter matches `layer\\.0`; the nearest names are `model.layers.0.",
        ),
        ("--freeze .", "would leave nothing to train"),
        (
            "--freeze-slice model.norm.weight:0:9..29",
            "`model.norm.weight`: 9..29 is out of range",
        ),
        (
            "--freeze-slice model.norm.wieght:0:1..2",
            "the nearest names are `model.norm.weight`",
        ),
        ("--freeze-slice model.norm.weight", "NAME:DIM:START..END"),
        (
            "--perturb fgm --freeze lm_head",
            "`model.embed_tokens.weight`: it is frozen",
        ),
        (
            "--perturb sam --perturb-params nothing",
            "no parameter matches `nothing`",
        ),
        ("--perturb sam --perturb-eps nan", "eps cannot be NaN"),
        (
            "--perturb sam --perturb-steps 2",
            "--perturb-steps does nothing without",
        ),
        ("--lora-rank 0", "the LoRA rank must be from 1"),
        (
            "--lora-rank 2 --lora-targets qproj",
            "`qproj` is none of the linear layers down_proj,",
        ),
        (
            "--lora-rank 2 --freeze-slice model.layers.0.mlp.up_proj.weight:0:1..2",
            "its adapter changes all of it",
        ),
        ("--eval-data nowhere.jsonl", "nowhere.jsonl"),
    ] {
        scratch.refuses(&format!("{RUN} @llama {flags}"), cause);
    }
    assert!(!scratch.path("out").exists());
}

#[test]
fn another_runs_folder_is_left_alone() {
    let scratch = Scratch::new();
    scratch.run(&format!("{RUN} @llama --steps 1"));
    let before = (scratch.metrics("out"), scratch.weights("out"));
    scratch.refuses(
        &format!("{RUN} @llama --steps 1"),
        "holds another run's `metrics.jsonl`",
    );
    scratch.refuses(
        &format!("{RUN} @gpt2 --steps 1 --resume"),
        "holds a finished run without a checkpoint",
    );
    assert_eq!((scratch.metrics("out"), scratch.weights("out")), before);
}

#[test]
fn a_non_finite_loss_stops_the_run_at_its_step() {
    let scratch = Scratch::new();
    edited(&scratch, |all| {
        all.get_mut("model.norm.weight").unwrap().1[3] = f32::NAN
    });
    for flags in ["--devices cpu:3", "--dry-run --lora-rank 2"] {
        scratch.refuses(
            &format!("{RUN} edited {flags}"),
            "`model.norm.weight` holds a NaN",
        );
    }
    scratch.refuses(
        "eval --model edited --data @tokens.jsonl",
        "`model.norm.weight` holds a NaN",
    );
    edited(&scratch, |all| {
        all.get_mut("model.norm.weight").unwrap().1.fill(f32::MAX)
    });
    scratch.refuses(
        &format!("{RUN} edited --devices cpu:3"),
        "stopped at step 1, before it reached the weights: the loss is not finite",
    );

    scratch.refuses(
        &format!("{RUN} @llama --lr 1e30 --schedule constant --steps 9 --save-every 1"),
        "stopped at step 2",
    );
    assert_eq!(scratch.names("out/checkpoints"), ["step-1"]);
    assert!(!scratch.path("out/model").exists());
}

#[test]
fn users_text_reaches_the_terminal_escaped() {
    const CLEAR: &str = "\u{1b}[2j";
    let scratch = Scratch::new();
    let row = json!({"messages": [{"role": CLEAR, "content": "?"}]});
    scratch.write("role.jsonl", row.to_string());
    scratch.write("field.jsonl", json!({"text": "ab", CLEAR: 1}).to_string());
    scratch.write("flags.toml", r#"precision = "\u001b[2j""#);
    scratch.copy_model("llama", "model", |c| c["model_type"] = json!(CLEAR));
    for flags in [
        "--data role.jsonl",
        "--data field.jsonl",
        &format!("--data {CLEAR}"),
        "--data field.jsonl --config flags.toml",
        "--data field.jsonl --model model",
    ] {
        let output = scratch
            .command(&format!("eval --model @llama {flags}"))
            .output();
        let error = String::from_utf8(output.unwrap().stderr).unwrap();
        assert!(!error.is_empty() && !error.contains('\u{1b}'), "{error:?}");
    }
    scratch.refuses("eval --model @llama --data role.jsonl", r"`\u001b[2j`");
}
