//! Fine-tunes on a simulated machine.

use std::{fs, sync::Mutex};

use serde_json::{Value, json};

use crate::recordings;
pub use crate::{machine::*, process::*, support::*};

/// Each device compiles its own kernels, which is most of a test's time.
pub const ONE_GPU: &str = "--devices cuda:0,0,0";

pub struct Run {
    pub ended: Ended,
    pub gpus: Activity,
    pub scratch: Scratch,
}

impl Machine {
    /// Runs a recorded case on three GPUs, with more flags.
    pub fn run_case(&self, case: &Value, flags: &str) -> Run {
        // The tests of waiting and of patience go by the clock.
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let _turn = ONE_AT_A_TIME.lock();

        let scratch = Scratch::new();
        let args = format!("{} --devices cuda:0,1,2 {flags}", recordings::args(case));
        let (ended, gpus) = self.run(&scratch.command(&args));
        Run {
            ended,
            gpus,
            scratch,
        }
    }

    pub fn finetune(&self, flags: &str) -> Run {
        self.run_case(&recordings::named("plain-llama"), flags)
    }

    /// Expects the recorded losses.
    #[track_caller]
    pub fn train(&self, steps: usize, precision: &str, flags: &str) -> Run {
        let run = self.finetune(&format!("--steps {steps} --precision {precision} {flags}"));
        let want = recordings::metric(&recordings::named("plain-llama"), "loss");
        let tolerance = if precision == "f32" { 2e-5 } else { 0.02 };
        assert_near(&run.losses(), &want[..steps], tolerance);
        run
    }

    /// Expects an error before the first step, and returns standard error.
    #[track_caller]
    pub fn refusal(&self, flags: &str) -> String {
        let run = self.finetune(flags);
        let metrics = fs::read_to_string(run.scratch.path("out/metrics.jsonl"));
        assert_eq!(metrics.unwrap_or_default(), "", "{}", run.ended.stderr);
        run.ended.error()
    }
}

impl Run {
    #[track_caller]
    pub fn losses(&self) -> Vec<f64> {
        self.ended.assert_success();
        self.scratch.column("out", "loss")
    }

    /// Returns a number of the summary for each member.
    #[track_caller]
    pub fn of_members(&self, key: &str) -> Vec<i64> {
        self.ended.assert_success();
        let summary = self.scratch.json("out/summary.json");
        let members = summary["members"].as_array().unwrap();
        members
            .iter()
            .map(|member| member[key].as_i64().unwrap())
            .collect()
    }

    pub fn kernels(&self) -> Value {
        self.scratch.json("out/summary.json")["kernels"].take()
    }

    pub fn warnings(&self) -> Vec<&str> {
        self.ended
            .stderr
            .lines()
            .filter(|line| line.contains("warning: "))
            .collect()
    }

    #[track_caller]
    pub fn assert_no_warning(&self) {
        assert_eq!(self.warnings(), [""; 0]);
    }

    #[track_caller]
    pub fn assert_only_warning(&self, pattern: &str) {
        assert_eq!(self.warnings().len(), 1, "{}", self.ended.stderr);
        assert_says(self.warnings()[0], pattern);
    }
}

pub fn kernels(attention: &str, matmul: &str) -> Value {
    json!({"attention": attention, "matmul": matmul})
}
