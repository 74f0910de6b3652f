//! Jobs on the hosts of `network.py`.

use std::{
    collections::BTreeMap,
    env,
    process::Command,
    sync::{LockResult, Mutex, MutexGuard},
};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::recordings;
pub use crate::{process::*, support::*};

pub const BINARY: &str = env!("CARGO_BIN_EXE_burn-shard");
pub const THREE_HOSTS: &[&str] = &["cpu:1"; 3];

/// Returns the arguments of a recorded case, with more flags.
pub fn case_args(case: &str, out: &str, flags: &str) -> String {
    format!(
        "{} --out {out} {flags}",
        recordings::args(&recordings::named(case))
    )
}

pub fn finetune(out: &str, flags: &str) -> String {
    case_args("plain-llama", out, flags)
}

/// The network, which one test has at a time: tests count its bytes, cut its links and kill its ranks.
pub struct Cluster {
    /// Every host sees this folder.
    pub scratch: Scratch,
    private: TempDir,
    _turn: LockResult<MutexGuard<'static, ()>>,
}

impl Cluster {
    pub fn new() -> Self {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let private = env::var_os("PRIVATE").expect("run these tests under tests/hosts/network.py");
        Self {
            scratch: Scratch::new(),
            private: tempfile::tempdir_in(private).unwrap(),
            _turn: ONE_AT_A_TIME.lock(),
        }
    }

    /// Returns a path that every host sees.
    pub fn shared(&self, name: &str) -> String {
        self.scratch.path(name).display().to_string()
    }

    /// Returns a path in a folder that only the first host sees.
    pub fn private(&self, name: &str) -> String {
        self.private.path().join(name).display().to_string()
    }

    pub fn in_one_process(&self, args: &str, devices: &str) -> Command {
        self.scratch.command(&format!("{args} --devices {devices}"))
    }

    /// Returns a job with a rank for each entry of `devices`.
    pub fn on_hosts(&self, args: &str, devices: &[&str]) -> Command {
        self.on_hosts_with(args, devices, 0, "")
    }

    /// Like [`Self::on_hosts`], but one rank is started by a script, in which `"$@"` is its command.
    pub fn on_hosts_with(
        &self,
        args: &str,
        devices: &[&str],
        rank: usize,
        script: &str,
    ) -> Command {
        let mut job = Command::new("mpirun");
        job.env("HF_HUB_OFFLINE", "1");
        for (own, devices) in devices.iter().enumerate() {
            if own > 0 {
                job.arg(":");
            }
            job.args(["-n", "1"]);
            if own == rank && !script.is_empty() {
                job.args(["sh", "-c", script, "sh"]);
            }
            let command = self.in_one_process(&format!("{args} --mpi"), devices);
            job.arg(BINARY).args(command.get_args());
        }
        job
    }

    /// Returns a run's metrics without their times, and its exported weights by their files' names.
    pub fn results(&self, out: &str) -> (Vec<Value>, BTreeMap<String, Vec<u8>>) {
        let mut files = BTreeMap::new();
        for export in ["adapter", "model"] {
            let folder = format!("{out}/{export}");
            if !self.scratch.path(&folder).exists() {
                continue;
            }
            for name in self.scratch.names(&folder) {
                if name.ends_with(".safetensors") {
                    let bytes = self.scratch.bytes(&format!("{folder}/{name}"));
                    files.insert(format!("{export}/{name}"), bytes);
                }
            }
        }
        (self.scratch.metrics(out), files)
    }

    #[track_caller]
    pub fn assert_same_bits(&self, got: &str, want: &str) {
        let (metrics, files) = self.results(got);
        let (want_metrics, want_files) = self.results(want);
        assert_eq!(metrics, want_metrics);
        assert!(
            !files.is_empty() && files == want_files,
            "the weights differ"
        );
    }

    /// Repeats the run in `out` in one process, compares the two, and returns the repeat's folder.
    #[track_caller]
    pub fn assert_bits_of_one_process(
        &self,
        out: &str,
        case: &str,
        flags: &str,
        devices: &str,
    ) -> String {
        let alone = tempfile::tempdir_in(&self.private).unwrap().keep();
        let alone = alone.display().to_string();
        succeeds(&self.in_one_process(&case_args(case, &alone, flags), devices));
        self.assert_same_bits(out, &alone);
        alone
    }

    /// The same for a run of [`finetune`], on three members.
    #[track_caller]
    pub fn assert_bits_of_cpu_3(&self, out: &str, flags: &str) {
        self.assert_bits_of_one_process(out, "plain-llama", flags, "cpu:3");
    }

    /// Writes a Llama of one layer that is wider than the recorded one, and returns its weights' bytes.
    pub fn write_llama(&self, folder: &str, width: usize, seed: u64) -> usize {
        let config = self.scratch.json(&case("llama/config.json"));
        let size = |key: &str| config[key].as_u64().unwrap() as usize;
        let queries = size("head_dim") * size("num_attention_heads");
        let keys = size("head_dim") * size("num_key_value_heads");
        let shapes = [
            ("embed_tokens", vec![size("vocab_size"), width]),
            ("layers.0.input_layernorm", vec![width]),
            ("layers.0.self_attn.q_proj", vec![queries, width]),
            ("layers.0.self_attn.k_proj", vec![keys, width]),
            ("layers.0.self_attn.v_proj", vec![keys, width]),
            ("layers.0.self_attn.o_proj", vec![width, queries]),
            ("layers.0.post_attention_layernorm", vec![width]),
            ("layers.0.mlp.gate_proj", vec![width + 1, width]),
            ("layers.0.mlp.up_proj", vec![width + 1, width]),
            ("layers.0.mlp.down_proj", vec![width, width + 1]),
            ("norm", vec![width]),
        ];
        let mut random = StdRng::seed_from_u64(seed);
        let mut tensors = Tensors::new();
        let mut bytes = 0;
        for (name, shape) in shapes {
            let len: usize = shape.iter().product();
            let values = (0..len).map(|_| random.random_range(-0.1..0.1)).collect();
            tensors.insert(format!("model.{name}.weight"), (shape, values));
            bytes += len * size_of::<f32>();
        }
        self.scratch
            .copy_weights("llama", folder, |all| *all = tensors);
        self.scratch
            .edit_json(&format!("{folder}/config.json"), |config| {
                config["hidden_size"] = json!(width);
                config["intermediate_size"] = json!(width + 1);
                config["num_hidden_layers"] = json!(1);
            });
        bytes
    }
}

/// Expects success, and returns standard output.
#[track_caller]
pub fn succeeds(command: &Command) -> String {
    let ended = run(command);
    ended.assert_success();
    ended.stdout
}
