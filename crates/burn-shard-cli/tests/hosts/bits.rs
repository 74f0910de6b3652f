//! Several hosts give the bits of one process.

use std::{fs, os::unix::fs::MetadataExt};

use serde_json::Value;

use crate::{cluster::*, recordings};

fn check_case(name: &str) {
    println!("{name}");
    let cluster = Cluster::new();
    let out = cluster.private("out");
    succeeds(&cluster.on_hosts(&case_args(name, &out, ""), THREE_HOSTS));
    cluster.assert_bits_of_one_process(&out, name, "", "cpu:3");
    let want = recordings::metric(&recordings::named(name), "loss");
    assert_near(&cluster.scratch.column(&out, "loss"), &want, 2e-5);
}

fn of_members(summary: &Value, key: &str) -> Vec<u64> {
    let members = summary["members"].as_array().unwrap();
    members
        .iter()
        .map(|member| member[key].as_u64().unwrap())
        .collect()
}

#[test]
fn two_recorded_cases() {
    check_case("plain-gpt2");
    check_case("awp-frozen");
}

#[test]
#[ignore = "slow"]
fn all_recorded_cases() {
    for case in recordings::cases() {
        check_case(case["name"].as_str().unwrap());
    }
}

#[test]
fn lora_in_bf16_on_unequal_hosts_with_a_report_of_all_members() {
    let cluster = Cluster::new();
    let out = cluster.private("out");
    let flags = "--steps 2 --precision bf16 --lora-rank 2 --recompute";
    succeeds(&cluster.on_hosts(&finetune(&out, flags), &["cpu:1", "cpu:3", "cpu:1"]));
    let alone = cluster.assert_bits_of_one_process(&out, "plain-llama", flags, "cpu:5");
    let [got, want] = [out, alone].map(|out| cluster.scratch.json(&format!("{out}/summary.json")));
    assert!(!want["bytes_moved_per_step"].is_null());
    assert_eq!(got["bytes_moved_per_step"], want["bytes_moved_per_step"]);
    assert_eq!(
        of_members(&got, "state_bytes"),
        of_members(&want, "state_bytes")
    );
}

#[test]
fn narrow_weights_whose_files_each_host_shares_between_checkpoints() {
    let cluster = Cluster::new();
    let out = cluster.private("out");
    let flags = "--model @qwen2 --steps 2 --lora-rank 2 --quantize nf4 --save-every 1";
    succeeds(&cluster.on_hosts(&finetune(&out, flags), THREE_HOSTS));
    cluster.assert_bits_of_cpu_3(&out, flags);
    let folder = format!("{out}/checkpoints/step-2");
    let mut files = cluster.scratch.names(&folder);
    files.retain(|name| name.starts_with("frozen-"));
    let links = |name| fs::metadata(format!("{folder}/{name}")).unwrap().nlink();
    assert_eq!(Vec::from_iter(files.iter().map(links)), [2, 2, 2]);
}

#[test]
fn each_host_offloads_to_its_own_disk() {
    for method in ["--steps 2", "--steps 2 --perturb mezo"] {
        let cluster = Cluster::new();
        let out = cluster.private("out");
        let flags = format!("{method} --offload {}", cluster.private("spill"));
        succeeds(&cluster.on_hosts(&finetune(&out, &flags), &["cpu:2", "cpu:1"]));
        cluster.assert_bits_of_cpu_3(&out, method);
        let summary = cluster.scratch.json(&format!("{out}/summary.json"));
        assert!(!of_members(&summary, "offloaded_bytes").contains(&0));
    }
}

#[test]
fn hybrid_sharding() {
    let cluster = Cluster::new();
    let offload = format!("--offload {}", cluster.private("spill"));
    for (name, method, more) in [
        (
            "bf16",
            "--steps 2 --precision bf16 --micro-batch 3 --recompute",
            "",
        ),
        (
            "perturbed",
            "--steps 2 --perturb awp --freeze embed",
            &offload,
        ),
    ] {
        let out = cluster.private(name);
        let args = finetune(&out, &format!("{method} {more} --hybrid"));
        succeeds(&cluster.on_hosts(&args, &["cpu:2", "cpu:1", "cpu:2"]));
        cluster.assert_bits_of_one_process(&out, "plain-llama", method, "cpu:5");
    }
}

#[test]
fn only_rank_0_prints_an_evaluation() {
    let cluster = Cluster::new();
    let args = "eval --model @llama --data @tokens.jsonl";
    assert_eq!(
        succeeds(&cluster.on_hosts(args, THREE_HOSTS)),
        succeeds(&cluster.in_one_process(args, "cpu:3"))
    );
}
