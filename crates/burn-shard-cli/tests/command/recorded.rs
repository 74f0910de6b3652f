//! The cases that PyTorch recorded, on the CPU.

use crate::{recordings::*, support::*};

fn check(flags: &str, wanted: impl Fn(&str) -> bool) {
    for recorded in cases()
        .iter()
        .filter(|case| wanted(case["name"].as_str().unwrap()))
    {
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
    check("--devices plain", |_| true);
}

#[test]
fn with_whole_weights_on_two_members() {
    check("--devices cpu:2 --shard optimizer", |_| true);
}

#[test]
fn in_micro_batches_on_three_members() {
    check("--devices cpu:3 --micro-batch 2", |_| true);
}

#[test]
fn on_one_member_and_on_four() {
    for devices in ["cpu:1", "cpu:4"] {
        check(&format!("--devices {devices}"), |name| {
            name.starts_with("plain") || name == "decay-clip"
        });
    }
}

#[test]
fn with_recomputation_a_row_at_a_time() {
    check("--devices cpu:3 --recompute --micro-batch 1", |name| {
        ["plain-qwen2", "fgm", "awp-frozen"].contains(&name)
    });
}

#[test]
fn with_packed_rows() {
    check("--devices cpu:3 --pack", |_| true);
    for flags in ["plain", "cpu:2 --recompute", "cpu:4 --micro-batch 3"] {
        check(&format!("--pack --devices {flags}"), |name| {
            name.starts_with("plain")
        });
    }
}

#[test]
fn bf16_tracks_the_losses_within_two_percent() {
    for recorded in cases()
        .iter()
        .filter(|case| case["name"].as_str().unwrap().starts_with(['p', 'f']))
    {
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
