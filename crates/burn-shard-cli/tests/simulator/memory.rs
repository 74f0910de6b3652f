//! Offloading, the memory pool, and running out of memory.

use crate::runs::*;

const LARGE_STEP: &str = "--devices cuda:0 --batch-size 3000 --steps 1";

/// Returns a machine whose GPUs have so many bytes, and skip large launches.
fn with_memory(bytes: [u64; 3]) -> Machine {
    let mut machine = Machine::new().with("--skip-large");
    for (device, bytes) in bytes.into_iter().enumerate() {
        machine = machine.env(&format!("SIMULATOR_MEMORY_{device}"), bytes);
    }
    machine
}

#[track_caller]
fn assert_same_bits(got: &Run, want: &Run) {
    assert_eq!(got.losses(), want.losses());
    got.assert_no_warning();
    let [got, want] = [got, want].map(|run| run.scratch.bytes("out/model/model.safetensors"));
    assert!(got == want, "the weights differ");
}

#[test]
fn the_cpu_updates_what_is_in_host_memory_to_the_same_bits() {
    let resident = Machine::new().train(3, "f32", "");
    let offloaded = Machine::new().train(3, "f32", "--offload host");
    assert_same_bits(&offloaded, &resident);
    let moved = offloaded.of_members("offloaded_bytes");
    for (moved, state) in moved.iter().zip(offloaded.of_members("state_bytes")) {
        assert!(*moved as f64 > 0.8 * state as f64);
    }
    assert!(
        offloaded.gpus.count("copied_aside") > moved.iter().sum(),
        "on streams of their own"
    );
    // Each of three members is spared the update of 15 matrices in each of three steps.
    let spared = resident.gpus.count("launches") - offloaded.gpus.count("launches");
    assert!(spared as f64 > 0.9 * 3.0 * 15.0 * 3.0);

    // Only CubeCL's own copies make a launching thread wait for its GPU.
    let blocking = Machine::new()
        .disabling("streams")
        .train(3, "f32", "--offload host");
    assert_same_bits(&blocking, &resident);
    assert_eq!(
        offloaded.gpus.count("stalls"),
        resident.gpus.count("stalls")
    );
    assert!(blocking.gpus.count("stalls") > offloaded.gpus.count("stalls"));
}

#[test]
fn bf16_keeps_the_least_limit_with_a_file() {
    let spill = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let method = "--freeze embed --recompute";
    let limited = format!(
        "{method} --offload {} --memory-limit",
        spill.path().display()
    );
    let said = Machine::new().refusal(&format!("{limited} 1"));
    let (before, _) = said.split_once("KiB").unwrap();
    let kib: i64 = before.rsplit(' ').next().unwrap().parse().unwrap();

    let train =
        |flags: &str| Machine::new().finetune(&format!("--steps 2 --precision bf16 {flags}"));
    let offloaded = train(&format!("{limited} {kib}KiB"));
    assert_eq!(offloaded.losses().len(), 2);
    assert_same_bits(&offloaded, &train(method));
    for peak in offloaded.of_members("peak_bytes") {
        assert!(3 * peak <= kib * 1024, "{peak} of {kib} KiB");
    }
}

#[test]
fn a_member_without_memory_is_named() {
    // When the mesh is made, when NCCL is checked, and in a step.
    for (kib, flags) in [(0, ""), (20, ""), (41 << 10, "--batch-size 3000")] {
        let machine = with_memory([8 << 30, kib << 10, 8 << 30]);
        let said = machine.refusal(flags);
        let last = said.lines().last().unwrap();
        let (_, rest) = last
            .split_once("member 1 is out of memory: it wanted ")
            .expect(last);
        let (bytes, _) = rest.split_once(" more bytes. Try fewer").expect(last);
        assert!(bytes.parse::<u64>().is_ok(), "{last}");
        assert!(!said.contains("IO error"), "{said}");
    }
}

#[test]
fn the_gpu_holds_little_more_than_the_tensors() {
    let run = Machine::new().with("--skip-large").finetune(LARGE_STEP);
    let peak = run.of_members("peak_bytes")[0];
    assert!((run.gpus.count("reserved") as f64) < 1.3 * peak as f64);
}

#[test]
fn only_cubecls_pages_limit_a_tensor_to_a_quarter_of_the_card() {
    let machine = with_memory([36 << 20; 3]);
    assert_says(&machine.refusal(LARGE_STEP), "is out of memory");
    let said = machine.disabling("pool").refusal(LARGE_STEP);
    assert_says(
        &said,
        &format!("its allocator takes at most {} at once", 9 << 20),
    );
}
