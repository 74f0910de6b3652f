//! `--profile` and `--trace`.

use std::collections::{HashMap, HashSet};

use crate::support::*;

const RUN: &str = "finetune --model @llama --data @tokens.jsonl --devices cpu:3 --steps 2";

#[test]
fn a_trace_has_balanced_spans_of_each_kind_and_changes_no_weight() {
    let scratch = Scratch::new();
    scratch.run(&format!("{RUN} --out usual"));
    let (said, _) = scratch.run(&format!(
        "{RUN} --out out --offload spill --trace out/trace.json"
    ));
    for line in [
        "  compute",
        "    Matmul",
        "  waiting for offload",
        "  overhead",
        "  gradients",
    ] {
        assert!(said.contains(&format!("\n{line} ")), "{said}");
    }
    assert_eq!(scratch.weights("out"), scratch.weights("usual"));

    let (mut open, mut names) = (HashMap::<_, Vec<_>>::new(), HashSet::new());
    let trace = scratch.json("out/trace.json");
    for event in trace.as_array().unwrap() {
        let stack = open.entry(event["tid"].as_u64()).or_default();
        match event["ph"].as_str().unwrap() {
            "B" => stack.push(event),
            "E" => {
                let begin = stack.pop().unwrap();
                assert!(
                    begin["name"] == event["name"] && begin["ts"].as_f64() <= event["ts"].as_f64()
                );
                names.insert(event["name"].as_str().unwrap());
            }
            _ => {}
        }
    }
    assert!(open.values().all(Vec::is_empty));
    for name in [
        "compute Matmul",
        "collective all-gather",
        "collective reduce-scatter",
        "offload",
    ] {
        assert!(names.contains(name), "{names:?}");
    }
}

#[test]
fn a_profile_that_cannot_be_had_is_refused_before_the_first_step() {
    let scratch = Scratch::new();
    scratch.refuses(
        &format!("{RUN} --out out --devices plain --profile"),
        "--profile does nothing without a mesh",
    );
    scratch.refuses(
        &format!("{RUN} --out out --trace nowhere/trace.json"),
        "nowhere/trace.json: is in a folder that does not exist",
    );
    assert!(!scratch.path("out").exists());
    scratch.run(&format!("{RUN} --out out --profile"));
}
