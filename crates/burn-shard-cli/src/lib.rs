//! The `burn-shard` command. It is a library only so that the GPU check can carry it in one binary
//! with the measurements, and has no stable API.

mod args;
mod checkpoints;
mod config_file;
mod finetune;
mod inspect;
mod progress;

use std::{
    collections::HashSet,
    error::Error,
    ffi::OsString,
    fmt::Display,
    io::{self, Write},
    ops::ControlFlow,
    process::ExitCode,
    sync::Mutex,
};

use clap::Parser;
use log::Level;
use serde_json::json;

use args::{Cli, Command};

type Outcome = Result<ExitCode, Box<dyn Error>>;

/// Runs the command with these arguments, of which the first is its name.
#[doc(hidden)]
pub fn main(args: Vec<OsString>) -> ExitCode {
    install_logger();
    run(args).unwrap_or_else(|error| {
        progress::note(&format!("error: {error}"));
        ExitCode::FAILURE
    })
}

/// The engine warns through `log`, and CubeCL reports some failures nowhere else.
fn install_logger() {
    // The last would warn of every allocation that is tried again. One that fails is our error.
    let defaults = "error,burn_shard=warn,cubecl=warn,cubecl_server::command=error";
    // One failure comes again for all that depends on it.
    let said = Mutex::new(HashSet::new());
    env_logger::Builder::from_env(env_logger::Env::default().default_filter_or(defaults))
        .format(move |line, record| {
            let text = record.args().to_string();
            match record.level() {
                Level::Warn if !said.lock().is_ok_and(|mut said| said.insert(text.clone())) => {
                    Ok(())
                }
                Level::Warn => writeln!(line, "warning: {text}"),
                level => writeln!(line, "{}: {text}", level.as_str().to_lowercase()),
            }
        })
        .init();
}

fn run(args: Vec<OsString>) -> Outcome {
    match Cli::parse_from(config_file::expand(args)?).command {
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
