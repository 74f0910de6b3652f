//! `--pack` on rows that are longer than the recorded cases', against the padded batch.

use serde_json::json;

use crate::support::*;

/// The first four fill two sequences. No two sequences of the others are alike.
const LENGTHS: [usize; 8] = [120, 118, 21, 23, 129, 2, 70, 9];

fn with_rows() -> Scratch {
    let scratch = Scratch::new();
    let row = |len: usize| {
        let ids: Vec<_> = (0..len).map(|at| (at * at + len) % 251).collect();
        format!("{}\n", json!({"input_ids": ids}))
    };
    scratch.write("rows.jsonl", LENGTHS.map(row).concat());
    scratch
}

fn assert_like_padding(model: &str, flags: &str, keys: &[&str]) {
    let scratch = with_rows();
    let args = format!(
        "finetune --model @{model} --data rows.jsonl --no-shuffle --batch-size 4 --steps 3 --lr 1e-3 {flags}"
    );
    scratch.run(&format!("{args} --out padded"));
    scratch.run(&format!("{args} --out packed --pack"));
    for key in keys {
        let [got, want] = ["packed", "padded"].map(|out| scratch.column(out, key));
        assert_near(&got, &want, 2e-5);
    }
    let [packed, padded] =
        ["packed", "padded"].map(|out| scratch.json(&format!("{out}/summary.json")));
    assert_eq!(packed["fallbacks"], json!({}));
    let [packed, padded] =
        [packed, padded].map(|run| run["members"][0]["peak_bytes"].as_u64().unwrap());
    assert!(packed < padded, "{packed} bytes, and {padded} with padding");
}

#[test]
fn members_that_share_a_sequence_get_the_same_losses_in_less_memory() {
    for (model, members) in [("llama", 4), ("gpt2", 3), ("gpt2", 4)] {
        assert_like_padding(
            model,
            &format!("--devices cpu:{members}"),
            &["loss", "grad_norm"],
        );
    }
}

#[test]
fn freelb_moves_each_token_as_in_the_padded_batch() {
    let flags = "--devices cpu:3 --perturb freelb --perturb-init 0.1 --perturb-steps 2";
    assert_like_padding("qwen2", flags, &["loss", "perturbed_loss", "grad_norm"]);
}

#[test]
fn an_evaluation_is_the_same() {
    let scratch = with_rows();
    let [got, want] = ["--pack --devices cpu:3", "--devices plain"]
        .map(|flags| scratch.eval(&format!("--model @gpt2 --data rows.jsonl {flags}")));
    assert_eq!(got["tokens"], want["tokens"]);
    assert_near(
        &[got["loss"].as_f64().unwrap()],
        &[want["loss"].as_f64().unwrap()],
        2e-6,
    );
}
