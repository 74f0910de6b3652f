//! The cases that PyTorch recorded, on the CPU.

use std::process::Command;

use serde_json::Value;

use crate::{recordings::*, support::*};

/// One case of each family, without any method.
const PLAIN: [&str; 8] = [
    "plain-llama",
    "plain-qwen2",
    "plain-gpt2",
    "plain-qwen3",
    "plain-mistral",
    "plain-sliding-mistral",
    "plain-yarn-qwen2",
    "plain-gemma3",
];

fn plain_and(others: &[&str]) -> Vec<Value> {
    PLAIN.iter().chain(others).map(|name| named(name)).collect()
}

fn check(flags: &str, cases: &[Value]) {
    for recorded in cases {
        let scratch = Scratch::new();
        scratch.run(&format!("{} {flags}", args(recorded)));
        assert_matches(&scratch, recorded);
        assert_eq!(
            scratch.json("out/summary.json")["kernels"],
            serde_json::json!({"attention": "blocked", "matmul": "cpu"})
        );
    }
}

#[test]
fn on_a_plain_device() {
    check("--devices plain", &cases());
}

#[test]
fn with_whole_weights_on_two_members() {
    check("--devices cpu:2 --shard optimizer", &cases());
}

#[test]
fn in_micro_batches_on_three_members() {
    check("--devices cpu:3 --micro-batch 2", &cases());
}

#[test]
fn on_one_member_and_on_four() {
    for devices in ["cpu:1", "cpu:4"] {
        check(&format!("--devices {devices}"), &plain_and(&["decay-clip"]));
    }
}

#[test]
fn with_recomputation_a_row_at_a_time() {
    check(
        "--devices cpu:3 --recompute --micro-batch 1",
        &["plain-qwen2", "fgm", "awp-frozen"].map(named),
    );
}

#[test]
fn with_packed_rows() {
    check("--devices cpu:3 --pack", &cases());
    for flags in ["plain", "cpu:2 --recompute", "cpu:4 --micro-batch 3"] {
        check(&format!("--pack --devices {flags}"), &plain_and(&[]));
    }
}

#[test]
fn bf16_tracks_the_losses_within_two_percent() {
    let others = [
        "freeze-embedding",
        "freeze-layer",
        "freeze-slice-decay",
        "fgm",
        "pgd",
    ];
    for recorded in &plain_and(&others) {
        let scratch = Scratch::new();
        scratch.run(&format!(
            "{} --devices cpu:3 --precision bf16",
            args(recorded)
        ));
        let want = metric(recorded, "loss");
        let got = scratch.column("out", "loss");
        assert_near(&got, &want, 0.02);
        assert!((got[0] / want[0] - 1.0).abs() > 1e-6, "that was not bf16");
    }
}

/// The GPU check judges its cases with that script.
#[test]
#[ignore = "needs Python"]
fn the_checker_in_python_passes_a_right_run_and_fails_a_wrong_one() {
    let verdict = |flags: &str| {
        let mut checker = Command::new("python3");
        checker.args([case("../reference/check.py"), case("cases.json")]);
        checker.args(["--only", "awp-frozen", "--devices", "cpu:3", flags, "--"]);
        let output = checker.arg(env!("CARGO_BIN_EXE_burn-shard")).output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    };
    assert!(verdict("--extra=--recompute").ends_with("1 passed, 0 failed\n"));
    assert!(verdict("--extra=--lr=0.5").ends_with("0 passed, 1 failed\n"));
}
