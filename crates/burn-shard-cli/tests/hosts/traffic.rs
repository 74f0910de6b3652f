//! What crosses the network, by the counters of the first host's interface.

use std::{fs, process::Command};

use serde_json::json;

use crate::cluster::*;

const WIDTH: usize = 600;

/// What the first host receives and sends.
struct Traffic {
    received: f64,
    sent: f64,
}

fn bytes_so_far() -> Traffic {
    let table = fs::read_to_string("/proc/self/net/dev").unwrap();
    let (_, fields) = table.split_once("eth0:").unwrap();
    let field = |nth| fields.split_whitespace().nth(nth).unwrap().parse().unwrap();
    Traffic {
        received: field(0),
        sent: field(8),
    }
}

/// A cluster with a model in its shared folder.
struct WithModel {
    cluster: Cluster,
    model: String,
    bytes: f64,
}

impl WithModel {
    fn new() -> Self {
        let cluster = Cluster::new();
        let model = cluster.shared("model");
        let bytes = cluster.write_llama(&model, WIDTH, 0) as f64;
        Self {
            cluster,
            model,
            bytes,
        }
    }

    /// Runs a job, and returns its traffic in units of the model's size.
    fn traffic(&self, job: &Command) -> Traffic {
        let before = bytes_so_far();
        succeeds(job);
        let after = bytes_so_far();
        Traffic {
            received: (after.received - before.received) / self.bytes,
            sent: (after.sent - before.sent) / self.bytes,
        }
    }

    /// Evaluates four batches of rows of one token, so that little but weights travels.
    fn sent_in_eval(&self, flags: &str, devices: &[&str]) -> f64 {
        let data = self.cluster.private("rows.jsonl");
        self.cluster
            .scratch
            .write_rows(&data, vec![json!({"input_ids": [1, 2]}); 24]);
        let args = format!(
            "eval --model {} --data {data} --batch-size 6 {flags}",
            self.model
        );
        self.traffic(&self.cluster.on_hosts(&args, devices)).sent
    }
}

#[track_caller]
fn assert_within(got: f64, want: f64, margin: f64) {
    assert!((got - want).abs() <= margin, "{got} is not {want}");
}

#[test]
fn each_host_reads_its_own_part_of_a_shared_model() {
    let mut setup = WithModel::new();
    let shared = setup.sent_in_eval("", THREE_HOSTS);
    setup.model = setup.cluster.private("model");
    setup.cluster.scratch.copy_folder("model", &setup.model);
    assert_within(
        setup.sent_in_eval("", THREE_HOSTS) - shared,
        2.0 / 3.0,
        0.05,
    );
}

#[test]
fn a_weight_goes_to_a_host_once_for_all_its_members() {
    // A quarter of each weight in each of four passes. The embedding stays where it is.
    assert_within(
        WithModel::new().sent_in_eval("", &["cpu:1", "cpu:3"]),
        1.0,
        0.15,
    );
}

#[test]
fn under_hybrid_sharding_it_goes_once_for_all_passes() {
    assert_within(
        WithModel::new().sent_in_eval("--hybrid", &["cpu:1", "cpu:3"]),
        0.25,
        0.15,
    );
}

#[test]
fn each_host_writes_and_reads_its_own_part_of_a_shared_checkpoint() {
    let setup = WithModel::new();
    let cluster = &setup.cluster;
    let flags = |steps| format!("--model {} --resume --steps {steps}", setup.model);
    let [private, shared] = [cluster.private("out"), cluster.shared("out")].map(|out| {
        let train =
            |steps| setup.traffic(&cluster.on_hosts(&finetune(&out, &flags(steps)), THREE_HOSTS));
        let received = train(1).received;
        let sent = train(2).sent;
        cluster.assert_bits_of_cpu_3(&out, &flags(2));
        assert_eq!(
            succeeds(Command::new("find").args([&out, "-name", "witness*"])),
            ""
        );
        Traffic { received, sent }
    });
    // Two thirds of the weights, and of two moments: in the save, and again in the load.
    assert_within(private.received - shared.received, 2.0, 0.1);
    assert_within(private.sent - shared.sent, 2.0, 0.1);
}

#[test]
fn another_model_at_the_same_path_is_not_read() {
    let WithModel { cluster, model, .. } = WithModel::new();
    let other = cluster.shared("other");
    cluster.write_llama(&other, WIDTH, 1);
    let out = cluster.private("out");
    let flags = format!("--model {model} --steps 1");
    let script = format!(r#"mount --bind {other} {model} && exec "$@""#);
    succeeds(&cluster.on_hosts_with(&finetune(&out, &flags), THREE_HOSTS, 1, &script));
    cluster.assert_bits_of_cpu_3(&out, &flags);
}
