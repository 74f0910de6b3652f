//! Checkpoints through the command: kills, resumes, damage, and the three commands that read them.

use std::{fs, thread, time::Duration};

use serde_json::{Value, json};

use crate::{recordings, support::*};

const RUN: &str = "finetune --model @llama --data @tokens.jsonl --batch-size 3 --lr 0.01 --devices cpu:3 --weight-decay 0.1 \
    --freeze layers.1.mlp --freeze-slice model.embed_tokens.weight:0:5..100";

/// tracel-ai/burn#5130: ids changed with each process, so state was lost and files grew.
#[test]
fn a_run_that_is_killed_again_and_again_ends_bit_equal() {
    let scratch = Scratch::new();
    scratch.run(&format!("{RUN} --steps 24 --out whole --save-every 8"));
    let args = format!("{RUN} --steps 24 --out out --save-every 1 --keep 2 --resume");
    for kill in 0..12 {
        let mut child = scratch.start(scratch.command(&args), 2 * kill + 2);
        // Different delays find the save at different points.
        thread::sleep(Duration::from_millis(5 * (kill as u64 % 6)));
        child.kill().unwrap();
        let error = String::from_utf8(child.wait_with_output().unwrap().stderr).unwrap();
        assert!(
            !error.contains("error") && !error.contains("warning"),
            "{error}"
        );
    }
    scratch.run(&args);
    assert_eq!(scratch.weights("out"), scratch.weights("whole"));
    assert_eq!(scratch.metrics("out"), scratch.metrics("whole"));
    assert_eq!(scratch.names("out/checkpoints"), ["step-23", "step-24"]);
    assert_eq!(scratch.names("out"), scratch.names("whole"));
    let files = |path: &str| scratch.json(&format!("{path}/manifest.json"))["files"].clone();
    assert_eq!(
        files("out/checkpoints/step-23"),
        files("whole/checkpoints/step-8")
    );
}

#[test]
fn a_resume_with_no_step_left_clears_up_after_a_killed_save() {
    let scratch = Scratch::new();
    let run = format!(
        "{RUN} --steps 4 --out out --save-every 1 --resume --eval-data @tokens.jsonl --keep-best"
    );
    scratch.run(&run);
    let (weights, best) = (scratch.weights("out"), scratch.names("out/best"));
    let first = scratch.path("out/checkpoints/step-1");
    fs::rename(&first, first.with_extension("deleted")).unwrap();
    fs::create_dir(scratch.path("out/best/step-1.deleted")).unwrap();

    scratch.run(&format!("{run} --keep 2"));
    assert_eq!(scratch.names("out/checkpoints"), ["step-3", "step-4"]);
    assert_eq!(scratch.names("out/best"), best);
    assert_eq!(scratch.weights("out"), weights);
    scratch.run("verify out");
}

#[test]
fn a_run_resumed_on_other_devices_matches_pytorch() {
    for recorded in &["freeze-slice-decay", "pgd"].map(recordings::named) {
        let scratch = Scratch::new();
        for (steps, devices) in [
            (2, "cpu:4"),
            (3, "cpu:3 --shard optimizer"),
            (4, "plain"),
            (6, "cpu:2"),
        ] {
            scratch.run(&format!(
                "{} --steps {steps} --devices {devices} --resume",
                recordings::args(recorded)
            ));
        }
        recordings::assert_matches(&scratch, recorded);
    }
}

#[test]
fn lora_bf16_and_every_kind_of_noise_resume_bit_equal() {
    for flags in [
        "--lora-rank 2 --precision bf16 --perturb sam",
        "--perturb mezo",
        "--perturb freelb --lora-rank 3",
    ] {
        let (scratch, run) = (
            Scratch::new(),
            format!("{RUN} --schedule constant --lr 0.001 {flags}"),
        );
        scratch.run(&format!("{run} --epochs 2 --out whole"));
        scratch.run(&format!("{run} --steps 3 --out out --save-every 2"));
        scratch.run(&format!("{run} --epochs 2 --out out --resume"));
        assert_eq!(
            (scratch.weights("out"), scratch.metrics("out")),
            (scratch.weights("whole"), scratch.metrics("whole"))
        );
    }
}

#[test]
fn a_resume_falls_back_past_damage_but_never_to_the_start() {
    let (scratch, run) = (
        Scratch::new(),
        format!("{RUN} --steps 6 --save-every 3 --out out"),
    );
    scratch.run(&run);
    let (weights, metrics) = (scratch.weights("out"), scratch.metrics("out"));
    scratch.damage("out/checkpoints/step-6/optimizer-1.safetensors");
    let torn = [
        fs::read(scratch.path("out/metrics.jsonl")).unwrap(),
        br#"{"step": 7, "lo"#.to_vec(),
    ]
    .concat();
    scratch.write("out/metrics.jsonl", torn);
    scratch.refuses("verify out", "step-6/optimizer-1.safetensors: is damaged");
    let error = scratch.run(&format!("{run} --resume")).1;
    assert!(
        error.contains("warning: passing over a damaged checkpoint") && error.contains("step-3"),
        "{error}"
    );
    assert_eq!(
        (scratch.weights("out"), scratch.metrics("out")),
        (weights, metrics.clone())
    );
    scratch.run("verify out");

    fs::remove_file(scratch.path("out/checkpoints/step-6/manifest.json")).unwrap();
    fs::remove_file(scratch.path("out/checkpoints/step-3/model-0.safetensors")).unwrap();
    scratch.refuses(&format!("{run} --resume"), "has only damaged checkpoints");
    assert_eq!(scratch.metrics("out"), metrics);
}

