//! Jobs that end with an error which names its host.

use std::{fs, io::Write, path::Path};

use crate::cluster::*;

#[test]
fn mpirun_without_the_flag() {
    let cluster = Cluster::new();
    let out = cluster.private("out");
    let command = cluster.in_one_process(&finetune(&out, ""), "cpu:3");
    let job = launched_by(&["mpirun", "-n", "3"], &command);
    assert_says(&run(&job).error(), "one of 3 ranks*add --mpi");
    assert!(!Path::new(&out).exists());
}

#[test]
fn another_build() {
    let cluster = Cluster::new();
    let out = cluster.private("out");
    let other = cluster.shared("burn-shard");
    fs::copy(BINARY, &other).unwrap();
    fs::File::options()
        .append(true)
        .open(&other)
        .unwrap()
        .write_all(&[0])
        .unwrap();
    let script = format!(r#"shift && exec {other} "$@""#);
    let job = cluster.on_hosts_with(&finetune(&out, ""), THREE_HOSTS, 2, &script);
    assert_says(
        &run(&job).error(),
        "host2 (rank 2) runs another build than rank 0",
    );
    assert!(!Path::new(&out).exists());
}

#[test]
fn a_host_without_a_mesh() {
    let cluster = Cluster::new();
    let args = finetune(&cluster.private("out"), "");
    let job = cluster.on_hosts(&args, &["cpu:1", "plain", "cpu:1"]);
    assert_says(&run(&job).error(), "on host1 (rank 1): --mpi needs a mesh");
}

#[test]
fn a_patience_that_is_no_number() {
    let cluster = Cluster::new();
    let mut job = cluster.on_hosts(&finetune(&cluster.private("out"), ""), THREE_HOSTS);
    job.env("BURN_SHARD_PATIENCE", "1h");
    assert_says(
        &run(&job).error(),
        "BURN_SHARD_PATIENCE must be a whole number",
    );
}

#[test]
fn a_launcher_that_mpi_does_not_know() {
    let cluster = Cluster::new();
    let mut job = cluster.in_one_process(&finetune(&cluster.private("out"), "--mpi"), "cpu:3");
    job.env("SLURM_STEP_NUM_TASKS", "4");
    assert_says(&run(&job).error(), "4 ranks, but MPI finds only this one");
}

#[test]
fn a_full_disk_on_one_host() {
    let cluster = Cluster::new();
    let disk = cluster.shared("disk");
    fs::create_dir(&disk).unwrap();
    let args = finetune(&cluster.private("out"), &format!("--offload {disk}"));
    let script = format!(r#"mount -t tmpfs -o size=16k none {disk} && exec "$@""#);
    let job = cluster.on_hosts_with(&args, THREE_HOSTS, 2, &script);
    assert_says(&run(&job).error(), "on host2 (rank 2): *No space left");
}

#[test]
fn a_rank_that_lives_but_does_no_work() {
    let cluster = Cluster::new();
    let model = cluster.private("model");
    cluster.scratch.copy_folder(case("llama"), &model);
    let args = finetune(&cluster.private("out"), &format!("--model {model}"));
    // Opening it never returns, as on a file server that hangs.
    let script = format!(r#"mkdir -p {model} && mkfifo {model}/model.safetensors && exec "$@""#);
    let mut job = cluster.on_hosts_with(&args, &["cpu:1"; 2], 1, &script);
    job.env("BURN_SHARD_PATIENCE", "5");
    assert_says(
        &run(&job).error(),
        "has waited for the work of host1 (rank 1) for 5 seconds",
    );
}
