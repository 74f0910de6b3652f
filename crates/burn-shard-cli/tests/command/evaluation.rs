//! Rows that are held out, and the best step on them.

use std::{collections::BTreeSet, fs};

use serde_json::json;

use crate::support::*;

#[test]
fn held_out_rows_are_never_trained_on_and_follow_the_seed() {
    let scratch = Scratch::new();
    // Row `i` has 2^i targets, so a count of tokens says which rows it is of.
    let row = |index: usize| {
        format!(
            "{}\n",
            json!({"input_ids": vec![index; (1usize << index) + 1]})
        )
    };
    scratch.write("rows.jsonl", String::from_iter((0..7).map(row)));
    let run = "finetune --model @llama --data rows.jsonl --batch-size 7 --eval-fraction";
    let mut choices = BTreeSet::new();
    for seed in 0..3 {
        scratch.run(&format!("{run} 0.3 --seed {seed} --out {seed}"));
        let held_out = scratch.json(&format!("{seed}/summary.json"))["eval"]["tokens"]
            .as_u64()
            .unwrap();
        assert_eq!(held_out.count_ones(), 2);
        assert_eq!(
            scratch.column(&seed.to_string(), "tokens"),
            [(127 - held_out) as f64]
        );
        choices.insert(held_out);
    }
    assert!(choices.len() > 1);

    for (flags, cause) in [
        ("0", "above 0 and below 1"),
        ("5", "above 0 and below 1"),
        ("0.99", "leaves 0 of its 7 rows for training"),
        ("0.3 --eval-data rows.jsonl", "not both"),
    ] {
        scratch.refuses(&format!("{run} {flags} --out out"), cause);
    }
    scratch.run(&format!("{run} 0.3 --out out --resume"));
    scratch.refuses(
        &format!("{run} 0.5 --out out --resume"),
        "--eval-fraction was 0.3",
    );
}

/// It overfits within a few steps.
const OVERFITS: &str = "finetune --model @qwen2 --data train.jsonl --eval-data eval.jsonl --eval-every 1 \
    --keep-best --batch-size 1 --schedule constant --devices cpu:3";

fn with_rows() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("train.jsonl", r#"{"input_ids": [1, 2, 3, 4, 5, 6, 7, 8]}"#);
    scratch.write("eval.jsonl", r#"{"input_ids": [1, 2, 3, 4, 5, 9, 10, 11]}"#);
    scratch
}

/// The step, from 1, and its loss.
fn lowest(scratch: &Scratch, out: &str) -> (usize, f64) {
    let losses = (1..).zip(scratch.column(out, "eval_loss"));
    losses.min_by(|a, b| a.1.total_cmp(&b.1)).unwrap()
}

#[test]
fn the_best_step_is_exported_as_a_model_and_as_an_adapter() {
    let scratch = with_rows();
    let said = scratch
        .run(&format!(
            "{OVERFITS} --out out --steps 12 --lr 0.1 --lora-rank 2 --quantize nf4"
        ))
        .0;
    let (step, loss) = lowest(&scratch, "out");
    assert!(
        step < 12 && said.contains(&format!("after step {step}")),
        "{said}"
    );
    let summary = scratch.json("out/summary.json");
    assert_eq!(
        (&summary["best_step"], &summary["best_eval_loss"]),
        (&json!(step), &json!(loss))
    );
    let losses = ["out/model", "@qwen2 --quantize nf4 --adapter out/adapter"]
        .map(|model| scratch.loss(&format!("--model {model} --data eval.jsonl")));
    assert_near(&losses, &[loss; 2], 2e-6);
    scratch.refuses(
        "finetune --model @qwen2 --data train.jsonl --out new --keep-best",
        "without --eval-data",
    );
}

#[test]
fn the_best_step_survives_pruning_and_resumes_from_before_and_after_it() {
    let scratch = with_rows();
    let run = format!("{OVERFITS} --lr 0.01 --resume --keep 1 --save-every 1");
    scratch.run(&format!("{run} --out whole --steps 9"));
    let (best, _) = lowest(&scratch, "whole");
    assert!((2..8).contains(&best), "{best}");

    // As after a kill between the best step and the next checkpoint.
    scratch.run(&format!("{run} --out out --steps {best}"));
    for made in ["checkpoints", "model"] {
        fs::remove_dir_all(scratch.path("out").join(made)).unwrap();
    }
    let said = scratch.run(&format!("{run} --out out --steps 8")).1;
    assert!(said.contains(&format!("best/step-{best}")), "{said}");
    scratch.run(&format!("{run} --out out --steps 9"));
    assert_eq!(scratch.metrics("out"), scratch.metrics("whole"));
    assert_eq!(scratch.weights("out"), scratch.weights("whole"));
    assert_eq!(scratch.names("out/best"), [format!("step-{best}")]);

    scratch.write("eval.jsonl", r#"{"input_ids": [1, 2]}"#);
    scratch.refuses(
        &format!("{run} --out out --steps 10"),
        "the evaluation data's tokens",
    );
}

#[test]
fn copies_of_a_row_and_pieces_of_a_text_stay_on_one_side() {
    let scratch = Scratch::new();
    // Text `i` has 2^i targets, and comes three times.
    let text = |index: usize| json!({"text": "abcdef"[index..=index].repeat(1 << index)});
    scratch.write_rows("rows.jsonl", (0..18).map(|index| text(index % 6)));
    for seed in 0..4 {
        scratch.run(&format!(
            "finetune --model @llama --data rows.jsonl --seq-len 6 --eval-fraction 0.4 --batch-size 99 --seed {seed} --out {seed}"
        ));
        let held_out = scratch.json(&format!("{seed}/summary.json"))["eval"]["tokens"]
            .as_u64()
            .unwrap();
        assert!(held_out > 0 && held_out.is_multiple_of(3), "{held_out}");
        assert_eq!(
            scratch.column(&seed.to_string(), "tokens"),
            [(3 * 63 - held_out) as f64]
        );
    }
    scratch.write_rows("rows.jsonl", (0..9).map(|_| text(2)));
    scratch.refuses(
        "finetune --model @llama --data rows.jsonl --eval-fraction 0.2 --out out",
        "copies of a row stay together",
    );
}
