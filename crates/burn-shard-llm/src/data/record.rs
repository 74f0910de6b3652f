//! One row of a file, as named fields.

use std::{
    fmt::Display,
    io::{self, Read},
    iter,
    path::Path,
};

use serde_json::{Map, Value};

use crate::Error;

pub(super) const MAX_ROW_BYTES: u64 = 16 << 20;
/// A value takes some 70 bytes in memory, and two in a file.
pub(super) const MAX_ROW_VALUES: u64 = 4_000_000;
pub(super) const TOO_LONG: &str = "a row may have at most 16 MiB, and 4 million values";
pub(super) const NOT_UTF8: &str = "is not UTF-8: save the file as UTF-8";

/// The most values that this text can stand for as JSON, even as JSON within a string.
pub(super) fn values_in(text: &[u8]) -> u64 {
    let values = |byte: &u8| match byte {
        b',' | b'[' => 1,
        // An object is a hash table.
        b'{' => 16,
        _ => 0,
    };
    text.iter().map(values).sum()
}

pub(super) fn is_too_long(row: &[u8]) -> bool {
    row.len() as u64 > MAX_ROW_BYTES || values_in(row) > MAX_ROW_VALUES
}

pub(super) fn no_temporary_file(path: &Path, contents: &str, error: io::Error) -> Error {
    let problem = format!("its {contents} need a temporary file: {error}");
    Error::caused(path, problem, error)
}

pub(super) struct Record {
    pub place: Position,
    pub fields: Map<String, Value>,
}

impl Record {
    /// About how many bytes it holds.
    pub fn size(&self) -> usize {
        fn size(value: &Value) -> usize {
            let inner = match value {
                Value::String(text) => text.len(),
                Value::Array(items) => items.iter().map(size).sum(),
                Value::Object(fields) => fields.values().map(size).sum(),
                _ => 0,
            };
            size_of::<Value>() + inner
        }
        self.fields.values().map(size).sum()
    }
}

/// Where a record is in its file, counted from 1.
#[derive(Clone, Copy)]
pub(super) enum Position {
    Line(usize),
    Row(usize),
}

impl Position {
    pub fn error(self, path: &Path, problem: impl Display) -> Error {
        match self {
            Self::Line(line) => Error::File {
                path: path.to_owned(),
                line: Some(line),
                problem: problem.to_string(),
                source: None,
            },
            Self::Row(row) => Error::file(path, format!("row {row}: {problem}")),
        }
    }
}

pub(super) type Records = Box<dyn Iterator<Item = Result<Record, Error>>>;
pub(super) type Bytes = Box<dyn Read>;

/// The records that `next` gives, up to its first error.
pub(super) fn until_error(
    mut next: impl FnMut() -> Result<Option<Record>, Error> + 'static,
) -> Records {
    let mut has_ended = false;
    Box::new(iter::from_fn(move || {
        let record = if has_ended { None } else { next().transpose() };
        has_ended = !matches!(record, Some(Ok(_)));
        record
    }))
}
