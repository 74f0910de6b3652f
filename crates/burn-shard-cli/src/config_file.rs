//! `--config FILE`: flags from a TOML file, which those on the command line override.

use std::{collections::HashSet, ffi::OsString, fs, path::Path};

use clap::{Arg, ArgAction, CommandFactory, parser::ValueSource};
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
    let is_given =
        |arg: &Arg| given.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine);
    let excludes = |arg: &Arg, other: &Arg| command.get_arg_conflicts_with(arg).contains(&other);
    let flags = || {
        let flags = command.get_arguments();
        flags.filter(|arg| !["config", "help"].contains(&arg.get_id().as_str()))
    };

    let (mut added, mut seen) = (Vec::new(), HashSet::new());
    for (key, value) in flatten(read(path).map_err(in_file)?) {
        let flag = key.replace('_', "-").to_lowercase();
        let has_name = |arg: &&Arg| {
            let mut names = arg.get_all_aliases().unwrap_or_default();
            names.extend(arg.get_long());
            names.contains(&flag.as_str())
        };
        let Some(known) = flags().find(has_name) else {
            return Err(in_file(format!("`{key}` is not a flag of `{name}`")));
        };
        let is_repeated = !seen.insert(known.get_id());
        let has_several = value.as_array().is_some_and(|values| values.len() > 1);
        if (is_repeated || has_several) && !matches!(known.get_action(), ArgAction::Append) {
            return Err(in_file(format!(
                "`{key}` has several values, but takes one"
            )));
        }
        let overrides = |arg: &Arg| arg == known || excludes(arg, known) || excludes(known, arg);
        if flags().any(|arg| is_given(arg) && overrides(arg)) {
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
