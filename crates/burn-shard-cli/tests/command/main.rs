//! The `burn-shard` binary, run as users run it. One test binary, because linking is slow.

mod bad_input;
mod data;
#[cfg(unix)]
mod hard_conditions;
mod heap;
mod hub;
mod inference;
mod large_rows;
mod offload;
mod packing;
mod recorded;
mod resume;
mod settings;
mod spellings;
mod support;
