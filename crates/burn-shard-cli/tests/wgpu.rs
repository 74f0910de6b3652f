//! The command on two wgpu members, against what PyTorch and PEFT recorded.

#[allow(dead_code, reason = "other targets share it")]
#[path = "common/recordings.rs"]
mod recordings;
#[allow(dead_code, reason = "other targets share it")]
#[path = "command/support.rs"]
mod support;

use serde_json::json;

use recordings::{ADAPTER_DATA, ADAPTER_STEPS};
use support::Scratch;

#[test]
fn recorded_cases_match() {
    for (name, flags) in [
        ("plain-llama", "--pack"),
        ("plain-llama", ""),
        ("awp-frozen", ""),
    ] {
        let case = recordings::named(name);
        let scratch = Scratch::new();
        scratch.run(&format!(
            "{} --devices wgpu:0,0 {flags}",
            recordings::args(&case)
        ));
        recordings::assert_matches(&scratch, &case);
        assert_eq!(
            scratch.json("out/summary.json")["kernels"],
            json!({"attention": "blocked", "matmul": "cubecl"})
        );
    }
}

#[test]
fn adapters_with_four_bits_and_a_window_match() {
    for name in ["nf4", "patterns"] {
        let mut adapters = recordings::adapters().into_iter();
        let (recorded, base, adapter) = adapters.find(|(own, ..)| own["name"] == name).unwrap();
        let scratch = Scratch::new();
        scratch.run(&format!(
            "finetune {base} {adapter} {ADAPTER_DATA} {ADAPTER_STEPS} --out out --devices wgpu:0,0"
        ));
        recordings::assert_steps_match(&scratch, &recorded);
    }
}
