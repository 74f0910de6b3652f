//! The `burn-shard` binary, run as users run it. One test binary, because linking is slow.

mod bad_input;
mod data;
mod inference;
mod recorded;
mod resume;
mod settings;
mod support;
