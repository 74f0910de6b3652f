//! Runs a command that might hang, and checks how it ended.

use std::{ffi::OsStr, process::Command};

/// Returns `command` with a launcher, such as `env A=1`, before its program.
pub fn launched_by(launcher: &[impl AsRef<OsStr>], command: &Command) -> Command {
    let mut outer = Command::new(&launcher[0]);
    outer
        .args(&launcher[1..])
        .arg(command.get_program())
        .args(command.get_args());
    outer.envs(
        command
            .get_envs()
            .filter_map(|(name, value)| Some((name, value?))),
    );
    if let Some(folder) = command.get_current_dir() {
        outer.current_dir(folder);
    }
    outer
}

pub struct Ended {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// Runs a command to its end, or for a quarter of an hour.
pub fn run(command: &Command) -> Ended {
    let output = launched_by(&["timeout", "900"], command).output().unwrap();
    Ended {
        code: output.status.code(),
        stdout: String::from_utf8_lossy(&output.stdout).into(),
        stderr: String::from_utf8_lossy(&output.stderr).into(),
    }
}

impl Ended {
    #[track_caller]
    pub fn assert_success(&self) {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
    }

    /// Expects an error and no panic, and returns standard error.
    #[track_caller]
    pub fn error(self) -> String {
        assert_eq!(self.code, Some(1), "{}", self.stderr);
        assert!(!self.stderr.contains("panicked"), "{}", self.stderr);
        self.stderr
    }
}

/// Expects a line that contains `pattern`, in which `*` stands for any text.
#[track_caller]
pub fn assert_says(said: &str, pattern: &str) {
    let matches = |line| {
        let mut parts = pattern.split('*');
        parts
            .try_fold(line, |rest: &str, part| Some(rest.split_once(part)?.1))
            .is_some()
    };
    assert!(said.lines().any(matches), "no {pattern:?} in: {said}");
}
