//! No fault hangs a run. Most strike `cuda:1` in the first step, and would leave the others waiting.

use std::sync::Once;

use crate::runs::*;

/// More seconds than a run may take.
const ENDLESS: u32 = 3600;

#[track_caller]
fn error(fault: &str, patience: u32) -> String {
    // On a busy machine, compiling the kernels would count as silence.
    static COMPILED: Once = Once::new();
    COMPILED.call_once(|| drop(Machine::new().finetune("--steps 1")));

    let machine = Machine::new().env("BURN_SHARD_GPU_PATIENCE", patience);
    machine.broken(fault).finetune("").ended.error()
}

#[test]
fn a_kernel_never_ends() {
    assert_says(
        &error("endless-kernel", 20),
        "cuda:1 gave no answer for 20 s, while cuda:0, cuda:2",
    );
}

#[test]
fn a_call_of_the_driver_never_returns() {
    let said = error("frozen-driver", 20);
    let (before, _) = said
        .split_once(", cuda:1 gave no answer for 20 s")
        .expect(&said);
    let (before, host) = before.rsplit_once(' ').unwrap();
    assert!(before.ends_with("on") && !host.is_empty(), "{said}");
}

#[test]
fn the_driver_never_starts() {
    assert_says(&error("driver-start", 5), "cuda:0 gave no answer for 5 s");
}

#[test]
fn nccl_never_starts() {
    assert_says(&error("nccl-start", 20), "cuda:0 waited for 20 s in NCCL");
}

#[test]
fn nccl_refuses_a_call() {
    assert_says(
        &error("refused-call", ENDLESS),
        "failed on cuda:1: NCCL says: unhandled system error",
    );
}

#[test]
fn a_link_is_lost() {
    assert_says(
        &error("lost-link", ENDLESS),
        "failed on cuda:1: NCCL says: remote process exited",
    );
}

#[test]
fn a_kernel_reads_an_illegal_address() {
    let said = error("crash", ENDLESS);
    assert!(
        said.contains("cuda:1 crashed") || said.contains("failed on cuda:1"),
        "{said}"
    );
}
