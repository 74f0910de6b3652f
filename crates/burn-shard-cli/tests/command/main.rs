//! The `burn-shard` binary, run as users run it. One test binary, because linking is slow.

mod adapters;
mod added_tokens;
mod bad_input;
mod base_models;
mod columns;
mod damage;
mod data;
mod evaluation;
mod exports;
mod failures;
mod frozen;
#[cfg(unix)]
mod hard_conditions;
mod heap;
mod hub;
mod inference;
mod large_rows;
mod long_rows;
mod lr_scale;
mod offload;
mod old_runs;
mod ownership;
mod packing;
mod parts;
mod plans;
mod preview;
mod profile;
mod recorded;
#[allow(dead_code, reason = "other targets share it")]
#[path = "../common/recordings.rs"]
mod recordings;
mod replies;
mod resume;
mod settings;
mod spellings;
mod support;
mod values;
