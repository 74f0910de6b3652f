//! The command on simulated GPUs, which need Python and g++. See `tests/simulator/README.md`.

#[path = "../common/machine.rs"]
mod machine;
#[path = "../common/process.rs"]
mod process;
#[allow(dead_code, reason = "other targets share it")]
#[path = "../common/recordings.rs"]
mod recordings;
#[allow(dead_code, reason = "other targets share it")]
#[path = "../command/support.rs"]
mod support;

mod fallbacks;
mod hangs;
mod memory;
mod runs;
mod training;
