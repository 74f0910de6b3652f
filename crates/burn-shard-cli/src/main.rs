//! The `burn-shard` command.

use std::{env, process::ExitCode};

use burn_shard_cli::TensorHeap;

#[global_allocator]
static ALLOCATOR: TensorHeap = TensorHeap::new();

fn main() -> ExitCode {
    burn_shard_cli::main(env::args_os().collect())
}
