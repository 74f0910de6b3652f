//! The `burn-shard` command.

mod args;
mod checkpoints;
mod config_file;
mod finetune;
mod inspect;
mod progress;

use std::{
    error::Error,
    fmt::Display,
    io::{self, Write},
    ops::ControlFlow,
    process::ExitCode,
};

use clap::Parser;
use serde_json::json;

use args::{Cli, Command};

/// The system allocator returns every large tensor to the kernel, which zeroes it again for the next.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

type Outcome = Result<ExitCode, Box<dyn Error>>;

fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        progress::note(&format!("error: {error}"));
        ExitCode::FAILURE
    })
}

fn run() -> Outcome {
    match Cli::parse_from(config_file::expand(std::env::args_os().collect())?).command {
        Command::Finetune(args) => return finetune::run(*args),
        Command::Eval(args) => say(json!(args.into_settings().run(progress::warn)?)),
        Command::Generate(args) => {
            let mut stdout = io::stdout();
            args.into_settings().run(|text| {
                match write!(stdout, "{text}").and_then(|()| stdout.flush()) {
                    Ok(()) => ControlFlow::Continue(()),
                    Err(_) => ControlFlow::Break(()),
                }
            })?;
            say("");
        }
        Command::Inspect { path, json } => inspect::run(&path, json)?,
        Command::Verify { checkpoint } => return checkpoints::verify(&checkpoint),
        Command::Consolidate(args) => checkpoints::consolidate(&args)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Prints a result. A closed pipe is no reason to panic, or to call finished work a failure.
fn say(result: impl Display) {
    let _ = writeln!(io::stdout(), "{result}");
}
