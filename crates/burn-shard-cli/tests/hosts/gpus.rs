//! Simulated GPUs on two hosts.

use std::path::Path;

use crate::{cluster::*, machine::Machine};

/// Writes a model that is wide enough for reduce-scatters, and returns the flags of a run on it. Two
/// rows on three members bring in exchanges.
fn wide_run(cluster: &Cluster) -> String {
    let model = cluster.shared("model");
    cluster.write_llama(&model, 130, 0);
    format!("--model {model} --steps 2 --batch-size 2")
}

#[test]
fn nccl_gives_the_bits_of_one_process_also_under_hybrid_sharding() {
    let cluster = Cluster::new();
    let flags = wide_run(&cluster);
    let alone = cluster.private("alone");
    let command = cluster.in_one_process(&finetune(&alone, &flags), "cuda:0,1,2");
    let (ended, want) = Machine::new().run(&command);
    ended.assert_success();
    for flag in ["", "--hybrid"] {
        let out = cluster.private(&format!("out{flag}"));
        let args = finetune(&out, &format!("{flags} {flag}"));
        let (ended, got) = Machine::new().run(&cluster.on_hosts(&args, &["cuda:0,1", "cuda:0"]));
        ended.assert_success();
        assert!(!ended.stderr.contains("warning"), "{}", ended.stderr);
        cluster.assert_same_bits(&out, &alone);
        // A call that went through MPI would have its parts read.
        assert!(got.count("reads") - want.count("reads") < 40);
    }
}

#[test]
#[ignore = "slow"]
fn a_wrong_nccl_on_one_host_gives_way_to_mpi() {
    let cluster = Cluster::new();
    let flags = wide_run(&cluster);
    let [out, cpu] = ["out", "cpu"].map(|name| cluster.private(name));
    let script = r#"exec env SIMULATOR_BROKEN=reduce-scatter "$@""#;
    let job = cluster.on_hosts_with(&finetune(&out, &flags), &["cuda:0"; 2], 1, script);
    let (ended, _) = Machine::new().run(&job);
    ended.assert_success();
    assert_says(&ended.stderr, "NCCL does not connect the hosts");
    succeeds(&cluster.in_one_process(&finetune(&cpu, &flags), "cpu:3"));
    for key in ["loss", "grad_norm"] {
        let [got, want] = [&out, &cpu].map(|out| cluster.scratch.column(out, key));
        assert_near(&got, &want, 2e-5);
    }
}

#[test]
#[ignore = "slow"]
fn a_member_without_memory_is_named_and_no_host_waits_for_it() {
    let cluster = Cluster::new();
    let args = finetune(&cluster.private("out"), "--batch-size 3000");
    let script = format!(r#"exec env SIMULATOR_MEMORY_0={} "$@""#, 41 << 20);
    let job = cluster.on_hosts_with(&args, &["cuda:0"; 2], 1, &script);
    let (ended, _) = Machine::new().with("--skip-large").run(&job);
    assert_says(
        &ended.error(),
        "on host1 (rank 1): *member 1 is out of memory",
    );
}

#[test]
fn a_missing_device_or_another_kind_is_refused() {
    let cluster = Cluster::new();
    let out = cluster.private("out");
    for (devices, cause) in [
        (
            "cuda:5",
            "on host1 (rank 1): member 0 cannot start: there is no cuda device 5",
        ),
        ("cpu:1", "host1 (rank 1) has `flex` devices"),
    ] {
        let job = cluster.on_hosts(&finetune(&out, ""), &["cuda:0", devices]);
        let (ended, _) = Machine::new().run(&job);
        assert_says(&ended.error(), cause);
        assert!(!Path::new(&out).exists());
    }
}
