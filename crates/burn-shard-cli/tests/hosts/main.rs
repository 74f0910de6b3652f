//! The command on three hosts. These tests run under `network.py`: see `tests/hosts/README.md`.

#[cfg(feature = "cuda")]
#[allow(dead_code, reason = "other targets share it")]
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

mod bits;
mod cluster;
mod faults;
#[cfg(feature = "cuda")]
mod gpus;
mod refusals;
mod traffic;
