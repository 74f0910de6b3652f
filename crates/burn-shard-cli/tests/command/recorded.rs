//! The cases that PyTorch recorded in `f64`, within the limits of `tests/reference/check.py`.

use std::fs;

use serde_json::Value;

use crate::support::*;

const LOSS: f64 = 2e-5;
const GRAD_NORM: f64 = 2e-4;
const DELTA_NORM: f64 = 1e-3;
const DELTA_SUM: f64 = 5e-3;

/// With their paths made relative to the folder of all cases.
pub fn cases() -> Vec<Value> {
    let read = |folder: &str| {
        let text = fs::read(case(&format!("{folder}cases.json"))).unwrap();
        let mut cases: Vec<Value> = serde_json::from_slice(&text).unwrap();
        for (case, key) in cases
            .iter_mut()
            .flat_map(|case| case.as_object_mut().unwrap())
            .map(|(k, v)| (v, k))
        {
            if key == "model" || key == "data" {
                *case = format!("{folder}{}", case.as_str().unwrap()).into();
            }
        }
        cases
    };
    [read(""), read("recent/"), read("windows/")].concat()
}

fn words(case: &Value) -> Vec<&str> {
    case["args"]
        .as_array()
        .unwrap()
        .iter()
        .map(|arg| arg.as_str().unwrap())
        .collect()
}

pub fn args(case: &Value) -> String {
    let [model, data] = ["model", "data"].map(|key| case[key].as_str().unwrap());
    format!(
        "finetune --model @{model} --data @{data} --out out --no-shuffle --schedule constant {}",
        words(case).join(" ")
    )
}

pub fn assert_matches(scratch: &Scratch, recorded: &Value) {
    println!("{}", recorded["name"]);
    for (key, tolerance) in [
        ("loss", LOSS),
        ("perturbed_loss", LOSS),
        ("grad_norm", GRAD_NORM),
    ] {
        let want: Vec<_> = recorded["metrics"]
            .as_array()
            .unwrap()
            .iter()
            .filter_map(|line| line[key].as_f64())
            .collect();
        if !want.is_empty() {
            assert_near(&scratch.column("out", key), &want, tolerance);
        }
    }
    let (before, after) = (
        tensors(case(recorded["model"].as_str().unwrap())),
        scratch.weights("out"),
    );
    assert!(after.keys().eq(before.keys()));
    for (name, change) in recorded["final"].as_object().unwrap() {
        let ((shape, old), (new_shape, new)) = (&before[name], &after[name]);
        let deltas: Vec<f64> = old
            .iter()
            .zip(new)
            .map(|(old, new)| f64::from(*new) - f64::from(*old))
            .collect();
        let [sum, norm] = [0, 1].map(|index| change[index].as_f64().unwrap());
        // For a frozen tensor the norm is 0, so these demand that no element has changed.
        assert_near(
            &[deltas.iter().map(|delta| delta * delta).sum::<f64>().sqrt()],
            &[norm],
            DELTA_NORM,
        );
        assert!(
            shape == new_shape && (deltas.iter().sum::<f64>() - sum).abs() <= DELTA_SUM * norm,
            "{name}"
        );

        for slice in words(recorded)
            .iter()
            .filter_map(|arg| arg.strip_prefix(&format!("{name}:")))
        {
            let numbers: Vec<usize> = slice
                .split([':', '.'])
                .filter_map(|part| part.parse().ok())
                .collect();
            let index = |flat: usize| {
                flat / shape[numbers[0] + 1..].iter().product::<usize>() % shape[numbers[0]]
            };
            let mut frozen =
                (0..old.len()).filter(|flat| (numbers[1]..numbers[2]).contains(&index(*flat)));
            assert!(
                frozen.all(|flat| old[flat].to_bits() == new[flat].to_bits()),
                "{name}:{slice}"
            );
        }
    }
    assert_eq!(
        scratch.json("out/summary.json")["fallbacks"],
        serde_json::json!({})
    );
}

fn check(flags: &str, wanted: impl Fn(&str) -> bool) {
    for recorded in cases()
        .iter()
        .filter(|case| wanted(case["name"].as_str().unwrap()))
    {
        let scratch = Scratch::new();
        scratch.run(&format!("{} {flags}", args(recorded)));
        assert_matches(&scratch, recorded);
        let matmul = if flags.contains("wgpu") {
            "cubecl"
        } else {
            "cpu"
        };
        assert_eq!(
            scratch.json("out/summary.json")["kernels"],
            serde_json::json!({"attention": "blocked", "matmul": matmul})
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

#[cfg(feature = "wgpu")]
#[test]
fn on_two_wgpu_members() {
    check("--devices wgpu:0,0 --pack", |name| name == "plain-llama");
    check("--devices wgpu:0,0", |name| {
        ["plain-llama", "awp-frozen"].contains(&name)
    });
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
        let want: Vec<_> = recorded["metrics"]
            .as_array()
            .unwrap()
            .iter()
            .filter_map(|line| line["loss"].as_f64())
            .collect();
        let got = scratch.column("out", "loss");
        assert_near(&got, &want, 0.02);
        assert!((got[0] / want[0] - 1.0).abs() > 1e-6, "that was not bf16");
    }
}
