//! Devices and libraries that are missing, wrong or switched off.

use crate::runs::*;

#[test]
fn without_cublas_cubecl_multiplies_on_tensor_cores() {
    let run = Machine::new()
        .with("--without=cublas")
        .train(2, "bf16", ONE_GPU);
    assert_eq!(run.kernels(), kernels("flash", "cubecl"));
    assert!(run.gpus.compiled("mma_sync"));
    run.assert_only_warning("cuBLAS is not on the library path");
}

#[test]
fn without_nccl_copies_go_through_the_host() {
    let run = Machine::new().with("--without=nccl").train(2, "f32", "");
    assert_eq!(run.gpus.count("transfers"), 0);
    run.assert_only_warning("libnccl.so.2");
}

#[test]
fn a_wrong_cublas_is_not_used() {
    let run = Machine::new().broken("cublas").train(2, "f32", ONE_GPU);
    assert_eq!(run.kernels()["matmul"], "cubecl");
    assert_says(run.warnings()[0], "cuBLAS in f32 failed its check");
}

#[test]
fn a_wrong_flash_attention_is_not_used() {
    let run = Machine::new().broken("mma").train(2, "bf16", ONE_GPU);
    assert_eq!(run.kernels(), kernels("blocked", "cublas"));
    assert_says(run.warnings()[0], "flash attention in bf16");
}

#[test]
fn a_wrong_nccl_is_not_used() {
    let run = Machine::new().broken("nccl").train(2, "f32", "");
    run.assert_only_warning("NCCL's group of [0, 1, 2] failed");
}

#[test]
fn wrong_collectives_give_way_to_copies_in_pairs() {
    let run = Machine::new().broken("reduce-scatter").train(2, "f32", "");
    run.assert_only_warning("NCCL's group of [0, 1, 2] failed");
    assert_eq!(run.gpus.count("collectives"), 2, "only those of the check");
}

#[test]
fn a_device_that_is_not_there_is_refused() {
    let refuses = |machine: Machine, flags, cause| {
        let said = machine.refusal(flags);
        assert_eq!(said.lines().count(), 1, "{said}");
        assert_says(&said, cause);
    };
    refuses(
        Machine::new(),
        "--devices cuda:0,3",
        "member 1 cannot start: there is no cuda device 3: 3 found",
    );
    refuses(
        Machine::new(),
        "--devices cuda:65536",
        "there is no cuda device 65536: 3 found",
    );
    refuses(
        Machine::new().with("--without=cuda"),
        "",
        "there is no cuda device 0: 0 found",
    );
}

#[test]
fn without_nvrtc_nothing_is_trained() {
    let run = Machine::new().with("--without=nvrtc").finetune("");
    assert!(!run.scratch.path("out/metrics.jsonl").exists());
    let said = run.ended.error();
    assert_eq!(said.lines().count(), 1, "{said}");
    assert_says(&said, "needs NVRTC");
}

#[test]
fn a_missing_header_shows_before_any_weight_is_loaded() {
    let machine = Machine::new().broken("cuda_bf16.h").disabling("cache");
    assert_says(&machine.refusal("--dry-run"), "cuda_bf16.h");
}

#[test]
fn an_nvrtc_that_is_newer_than_the_driver_is_named() {
    let machine = Machine::new()
        .env("SIMULATOR_NVRTC", 13020)
        .disabling("cache");
    assert_says(
        &machine.refusal("--dry-run"),
        "NVRTC 13.2 is newer than the driver, which runs CUDA 13.0",
    );
}

#[test]
fn a_fast_path_that_crashes_the_gpu_is_named_with_its_switch() {
    let machine = Machine::new().broken("flash-crash");
    let said = machine.refusal(&format!("{ONE_GPU} --dry-run"));
    assert_says(&said, "BURN_SHARD_DISABLE=flash");
    let run = machine.disabling("flash").train(2, "bf16", ONE_GPU);
    assert_eq!(run.kernels(), kernels("blocked", "cublas"));
    run.assert_no_warning();
}

#[test]
fn all_fast_paths_can_be_switched_off() {
    let run = Machine::new()
        .disabling("all")
        .train(2, "f32", "--offload host --devices cuda:0,1");
    assert_eq!(run.kernels()["matmul"], "cubecl");
    run.assert_no_warning();
    for name in ["products", "groups", "copied_aside"] {
        assert_eq!(run.gpus.count(name), 0, "{name}");
    }
    assert_says(
        &Machine::new().disabling("cudnn").refusal(""),
        "not \"cudnn\"",
    );
}

#[test]
fn a_cache_that_cannot_be_written_costs_only_a_warning() {
    let machine = Machine::new().env("XDG_CACHE_HOME", "/dev/null");
    let run = machine.finetune(&format!("{ONE_GPU} --dry-run"));
    run.ended.assert_success();
    run.assert_only_warning("kernels cannot be cached");
}
