//! Resumes of runs that have lost a file, but have its data elsewhere.

use std::fs;

use crate::support::*;

const RUN: &str =
    "finetune --data train.jsonl --batch-size 1 --schedule constant --devices cpu:3 --resume";
/// Its best step is the third or so.
const BEST: &str =
    "--model @qwen2 --eval-data eval.jsonl --eval-every 1 --keep-best --lr 0.1 --lora-rank 2";

fn with_rows() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("train.jsonl", r#"{"input_ids": [1, 2, 3, 4, 5, 6, 7, 8]}"#);
    scratch.write("eval.jsonl", r#"{"input_ids": [1, 2, 3, 4, 5, 9, 10, 11]}"#);
    scratch
}

#[track_caller]
fn assert_same_results(scratch: &Scratch) {
    assert_eq!(scratch.metrics("out"), scratch.metrics("whole"));
    assert_eq!(scratch.weights("out"), scratch.weights("whole"));
    let best = |out: &str| scratch.json(&format!("{out}/summary.json"))["best_step"].clone();
    assert_eq!(best("out"), best("whole"));
}

#[test]
fn the_base_model_makes_up_for_a_shared_file() {
    for (flags, file) in [
        ("--model @llama --lora-rank 2", "frozen-0"),
        ("--model @qwen2 --lora-rank 2", "frozen-2"),
        ("--model @gpt2 --lora-rank 2 --quantize nf4", "frozen-1"),
        ("--model @qwen2 --freeze layers", "export-0"),
    ] {
        let (scratch, run) = (with_rows(), format!("{RUN} {flags} --save-every 1"));
        scratch.run(&format!("{run} --steps 4 --out whole"));
        scratch.run(&format!("{run} --steps 3 --out out --keep 1"));
        let file = format!("out/checkpoints/step-3/{file}.safetensors");
        match flags.contains("nf4") {
            true => fs::remove_file(scratch.path(&file)).unwrap(),
            false => scratch.damage(&file),
        }
        let said = scratch.run(&format!("{run} --steps 4 --out out")).1;
        assert!(
            said.contains("the base model makes up for") && said.contains("step-3"),
            "{said}"
        );
        assert_same_results(&scratch);
        scratch.run("verify out");
    }
}

#[test]
fn but_not_for_a_weight_that_was_trained_before_it_was_frozen() {
    let (scratch, run) = (
        with_rows(),
        format!("{RUN} --model @llama --out out --keep 1"),
    );
    scratch.run(&format!("{run} --steps 1"));
    scratch.run(&format!("{run} --steps 2 --freeze mlp"));
    scratch.damage("out/checkpoints/step-2/frozen-0.safetensors");
    scratch.refuses(
        &format!("{run} --steps 3 --freeze mlp"),
        "has only damaged checkpoints",
    );
}

#[test]
fn the_best_step_is_found_wherever_it_still_is() {
    let (scratch, run) = (with_rows(), format!("{RUN} {BEST} --save-every 1"));
    scratch.run(&format!("{run} --steps 9 --out whole"));
    let best = scratch.json("whole/summary.json")["best_step"]
        .as_u64()
        .unwrap();
    assert!(best < 7, "{best}");
    for card in ["whole/model/README.md", "whole/adapter/README.md"] {
        assert!(scratch.text(card).contains(&format!("from step {best},")));
    }
    scratch.run(&format!("{run} --steps 8 --out start"));
    let remove = |name: &str| fs::remove_dir_all(scratch.path("out").join(name)).unwrap();
    let own = format!("checkpoints/step-{best}");
    for (damaged, removed) in [
        (Some("model-0"), &["model", "adapter"][..]),
        (Some("frozen-0"), &["model", "adapter", &own]),
        (None, &["best", "model", "adapter"]),
        (None, &["best", &own]),
        (Some("optimizer-1"), &[&own]),
    ] {
        scratch.copy_folder("start", "out");
        damaged.inspect(|file| scratch.damage(&format!("out/best/step-{best}/{file}.safetensors")));
        removed.iter().for_each(|name| remove(name));
        scratch.run(&format!("{run} --steps 9 --out out --keep 1"));
        assert_same_results(&scratch);
        let adapter =
            |out: &str| scratch.bytes(&format!("{out}/adapter/adapter_model.safetensors"));
        assert!(adapter("out") == adapter("whole"));
        remove("");
    }

    // Only the last checkpoint was copied to another machine.
    scratch.copy_folder("start/checkpoints/step-8", "out/checkpoints/step-8");
    let run = format!("{run} --steps 9 --out out");
    scratch.refuses(&run, &format!("lacks an intact copy of step {best}"));
    scratch.run(&run.replace("--keep-best", ""));
    assert!(scratch.json("out/summary.json")["best_step"].is_null());
}

#[test]
fn a_run_goes_on_from_its_best_step_if_all_later_ones_are_damaged() {
    let (scratch, run) = (with_rows(), format!("{RUN} {BEST} --steps 8"));
    scratch.run(&format!("{run} --out whole"));
    scratch.copy_folder("whole", "out");
    scratch.damage("out/checkpoints/step-8/model-1.safetensors");
    scratch.write("out/run.json", "{");
    assert!(
        scratch
            .run(&format!("{run} --out out"))
            .1
            .contains("resuming from out/best")
    );
    assert_same_results(&scratch);
}
