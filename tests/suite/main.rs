//! burn-shard against plain Burn devices. One binary, because linking Burn is slow.

mod bridge;
mod chains;
mod conformance;
mod language_models;
mod memory;
mod modules;
mod optimizer;
mod random;
mod rule_table;
mod scenarios;
mod sharding;
mod support;
mod training;
