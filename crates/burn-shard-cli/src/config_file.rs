//! `--config FILE`: flags from a TOML file, which those on the command line override.

use std::{ffi::OsString, fs, path::Path};

use clap::CommandFactory;
use toml::{Table, Value};

use crate::args::Cli;

/// The arguments, with those of any config file added.
pub fn expand(mut args: Vec<OsString>) -> Result<Vec<OsString>, String> {
    let mut cli = Cli::command();
    cli.build();
    let Ok(matches) = Cli::command()
        .ignore_errors(true)
        .try_get_matches_from(&args)
    else {
        return Ok(args);
    };
    let Some((name, given)) = matches.subcommand() else {
        return Ok(args);
    };
    let Ok(Some(path)) = given.try_get_one::<std::path::PathBuf>("config") else {
        return Ok(args);
    };
    let in_file = |problem: String| format!("{}: {problem}", path.display());
    let command = cli.find_subcommand(name).expect("it was parsed");
    let is_given = |flag: &str| {
        let is_flag =
            |arg: &OsString| arg.to_string_lossy().split('=').next() == Some(&format!("--{flag}"));
        args.iter().any(is_flag)
    };

    let mut added = Vec::new();
    for (key, value) in flatten(read(path).map_err(in_file)?) {
        let flag = key.replace('_', "-");
        let known = command
            .get_arguments()
            .find(|arg| arg.get_long() == Some(&flag));
        let known = known.filter(|_| !["config", "help"].contains(&flag.as_str()));
        let known = known.ok_or_else(|| in_file(format!("`{key}` is not a flag of `{name}`")))?;
        let is_length = |flag: &str| ["steps", "epochs"].contains(&flag);
        if is_given(&flag) || is_length(&flag) && (is_given("steps") || is_given("epochs")) {
            continue;
        }
        for value in value.as_array().cloned().unwrap_or_else(|| vec![value]) {
            match (known.get_action().takes_values(), value) {
                (false, Value::Boolean(is_on)) => added.extend(is_on.then(|| format!("--{flag}"))),
                (true, Value::String(text)) => added.push(format!("--{flag}={text}")),
                (true, number @ (Value::Integer(_) | Value::Float(_))) => {
                    added.push(format!("--{flag}={number}"))
                }
                (_, other) => return Err(in_file(format!("`{key}` cannot be {other}"))),
            }
        }
    }
    args.extend(added.into_iter().map(OsString::from));
    Ok(args)
}

fn read(path: &Path) -> Result<Table, String> {
    let text = fs::read_to_string(path).map_err(|error| error.to_string())?;
    text.trim_start_matches('\u{feff}')
        .parse()
        .map_err(|error: toml::de::Error| error.to_string())
}

/// Tables only group keys.
fn flatten(table: Table) -> Vec<(String, Value)> {
    let entries = table.into_iter().flat_map(|(key, value)| match value {
        Value::Table(inner) => flatten(inner),
        value => vec![(key, value)],
    });
    entries.collect()
}
