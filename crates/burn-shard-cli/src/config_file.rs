//! `--config FILE`: a TOML file whose values become the defaults of the flags. So they are parsed like
//! any flag's, the command line overrides them, and a new flag needs no line here.

use std::{
    collections::HashMap,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
};

use clap::{Arg, ArgAction, ArgMatches, Command, CommandFactory, Id, parser::ValueSource};
use toml::{Table, Value};

use crate::args::Cli;

/// Returns the parser for these arguments, with the defaults of any config file that they name.
pub fn parser(args: &[OsString]) -> Result<Command, String> {
    let lenient = Cli::command()
        .ignore_errors(true)
        .try_get_matches_from(args);
    let Some((name, given)) = lenient.as_ref().ok().and_then(ArgMatches::subcommand) else {
        return Ok(Cli::command());
    };
    let Ok(Some(path)) = given.try_get_one::<PathBuf>("config") else {
        return Ok(Cli::command());
    };
    let mut built = Cli::command();
    built.build();
    let command = built.find_subcommand(name).expect("it was parsed");
    let mut defaults =
        read(path, command, given).map_err(|problem| format!("{}: {problem}", path.display()))?;
    let with_default = |arg: Arg| match defaults.remove(arg.get_id()) {
        Some(values) if !values.is_empty() => arg.required(false).default_values(values),
        _ => arg,
    };
    Ok(Cli::command().mut_subcommand(name, |command| command.mut_args(with_default)))
}

/// Returns the file's values for each flag that the command line neither gives nor excludes.
fn read(
    path: &Path,
    command: &Command,
    given: &ArgMatches,
) -> Result<HashMap<Id, Vec<&'static str>>, String> {
    let text = fs::read_to_string(path).map_err(|error| error.to_string())?;
    let table =
        toml::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| error.to_string())?;
    let is_given =
        |arg: &&Arg| given.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine);
    let excludes = |arg: &Arg, other: &Arg| command.get_arg_conflicts_with(arg).contains(&other);
    let flags = command.get_arguments();
    let flags =
        Vec::from_iter(flags.filter(|arg| !["config", "help"].contains(&arg.get_id().as_str())));

    let mut defaults = HashMap::<_, Vec<_>>::new();
    for (key, values) in flatten(table) {
        let Some(flag) = flags.iter().copied().find(|flag| is_called(flag, &key)) else {
            return Err(format!("`{key}` is not a flag of `{}`", command.get_name()));
        };
        let has_several = defaults.contains_key(flag.get_id()) || values.len() > 1;
        if has_several && !matches!(flag.get_action(), ArgAction::Append) {
            return Err(format!("`{key}` has several values, but takes one"));
        }
        let texts = defaults.entry(flag.get_id().clone()).or_default();
        let overrides = |arg| arg == flag || excludes(arg, flag) || excludes(flag, arg);
        if flags.iter().copied().filter(is_given).any(overrides) {
            continue;
        }
        for value in values {
            let text = match (flag.get_action().takes_values(), value) {
                (true, Value::String(text)) => text,
                (true, number @ (Value::Integer(_) | Value::Float(_))) => number.to_string(),
                (false, Value::Boolean(is_on)) => is_on.to_string(),
                (_, other) => return Err(format!("`{key}` cannot be {other}")),
            };
            // clap keeps a default for the life of the process.
            texts.push(&*text.leak());
        }
    }
    Ok(defaults)
}

fn is_called(flag: &Arg, key: &str) -> bool {
    let mut names = flag.get_all_aliases().unwrap_or_default();
    names.extend(flag.get_long());
    names.contains(&key.replace('_', "-").to_lowercase().as_str())
}

/// Returns each key with its values. Tables only group keys.
fn flatten(table: Table) -> Vec<(String, Vec<Value>)> {
    let entries = table.into_iter().flat_map(|(key, value)| match value {
        Value::Array(values) => vec![(key, values)],
        Value::Table(inner) => flatten(inner),
        value => vec![(key, vec![value])],
    });
    entries.collect()
}