#[test]
fn a_resume_takes_other_freezing_but_not_another_run() {
    let (scratch, run) = (
        Scratch::new(),
        "finetune --model @gpt2 --data @tokens.jsonl --devices cpu:3 --out out --resume",
    );
    scratch.run(&format!("{run} --steps 2 --freeze wte"));
    let first = scratch.weights("out");
    let said = scratch
        .run(&format!("{run} --steps 4 --freeze wpe --lr 0.01"))
        .1;
    assert!(said.contains("--lr was 0.00005, and is now 0.01"), "{said}");
    assert!(
        said.contains("warning: what is frozen has changed in 2 weights"),
        "{said}"
    );
    let changed = |name: &str| scratch.weights("out")[name] != first[name];
    assert!(changed("transformer.wte.weight") && !changed("transformer.wpe.weight"));

    scratch.refuses(&format!("{run} --steps 3"), "step 4 is past the end");
    scratch.refuses(
        &format!("{run} --steps 6 --batch-size 2"),
        "--batch-size was 8, and is now 2",
    );
    scratch.refuses(
        &run.replace("@tokens", "@recent/tokens"),
        "the data's tokens was",
    );
    scratch.refuses(
        &format!("{run} --steps 6 --model @llama"),
        "the model's config was",
    );
    assert_eq!(scratch.metrics("out").len(), 4);
}

#[test]
fn inspect_and_consolidate_read_a_run() {
    let scratch = Scratch::new();
    scratch.run(&format!("{RUN} --steps 2 --save-every 1 --out out"));
    let listed: Value = serde_json::from_str(&scratch.run("inspect out --json").0).unwrap();
    let expected = json!({
        "name": "model.embed_tokens.weight", "shape": [263, 28], "dtype": "F32",
        "placement": "stored on dim 0 as [88, 88, 87]", "frozen": false, "frozen_elements": 95 * 28,
        "buffer": false, "ties": ["lm_head.weight"],
    });
    assert_eq!(
        (&listed["step"], &listed["tensors"][0]),
        (&json!(2), &expected)
    );
    let table = scratch.run("inspect out/checkpoints/step-1").0;
    assert!(
        table
            .lines()
            .any(|line| line.contains("layers.1.mlp.up_proj.weight")
                && line.contains("[41, 28]")
                && line.ends_with("all"))
    );
    assert!(
        scratch
            .run("inspect @gpt2")
            .0
            .lines()
            .any(|line| line.contains("wte") && line.ends_with("lm_head.weight"))
    );

    scratch.run("consolidate out/checkpoints/step-2 parts/ --max-shard-size 40KB");
    assert_eq!(tensors(scratch.path("parts")), scratch.weights("out"));
    assert!(
        scratch
            .names("parts")
            .contains(&"model-00003-of-00004.safetensors".to_owned()),
        "{:?}",
        scratch.names("parts")
    );
    scratch.run("consolidate out half --dtype bf16");
    assert_eq!(scratch.json("half/config.json")["dtype"], "bfloat16");
    let loss = |model| {
        [
            scratch.eval(&format!("--model {model} --data @tokens.jsonl"))["loss"]
                .as_f64()
                .unwrap(),
        ]
    };
    assert_near(&loss("half"), &loss("out"), 0.01);

    scratch.refuses("consolidate out half", "already exists");
    scratch.refuses("consolidate out more --max-shard-size big", "such as 5GB");
    scratch.refuses("verify half", "holds no checkpoint");
    scratch.refuses("inspect nowhere", "nowhere");
}

#[test]
fn a_resume_takes_neither_other_weights_nor_a_longer_runs_model() {
    let (scratch, run) = (Scratch::new(), format!("{RUN} --out out --resume"));
    scratch.run(&format!("{run} --steps 4 --save-every 2"));
    scratch.run(&format!("{RUN} --steps 1 --out other"));
    scratch.copy_model("llama", "retrained", |_| ());
    let [from, to] = ["other/model", "retrained"].map(|model| scratch.path(model));
    fs::copy(from.join("model.safetensors"), to.join("model.safetensors")).unwrap();
    fs::remove_dir_all(scratch.path("out/checkpoints/step-4")).unwrap();
    let finished = scratch.weights("out");
    // A dry run refuses just what a run does.
    for dry in ["", "--dry-run"] {
        for (flags, cause) in [
            ("--steps 6 --model retrained", "the model's weights"),
            ("--steps 6 --seed 2", "--seed was 0"),
            ("--steps 3", "holds a model of 4 steps"),
            ("--steps 6 --out other", "without a checkpoint"),
        ] {
            scratch.refuses(&format!("{run} {flags} {dry}"), cause);
        }
    }
    scratch.run(&format!("{run} --steps 6 --dry-run"));
    assert_eq!(scratch.weights("out"), finished);
}

#[test]
fn the_order_of_lora_targets_changes_nothing() {
    let scratch = Scratch::new();
    let run = format!("{RUN} --schedule constant --resume --lora-rank 2 --lora-targets");
    scratch.run(&format!("{run} v_proj,q_proj --steps 4 --out whole"));
    scratch.run(&format!("{run} v_proj,q_proj --steps 2 --out out"));
    scratch.run(&format!("{run} q_proj,v_proj --steps 4 --out out"));
    assert_eq!(scratch.weights("out"), scratch.weights("whole"));
}

#[test]
fn more_steps_are_a_warning_if_they_make_the_rate_jump() {
    for (schedule, jumps) in [("cosine", true), ("constant", false)] {
        let scratch = Scratch::new();
        let run = format!("{RUN} --schedule {schedule} --out out --resume");
        scratch.run(&format!("{run} --steps 4"));
        let error = scratch.run(&format!("{run} --steps 12")).1;
        let rates = scratch.column("out", "lr");
        assert_eq!(rates[4] > rates[3], jumps);
        assert_eq!(error.contains("the learning rate jumps"), jumps, "{error}");
    }
}
