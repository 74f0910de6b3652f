//! All that the command prints goes through here, so that text from users' files stays text.
//!
//! A closed pipe or terminal is no reason to stop training, or to call finished work a failure.

use std::{
    fmt::{Display, Write as _},
    io::{self, IsTerminal, Write},
};

/// Prints a line of the result.
pub fn say(result: impl Display) {
    let _ = writeln!(io::stdout(), "{}", message(&result.to_string()));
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
    let mut stdout = io::stdout();
    match stdout.is_terminal() {
        true => write!(stdout, "{}", escape(text))?,
        false => write!(stdout, "{text}")?,
    }
    stdout.flush()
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
