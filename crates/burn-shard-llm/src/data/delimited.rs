//! CSV, with any common separator and any lines above its header.

use std::{
    io::{BufRead, BufReader, Read},
    path::PathBuf,
};

use csv::{ByteRecord, ReaderBuilder};
use serde_json::{Map, Value};

use super::{
    columns::Columns,
    fields::field_name,
    record::{Bytes, MAX_ROW_BYTES, NOT_UTF8, Place, Record, Records, TOO_LONG, until_error},
    sample::{MASKS, RowFormat},
    suggestion,
};
use crate::{Error, error::InFile};

const MAX_LINES_ABOVE: usize = 50;
/// Columns whose cells hold JSON.
const LISTS: [&str; 7] = [
    "messages",
    "conversations",
    "history",
    "tools",
    "input_ids",
    "labels",
    "attention_mask",
];
/// A last line of our own. If it does not arrive as a row, a quote was left open.
const END: &str = "\u{1}end\u{1}";

pub(super) struct Header {
    pub lines_above: usize,
    separator: u8,
    /// Whether a space follows each separator, and so belongs to no cell.
    is_spaced: bool,
    pub columns: usize,
    names: Vec<String>,
    /// Whether each column holds JSON.
    holds_json: Vec<bool>,
}

fn reader<R: Read>(text: R, separator: u8) -> csv::Reader<R> {
    ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .from_reader(text)
}

/// The first line that names the `wanted` columns, or if there are none, those of some kind of row.
pub(super) fn find_header(head: &[u8], wanted: &[&str], columns: &Columns) -> Option<Header> {
    first_line(head, columns, |names| {
        let has = |field: &str| {
            let mut names = names.iter();
            names.any(|name| name == field || columns.source_of(field) == Some(name))
        };
        match wanted {
            [] => RowFormat::matching(has).next().is_some(),
            wanted => wanted.iter().all(|name| has(&field_name(name))),
        }
    })
}

/// For a table without such a line, the likeliest header, as a row of empty cells.
pub(super) fn guess_header(head: &[u8]) -> Map<String, Value> {
    let as_row = |names: &[String]| names.iter().map(|name| (name.clone(), "".into())).collect();
    let none = Columns::default();
    let header = first_line(head, &none, |names| {
        suggestion::by_name(&as_row(names)).is_some()
    });
    let header = header.or_else(|| first_line(head, &none, |names| names.len() > 1));
    header.map(|own| as_row(&own.names)).unwrap_or_default()
}

/// The first line whose cells pass for a header.
fn first_line(
    head: &[u8],
    columns: &Columns,
    is_header: impl Fn(&[String]) -> bool,
) -> Option<Header> {
    let lines = head
        .split(|byte| *byte == b'\n')
        .take(MAX_LINES_ABOVE)
        .enumerate();
    let holds_json = |name: &String| {
        LISTS.iter().chain(&MASKS).any(|list| list == name) && !columns.is_renamed(name)
    };
    lines.into_iter().find_map(|(lines_above, line)| {
        // The last of equals wins, so a lone column is taken to have commas.
        let candidates = b"|\t;,".iter().filter_map(|separator| {
            let cells = reader(line, *separator).records().next()?.ok()?;
            let names: Vec<_> = cells.iter().map(field_name).collect();
            is_header(&names).then(|| Header {
                lines_above,
                separator: *separator,
                is_spaced: cells.iter().skip(1).all(|cell| cell.starts_with(' ')),
                columns: names.len(),
                holds_json: names.iter().map(holds_json).collect(),
                names,
            })
        });
        candidates.max_by_key(|header| header.columns)
    })
}

pub(super) fn rows(text: Bytes, header: Header, path: PathBuf) -> Result<Records, Error> {
    let Header {
        lines_above,
        separator,
        is_spaced,
        names,
        holds_json,
        ..
    } = header;
    let is_repeated =
        |index: &usize| !names[*index].is_empty() && names[..*index].contains(&names[*index]);
    if let Some(index) = (0..names.len()).find(is_repeated) {
        return Err(Place::Line(lines_above + 1)
            .error(&path, format!("two columns are named `{}`", names[index])));
    }
    let mut text = BufReader::new(text);
    for _ in 0..=lines_above {
        text.skip_until(b'\n').in_file(&path)?;
    }
    let text = text.chain(std::io::Cursor::new(format!("\n{END}\n")));
    let (mut reader, mut cells) = (reader(text.take(0), separator), ByteRecord::new());

    Ok(until_error(move || {
        loop {
            // The parser reads ahead by its buffer, which is far smaller than the slack.
            reader.get_mut().set_limit(MAX_ROW_BYTES + (1 << 16));
            reader.read_byte_record(&mut cells).in_file(&path)?;
            let breaks = cells
                .as_slice()
                .iter()
                .filter(|byte| **byte == b'\n')
                .count();
            let is_open = cells.as_slice().ends_with(format!("{END}\n").as_bytes());
            let place = Place::Line(
                lines_above + reader.position().line() as usize + usize::from(is_open) - breaks,
            );
            if cells.as_slice().len() as u64 > MAX_ROW_BYTES || reader.get_ref().limit() == 0 {
                return Err(place.error(&path, TOO_LONG));
            } else if is_open {
                return Err(
                    place.error(&path, "a quote in the row that starts here is never closed")
                );
            } else if cells.as_slice() == END.as_bytes() {
                return Ok(None);
            }
            if let Some(fields) = fields(&names, &holds_json, &cells, is_spaced)
                .map_err(|problem| place.error(&path, problem))?
            {
                return Ok(Some(Record { place, fields }));
            }
        }
    }))
}

/// `None` for an empty row, or for the header again, as where files were joined.
fn fields(
    names: &[String],
    holds_json: &[bool],
    cells: &ByteRecord,
    is_spaced: bool,
) -> Result<Option<Map<String, Value>>, String> {
    let mut cells: Vec<_> = cells
        .iter()
        .map(str::from_utf8)
        .collect::<Result<_, _>>()
        .map_err(|_| NOT_UTF8)?;
    for cell in cells.iter_mut().skip(1).filter(|_| is_spaced) {
        if cell.starts_with(" \"") {
            return Err("a space stands between a separator and a quote: remove it".into());
        }
        *cell = cell.strip_prefix(' ').unwrap_or(cell);
    }
    let is_blank = |cell: &&str| cell.trim().is_empty();
    if cells.iter().all(is_blank)
        || names.len() > 1
            && cells
                .iter()
                .map(|cell| field_name(cell))
                .eq(names.iter().cloned())
    {
        return Ok(None);
    }
    let named = names
        .iter()
        .rposition(|name| !name.is_empty())
        .map_or(0, |last| last + 1);
    if cells.len() < named || !cells[named..].iter().all(is_blank) {
        return Err(format!(
            "the row has {} cells, but the header {named}; a cell with the separator or a line break in it needs quotes",
            cells.len()
        ));
    }
    let mut fields = Map::new();
    for (index, cell) in cells.into_iter().enumerate().take(named) {
        let name = &names[index];
        if name.is_empty() {
            continue;
        }
        let value = match holds_json[index] {
            true if is_blank(&cell) => Value::Null,
            true => serde_json::from_str(cell)
                .map_err(|error| format!("the cell `{name}` is not JSON: {error}"))?,
            false if cell.is_empty() => Value::Null,
            false => cell.into(),
        };
        fields.insert(name.clone(), value);
    }
    Ok(Some(fields))
}
