//! CSV, with any common separator and any lines above its header.

use std::{
    fs::File,
    io::{BufRead, BufReader, BufWriter, Read, Seek, Write},
    path::{Path, PathBuf},
};

use csv::{ByteRecord, ReaderBuilder};
use serde_json::{Map, Value};

use super::{
    columns::Columns,
    fields::field_name,
    quoting::Quoting,
    record::{
        Bytes, MAX_ROW_BYTES, NOT_UTF8, Position, Record, Records, TOO_LONG, is_too_long,
        no_temporary_file, until_error,
    },
    row_format::{MASKS, RowFormat},
    suggestion,
};
use crate::{Error, error::InFile};

const MAX_LINES_ABOVE: usize = 50;
/// Columns whose cells hold JSON.
const LISTS: [&str; 9] = [
    "messages",
    "conversations",
    "history",
    "tools",
    "input_ids",
    "labels",
    "attention_mask",
    "position_ids",
    "seq_lengths",
];

pub(super) struct Header {
    pub lines_above: usize,
    pub separator: u8,
    /// Whether a space follows each separator, and so belongs to no cell.
    is_spaced: bool,
    pub names: Vec<String>,
    /// Whether each column holds JSON.
    holds_json: Vec<bool>,
}

fn reader<R: Read>(text: R, separator: u8, is_quoted: bool) -> csv::Reader<R> {
    ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .quoting(is_quoted)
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
    let lines = head.split(|byte| *byte == b'\n').take(MAX_LINES_ABOVE);
    let holds_json = |name: &String| {
        LISTS.iter().chain(&MASKS).any(|list| list == name) && !columns.is_renamed(name)
    };
    lines.enumerate().find_map(|(lines_above, line)| {
        // The last of equals wins, so a lone column is taken to have commas.
        let candidates = b"|\t;,".iter().filter_map(|separator| {
            let cells = reader(line, *separator, true).records().next()?.ok()?;
            let names: Vec<_> = cells.iter().map(field_name).collect();
            is_header(&names).then(|| Header {
                lines_above,
                separator: *separator,
                is_spaced: cells.iter().skip(1).all(|cell| cell.starts_with(' ')),
                holds_json: names.iter().map(holds_json).collect(),
                names,
            })
        });
        candidates.max_by_key(|header| header.names.len())
    })
}

/// Copies the lines below the header into a temporary file, and says whether their cells are quoted.
fn scan(text: Bytes, header: &Header, path: &Path) -> Result<(File, bool), Error> {
    let no_room = |error| no_temporary_file(path, "rows", error);
    let mut copy = BufWriter::new(tempfile::tempfile().map_err(no_room)?);
    let mut quoting = Quoting::new(header.separator, header.names.len());
    let mut text = BufReader::new(text);
    let mut line = Vec::new();
    for number in 1.. {
        line.clear();
        let mut limited = text.by_ref().take(MAX_ROW_BYTES + 2);
        if limited.read_until(b'\n', &mut line).in_file(path)? == 0 {
            break;
        } else if limited.limit() == 0 {
            return Err(Position::Line(number).error(path, TOO_LONG));
        } else if number > header.lines_above + 1 {
            line.extend((!line.ends_with(b"\n")).then_some(b'\n'));
            quoting.scan(number, &line);
            copy.write_all(&line).map_err(no_room)?;
        }
    }
    let is_quoted = quoting.is_used();
    let is_quoted =
        is_quoted.map_err(|(line, problem)| Position::Line(line).error(path, problem))?;
    let copy = copy.into_inner();
    let mut copy = copy.map_err(|error| no_room(error.into_error()))?;
    copy.rewind().map_err(no_room)?;
    Ok((copy, is_quoted))
}

pub(super) fn rows(text: Bytes, header: Header, path: PathBuf) -> Result<Records, Error> {
    let (text, is_quoted) = scan(text, &header, &path)?;
    for (index, name) in header.names.iter().enumerate() {
        if !name.is_empty() && header.names[..index].contains(name) {
            let place = Position::Line(header.lines_above + 1);
            return Err(place.error(&path, format!("two columns are named `{name}`")));
        }
    }
    let mut reader = reader(text.take(0), header.separator, is_quoted);
    let mut cells = ByteRecord::new();

    Ok(until_error(move || {
        loop {
            // The parser reads ahead by its buffer, which is far smaller than the slack.
            reader.get_mut().set_limit(MAX_ROW_BYTES + (1 << 16));
            if !reader.read_byte_record(&mut cells).in_file(&path)? {
                return Ok(None);
            }
            let bytes = cells.as_slice();
            let breaks = bytes.iter().filter(|byte| **byte == b'\n').count();
            let line = header.lines_above + reader.position().line() as usize - breaks;
            let place = Position::Line(line);
            if is_too_long(bytes) || reader.get_ref().limit() == 0 {
                return Err(place.error(&path, TOO_LONG));
            }
            let fields = fields(&header, &cells).map_err(|problem| place.error(&path, problem))?;
            if let Some(fields) = fields {
                return Ok(Some(Record { place, fields }));
            }
        }
    }))
}

/// Names the cells. Returns `None` for an empty row, or for the header again, as where files were joined.
fn fields(header: &Header, cells: &ByteRecord) -> Result<Option<Map<String, Value>>, String> {
    let names = &header.names;
    let cells: Result<Vec<_>, _> = cells.iter().map(str::from_utf8).collect();
    let mut cells = cells.map_err(|_| NOT_UTF8)?;
    for cell in cells.iter_mut().skip(1).filter(|_| header.is_spaced) {
        if cell.starts_with(" \"") {
            return Err("a space stands between a separator and a quote: remove it".into());
        }
        *cell = cell.strip_prefix(' ').unwrap_or(cell);
    }
    let is_blank = |cell: &&str| cell.trim().is_empty();
    let as_names = cells.iter().map(|cell| field_name(cell));
    if cells.iter().all(is_blank) || names.len() > 1 && as_names.eq(names.iter().cloned()) {
        return Ok(None);
    }
    let last_named = names.iter().rposition(|name| !name.is_empty());
    let named = last_named.map_or(0, |last| last + 1);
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
        let value = match header.holds_json[index] {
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
