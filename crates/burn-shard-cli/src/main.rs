//! The `burn-shard` command.

mod args;
mod progress;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::Parser;

use args::{Cli, Command};
use progress::Progress;

/// The system allocator returns every large tensor to the kernel, which zeroes it again for the next.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let Command::Finetune(args) = Cli::parse().command;
    let settings = args.into_settings();
    let mut progress = Progress::default();
    let result = settings.run(|event| progress.show(event));
    let losses = progress.finish();

    // A closed pipe is no reason to panic, or to call a finished run a failure.
    match result {
        Ok(summary) => {
            for (op, count) in &summary.fallbacks {
                progress::warn(&format!("{op} ran unsharded {count} times"));
            }
            if let Some((first, last)) = losses {
                let _ = writeln!(io::stdout(), "loss   {first:.4} -> {last:.4}");
            }
            let _ = writeln!(
                io::stdout(),
                "model  {}",
                settings.out.join("model").display()
            );
            ExitCode::SUCCESS
        }
        Err(error) => {
            let _ = writeln!(io::stderr(), "error: {error}");
            ExitCode::FAILURE
        }
    }
}
