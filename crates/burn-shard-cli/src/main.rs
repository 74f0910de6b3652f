//! The `burn-shard` command.

use std::{env, process::ExitCode};

/// The system allocator returns every large tensor to the kernel, which zeroes it again for the next.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    burn_shard_cli::main(env::args_os().collect())
}
