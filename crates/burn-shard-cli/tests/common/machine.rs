//! A machine with three simulated GPUs. `tests/simulator/README.md` lists its faults and its counts.

use std::{fmt::Display, fs, process::Command};

use serde_json::Value;

use crate::{process::*, support::case};

#[derive(Clone, Default)]
pub struct Machine {
    options: Vec<String>,
    variables: Vec<String>,
}

impl Machine {
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an option of `run.py`.
    pub fn with(mut self, option: &str) -> Self {
        self.options.push(option.to_owned());
        self
    }

    pub fn env(mut self, name: &str, value: impl Display) -> Self {
        self.variables.push(format!("{name}={value}"));
        self
    }

    pub fn broken(self, fault: &str) -> Self {
        self.env("SIMULATOR_BROKEN", fault)
    }

    pub fn disabling(self, fast_paths: &str) -> Self {
        self.env("BURN_SHARD_DISABLE", fast_paths)
    }

    pub fn run(&self, command: &Command) -> (Ended, Activity) {
        let report = tempfile::NamedTempFile::new().unwrap();
        let mut launcher = vec!["python3".to_owned(), case("../simulator/run.py")];
        launcher.push(format!("--report={}", report.path().display()));
        launcher.extend(self.options.clone());
        launcher.push("env".to_owned());
        launcher.extend(self.variables.clone());
        let ended = run(&launched_by(&launcher, command));
        let Ok(activity) = serde_json::from_reader(report) else {
            panic!(
                "the simulator ended with {:?}: {}",
                ended.code, ended.stderr
            );
        };
        (ended, Activity(activity))
    }
}

/// What the devices did.
pub struct Activity(Value);

impl Activity {
    #[track_caller]
    pub fn count(&self, name: &str) -> i64 {
        self.0["counts"][name].as_i64().expect(name)
    }

    /// Whether the source of any kernel that ran contains the text.
    pub fn compiled(&self, text: &str) -> bool {
        let mut paths = self.0["sources"].as_array().unwrap().iter();
        paths.any(|path| {
            fs::read_to_string(path.as_str().unwrap())
                .unwrap()
                .contains(text)
        })
    }
}
