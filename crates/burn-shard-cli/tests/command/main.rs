//! The `burn-shard` binary, run as users run it. One test binary, because linking is slow.

mod added_tokens;
mod bad_input;
mod data;
#[cfg(unix)]
mod hard_conditions;
mod heap;
mod hub;
mod inference;
mod large_rows;
mod lr_scale;
mod offload;
mod packing;
mod parts;
mod profile;
mod recorded;
mod resume;
mod settings;
mod spellings;
mod support;
