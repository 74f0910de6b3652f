//! The `burn-shard` binary, run as users run it. One test binary, because linking is slow.

mod adapters;
mod added_tokens;
mod bad_input;
mod columns;
mod data;
mod evaluation;
mod exports;
mod frozen;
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
mod preview;
mod profile;
mod recorded;
mod resume;
mod settings;
mod spellings;
mod support;
