//! The `burn-shard` command. It is a library only so that the GPU check can carry it in one binary
//! with the measurements, and has no stable API.

mod args;
mod checkpoints;
mod config_file;
mod finetune;
mod heap;
mod inspect;
mod preview;
mod progress;
mod signals;
mod terminal;
mod trace;

use std::{
    collections::HashSet, error::Error, ffi::OsString, io::ErrorKind, ops::ControlFlow,
    process::ExitCode,
};

use burn_shard_llm::Setting;
use clap::FromArgMatches;
use log::Level;
use parking_lot::Mutex;
use serde_json::json;

use args::{Cli, Command};
#[doc(hidden)]
pub use heap::TensorHeap;
use terminal::{note, say, stream, warn};

type Exit = Result<ExitCode, Box<dyn Error>>;

/// Runs the command with these arguments, of which the first is its name.
#[doc(hidden)]
pub fn main(args: Vec<OsString>) -> ExitCode {
    install_logger();
    Setting::spell_with(args::flag);
    terminal::checking_output(|| run(args)).unwrap_or_else(|error| {
        note(&format!("error: {error}"));
        ExitCode::FAILURE
    })
}

/// The engine warns through `log`, and CubeCL reports some failures nowhere else.
#[doc(hidden)]
pub fn install_logger() {
    let defaults = [
        "error,burn_shard=warn,cubecl=warn",
        // It would warn of every allocation that is tried again. One that fails is our error.
        "cubecl_server::command=error",
        // It would warn whenever two GPUs cache the same kernel.
        "cubecl_server::compiler=error",
    ];
    // One failure comes again for all that depends on it.
    let said = Mutex::new(HashSet::new());
    env_logger::Builder::from_env(env_logger::Env::default().default_filter_or(defaults.join(",")))
        .format(move |_, record| {
            let text = record.args().to_string();
            match record.level() {
                // CubeCL's words for a launch on a tensor that found no memory, which is our error.
                Level::Warn if text.contains("Memory location was never initialized") => {}
                Level::Warn if !said.lock().insert(text.clone()) => {}
                Level::Warn => warn(&text),
                level => note(&format!("{}: {text}", level.as_str().to_lowercase())),
            }
            Ok(())
        })
        .init();
}

fn run(args: Vec<OsString>) -> Exit {
    let matches = config_file::parser(&args)?.try_get_matches_from(args);
    let cli = match matches.and_then(|matches| Cli::from_arg_matches(&matches)) {
        Ok(cli) => cli,
        Err(help) if !help.use_stderr() => {
            return match help.print() {
                Err(error) if error.kind() != ErrorKind::BrokenPipe => {
                    Err(format!("standard output: {error}").into())
                }
                _ => Ok(ExitCode::SUCCESS),
            };
        }
        // It quotes the arguments, which may be from a config file.
        Err(error) => {
            error.to_string().lines().for_each(note);
            return Ok(ExitCode::from(2));
        }
    };
    match cli.command {
        Command::Finetune(args) => return finetune::run(*args),
        Command::Eval(args) => say(json!(args.into_settings().run(warn)?)),
        Command::Generate(args) => {
            args.into_settings().run(|text| match stream(text) {
                Ok(()) => ControlFlow::Continue(()),
                Err(_) => ControlFlow::Break(()),
            })?;
            say("");
        }
        Command::Preview(args) => preview::run(args)?,
        Command::Inspect { path, json } => inspect::run(&path, json)?,
        Command::Verify { checkpoint } => return checkpoints::verify(&checkpoint),
        Command::Consolidate(args) => checkpoints::consolidate(&args)?,
    }
    Ok(ExitCode::SUCCESS)
}
