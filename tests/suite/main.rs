//! burn-shard against plain Burn devices. One binary, because linking Burn is slow.

mod bridge;
mod burn_calls;
mod burn_optimizers;
mod chains;
mod checkpoints;
mod collectives;
mod compact;
mod conformance;
#[cfg(feature = "cuda")]
mod cuda;
mod editing;
mod ema;
mod families;
mod freezing;
mod fused_ops;
mod groups;
#[cfg(feature = "mpi")]
mod hosts;
mod language_models;
mod long_rows;
mod memory;
mod modules;
mod moves;
mod objectives;
mod offload;
mod optimizer;
mod perturbation;
mod precision;
mod profile;
mod random;
mod recomputation;
mod resizing;
mod rule_table;
mod scenarios;
mod sequences;
mod sharding;
mod small_updates;
mod sums;
mod support;
mod ties;
mod training;
mod views;
mod weight_files;
mod whole_steps;
