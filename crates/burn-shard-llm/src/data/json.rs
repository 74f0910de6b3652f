//! JSON lines and arrays.

use std::{
    collections::HashMap,
    io::{self, BufRead, BufReader, Read},
    path::PathBuf,
};

use serde::Deserialize;
use serde_json::{Map, Value, value::RawValue};

use super::{
    columns::Columns,
    fields::field_name,
    record::{
        Bytes, MAX_ROW_BYTES, MAX_ROW_VALUES, NOT_UTF8, Position, Record, Records, TOO_LONG,
        until_error, values_in,
    },
};
use crate::error::InFile;

/// serde_json's limit.
const MAX_DEPTH: isize = 127;

/// The fields that are text even where they hold a number, in a row and in a message.
const ROW_TEXTS: [&str; 7] = [
    "text",
    "prompt",
    "completion",
    "instruction",
    "input",
    "output",
    "system",
];
const MESSAGE_TEXTS: [&str; 2] = ["content", "value"];

/// A reader that knows its line, and keeps what it has read of a row.
struct Counted {
    inner: BufReader<Bytes>,
    line: usize,
    row: Vec<u8>,
    values: u64,
}

impl Read for Counted {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.inner.read(buffer)?;
        self.line += buffer[..read].iter().filter(|byte| **byte == b'\n').count();
        self.row.extend_from_slice(&buffer[..read]);
        self.values += values_in(&buffer[..read]);
        match self.values > MAX_ROW_VALUES {
            true => Err(io::Error::other(TOO_LONG)),
            false => Ok(read),
        }
    }
}

/// Objects that follow one another, on one line each or not, or that are the items of arrays.
pub(super) fn objects(text: Bytes, columns: &Columns, path: PathBuf) -> Records {
    let renamed = ROW_TEXTS.iter().filter_map(|own| columns.source_of(own));
    let texts: Vec<_> = renamed.chain(ROW_TEXTS).map(str::to_owned).collect();
    let mut text = Counted {
        inner: BufReader::new(text),
        line: 1,
        row: Vec::new(),
        values: 0,
    };
    let mut in_array = false;
    until_error(move || {
        loop {
            let place = Position::Line(text.line);
            text.row.clear();
            text.values = 0;
            match text.inner.fill_buf().in_file(&path)?.first() {
                None if in_array => {
                    return Err(place.error(&path, "the file ends inside its array"));
                }
                None => return Ok(None),
                Some(b'[') if !in_array => in_array = true,
                Some(b']') if in_array => in_array = false,
                // The last three are a byte-order mark, as where files were joined.
                Some(b' ' | b'\t' | b'\n' | b',' | 0xef | 0xbb | 0xbf) => {}
                Some(_) => {
                    let mut row = text.by_ref().take(MAX_ROW_BYTES);
                    let fields =
                        Map::deserialize(&mut serde_json::Deserializer::from_reader(&mut row));
                    let is_too_long = row.limit() == 0 || text.values > MAX_ROW_VALUES;
                    let mut fields = fields.map_err(|error| {
                        let problem = match is_too_long {
                            true => TOO_LONG.to_owned(),
                            false => fault_in(&text.row, &error),
                        };
                        place.error(&path, problem).with_source(error)
                    })?;
                    keep_spelling(&mut fields, &text.row, &texts);
                    return Ok(Some(Record { place, fields }));
                }
            }
            text.read_exact(&mut [0]).in_file(&path)?;
        }
    })
}

/// Says why the parser refused a row, of which it has read these bytes.
fn fault_in(row: &[u8], error: &serde_json::Error) -> String {
    if str::from_utf8(row).is_err_and(|invalid| invalid.error_len().is_some()) {
        return NOT_UTF8.to_owned();
    } else if open_brackets(row) > MAX_DEPTH {
        return format!("a row may be nested at most {MAX_DEPTH} deep");
    }
    // The parser counts from the start of the row, so its own line would mislead.
    let position = format!(" at line {} column {}", error.line(), error.column());
    let cause = error.to_string().replace(&position, "");
    format!("the row that starts here is not a JSON object: {cause}")
}

/// Returns how many arrays and objects are open at the end of this start of a row.
fn open_brackets(row: &[u8]) -> isize {
    let mut depth = 0;
    let mut in_string = false;
    let mut bytes = row.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => _ = bytes.next(),
            b'[' | b'{' if !in_string => depth += 1,
            b']' | b'}' if !in_string => depth -= 1,
            _ => {}
        }
    }
    depth
}

/// Turns the numbers in text fields into their own spelling, which a float would not keep: `1.50`, or an
/// integer of more than 64 bits.
fn keep_spelling(fields: &mut Map<String, Value>, source: &[u8], texts: &[impl AsRef<str>]) {
    let has_float = |item: &Value| match item {
        Value::Object(fields) => fields.values().any(Value::is_f64),
        _ => false,
    };
    let may_change = |value: &Value| match value {
        Value::Array(items) => items.iter().any(has_float),
        other => other.is_f64(),
    };
    if !fields.values().any(may_change) {
        return;
    }
    let sources: HashMap<String, &RawValue> = serde_json::from_slice(source).unwrap_or_default();
    for (name, source) in sources {
        match fields.get_mut(&name) {
            Some(value)
                if value.is_f64() && texts.iter().any(|own| own.as_ref() == field_name(&name)) =>
            {
                *value = source.get().into();
            }
            Some(Value::Array(items)) if items.iter().any(has_float) => {
                let sources: Vec<&RawValue> =
                    serde_json::from_str(source.get()).unwrap_or_default();
                for (item, source) in items.iter_mut().zip(sources) {
                    if let Value::Object(message) = item {
                        keep_spelling(message, source.get().as_bytes(), &MESSAGE_TEXTS);
                    }
                }
            }
            _ => {}
        }
    }
}
