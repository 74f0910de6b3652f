//! All that the command prints goes through here, so that text from users' files stays text.
//!
//! A closed pipe or terminal is no reason to stop training, or to call finished work a failure. Any
//! other result that cannot be written is one.

use std::{
    fmt::{Display, Write as _},
    io::{self, IsTerminal, Write},
    sync::{LazyLock, OnceLock},
};

/// The first failure to write a result.
static FAILURE: OnceLock<String> = OnceLock::new();
/// A terminal that has been closed no longer says that it is one.
static IS_TERMINAL: LazyLock<bool> = LazyLock::new(|| io::stdout().is_terminal());

/// Runs a command, and fails if its result was not written whole.
pub fn checking_output(command: impl FnOnce() -> crate::Exit) -> crate::Exit {
    LazyLock::force(&IS_TERMINAL);
    let code = command()?;
    match FAILURE.get() {
        Some(failure) => Err(format!("standard output: {failure}").into()),
        None => Ok(code),
    }
}

fn write(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout();
    let written = stdout
        .write_all(text.as_bytes())
        .and_then(|()| stdout.flush());
    written.inspect_err(|error| {
        if error.kind() != io::ErrorKind::BrokenPipe && !*IS_TERMINAL {
            FAILURE.get_or_init(|| error.to_string());
        }
    })
}

/// Prints a line of the result.
pub fn say(result: impl Display) {
    let _ = write(&(message(&result.to_string()) + "\n"));
}

/// Prints progress, a warning or an error.
pub fn note(text: &str) {
    let _ = writeln!(io::stderr(), "{}", message(text));
}

pub fn warn(text: &str) {
    note(&format!("warning: {text}"));
}

/// Prints a piece of a model's reply, which a pipe or a file gets as it is.
pub fn stream(text: &str) -> io::Result<()> {
    match *IS_TERMINAL {
        true => write(&escape(text)),
        false => write(text),
    }
}

/// Later lines are indented, so that none passes for a message of its own.
fn message(text: &str) -> String {
    escape(text.trim_end_matches('\n')).replace('\n', "\n  ")
}

/// Spells out what a terminal would act on, in a way that is valid in a JSON string too.
fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        let turns_text_round = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() && !matches!(c, '\n' | '\t') || turns_text_round {
            let _ = write!(escaped, "\\u{:04x}", u32::from(c));
        } else {
            escaped.push(c);
        }
    }
    escaped
}
