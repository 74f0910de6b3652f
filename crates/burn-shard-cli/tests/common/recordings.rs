//! What PyTorch and PEFT recorded in `f64`, and the limits of `tests/reference/check.py`.

use std::fs;

use burn_shard_format::{Dtype, Weights};
use serde_json::{Value, json};

use crate::support::*;

const LOSS: f64 = 2e-5;
const GRAD_NORM: f64 = 2e-4;
const DELTA_NORM: f64 = 1e-3;
const DELTA_SUM: f64 = 5e-3;

/// The rows and the steps on which PEFT trained the adapters.
pub const ADAPTER_DATA: &str = "--data @tokens.jsonl";
pub const ADAPTER_STEPS: &str =
    "--steps 3 --batch-size 5 --lr 0.004 --clip 0 --no-shuffle --schedule constant";

fn read(file: &str) -> Vec<Value> {
    serde_json::from_slice(&fs::read(case(file)).unwrap()).unwrap()
}

/// Returns the recorded fine-tunes, with their paths relative to the folder of all cases.
pub fn cases() -> Vec<Value> {
    let mut cases = Vec::new();
    for folder in ["", "recent/", "windows/"] {
        for mut case in read(&format!("{folder}cases.json")) {
            for key in ["model", "data"] {
                case[key] = format!("{folder}{}", case[key].as_str().unwrap()).into();
            }
            cases.push(case);
        }
    }
    cases
}

pub fn named(name: &str) -> Value {
    let found = cases().into_iter().find(|case| case["name"] == name);
    found.unwrap_or_else(|| panic!("no case is named {name}"))
}

fn words(case: &Value) -> Vec<&str> {
    let args = case["args"].as_array().unwrap();
    args.iter().map(|arg| arg.as_str().unwrap()).collect()
}

/// Returns the arguments that repeat a case into `out`.
pub fn args(case: &Value) -> String {
    let [model, data] = ["model", "data"].map(|key| case[key].as_str().unwrap());
    format!(
        "finetune --model @{model} --data @{data} --out out --no-shuffle --schedule constant {}",
        words(case).join(" ")
    )
}

/// Returns a metric of each of a case's steps.
pub fn metric(case: &Value, key: &str) -> Vec<f64> {
    let lines = case["metrics"].as_array().unwrap();
    lines.iter().filter_map(|line| line[key].as_f64()).collect()
}

/// Compares the metrics and the weights of the run in `out` with a case's.
pub fn assert_matches(scratch: &Scratch, recorded: &Value) {
    println!("{}", recorded["name"]);
    for (key, tolerance) in [
        ("step", 0.0),
        ("loss", LOSS),
        ("perturbed_loss", LOSS),
        ("grad_norm", GRAD_NORM),
    ] {
        let want = metric(recorded, key);
        if !want.is_empty() {
            assert_near(&scratch.column("out", key), &want, tolerance);
        }
    }
    let before = tensors(case(recorded["model"].as_str().unwrap()));
    let after = scratch.weights("out");
    assert!(after.keys().eq(before.keys()));
    let exported = Weights::open(scratch.path("out/model")).unwrap();
    for (name, (_, values)) in &after {
        assert_eq!(exported.dtype(name), Some(Dtype::F32), "{name}");
        assert!(values.iter().all(|value| value.is_finite()), "{name}");
    }
    for (name, change) in recorded["final"].as_object().unwrap() {
        let (shape, old) = &before[name];
        let (new_shape, new) = &after[name];
        assert_eq!(shape, new_shape, "{name}");
        let delta = |(old, new): (&f32, &f32)| f64::from(*new) - f64::from(*old);
        let deltas: Vec<_> = old.iter().zip(new).map(delta).collect();
        let [sum, norm] = [0, 1].map(|index| change[index].as_f64().unwrap());
        // For a frozen tensor the norm is 0, so these demand that no element has changed.
        let squares: f64 = deltas.iter().map(|delta| delta * delta).sum();
        assert_near(&[squares.sqrt()], &[norm], DELTA_NORM);
        assert!(
            (deltas.iter().sum::<f64>() - sum).abs() <= DELTA_SUM * norm,
            "{name}"
        );

        let prefix = format!("{name}:");
        for slice in words(recorded)
            .iter()
            .filter_map(|arg| arg.strip_prefix(&prefix))
        {
            let numbers = slice.split([':', '.']).filter_map(|part| part.parse().ok());
            let [dim, start, end]: [usize; 3] = Vec::from_iter(numbers).try_into().unwrap();
            let stride: usize = shape[dim + 1..].iter().product();
            let is_frozen = |flat: &usize| (start..end).contains(&(flat / stride % shape[dim]));
            let mut frozen = (0..old.len()).filter(is_frozen);
            assert!(
                frozen.all(|flat| old[flat].to_bits() == new[flat].to_bits()),
                "{name}:{slice}"
            );
        }
    }
    assert_eq!(scratch.json("out/summary.json")["fallbacks"], json!({}));
}

/// Returns the adapters that PEFT wrote, each with the flags for its base model and for itself.
pub fn adapters() -> Vec<(Value, String, String)> {
    let with_flags = |recorded: Value| {
        let [name, model, flags] =
            ["name", "model", "flags"].map(|key| recorded[key].as_str().unwrap());
        let base = format!("--model @{model} {flags}");
        let adapter = format!("--adapter @adapters/{name}");
        (recorded, base, adapter)
    };
    read("adapters/cases.json")
        .into_iter()
        .map(with_flags)
        .collect()
}

/// Compares the metrics of the run in `out` with PEFT's for an adapter.
pub fn assert_steps_match(scratch: &Scratch, recorded: &Value) {
    for (key, tolerance) in [("loss", LOSS), ("grad_norm", GRAD_NORM)] {
        let want: Vec<f64> = serde_json::from_value(recorded[key].clone()).unwrap();
        assert_near(&scratch.column("out", key), &want, tolerance);
    }
    assert_eq!(scratch.json("out/summary.json")["fallbacks"], json!({}));
}
