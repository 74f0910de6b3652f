//! A file as a stream of records. Its content says what kind of file it is, where it can.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Cursor, Read},
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use parquet::file::reader::SerializedFileReader;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{
    columns::Columns,
    delimited,
    record::{Bytes, MAX_ROW_BYTES, NOT_UTF8, Place, Record, Records, TOO_LONG, until_error},
    suggestion,
};
use crate::{Error, error::InFile};

/// How much of a file is looked at to tell its kind.
const HEAD_BYTES: u64 = 1 << 16;

/// The start of a stream, and the stream as it was.
fn peek(mut bytes: Bytes) -> io::Result<(Vec<u8>, Bytes)> {
    let mut head = Vec::new();
    bytes.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
    Ok((head.clone(), Box::new(Cursor::new(head).chain(bytes))))
}

/// `fields` are the columns by which a table's header is known, unless they are the usual ones.
pub(super) fn open(path: &Path, fields: &[&str], columns: &Columns) -> Result<Records, Error> {
    if path.is_dir() {
        return Err(Error::file(path, "is a folder: name the data's file"));
    }
    let (mut head, mut bytes) = peek(Box::new(File::open(path).in_file(path)?)).in_file(path)?;
    let is_gzip = head.starts_with(b"\x1f\x8b");
    if is_gzip {
        (head, bytes) = peek(Box::new(MultiGzDecoder::new(bytes))).in_file(path)?;
    }
    if head.starts_with(b"PAR1") {
        let mut unpacked = || {
            tempfile::tempfile().and_then(|mut file| io::copy(&mut bytes, &mut file).map(|_| file))
        };
        let file = if is_gzip {
            unpacked()
        } else {
            File::open(path)
        };
        return parquet_rows(file.in_file(path)?, path.to_owned());
    }
    let decoded = DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(bytes);
    let (head, text) = peek(Box::new(Newlines {
        inner: decoded,
        after_return: false,
    }))
    .in_file(path)?;
    if head.contains(&0) {
        return Err(Error::file(
            path,
            "is not JSON, CSV, Parquet, gzip or text in UTF-8",
        ));
    }
    let name = path
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .to_lowercase();
    let extension = name
        .trim_end_matches(".gz")
        .rsplit_once('.')
        .map_or("", |(_, extension)| extension);
    let (path, start) = (path.to_owned(), head.trim_ascii_start());
    let opens = |bracket: u8, next: &[u8]| {
        start.first() == Some(&bracket)
            && start[1..]
                .trim_ascii_start()
                .first()
                .is_some_and(|c| next.contains(c))
    };
    if ["json", "jsonl", "ndjson"].contains(&extension) || opens(b'{', b"\"") || opens(b'[', b"{") {
        return Ok(json_objects(text, path));
    }
    let is_named_text = ["txt", "md", "text"].contains(&extension);
    match delimited::find_header(&head, fields, columns) {
        // Prose may hold a line that reads like a header, which makes no table of it.
        Some(header) if !is_named_text || (header.columns > 1 && header.lines_above == 0) => {
            delimited::rows(text, header, path)
        }
        _ if is_named_text || start.is_empty() => Ok(lines(text, path)),
        _ if !fields.is_empty() => Err(Error::file(
            &path,
            format!("has no header with the columns {fields:?}"),
        )),
        _ => {
            let header = delimited::guess_header(&head);
            let problem = format!(
                "{}has no header with the columns `text`, `prompt` and `completion`, `instruction` and \
                 `output`, `messages`, `conversations` or `input_ids`; if it is plain text, name it \
                 .txt, or else {}",
                columns.lacking(&header),
                suggestion::advice(&header)
            );
            Err(Error::file(&path, problem))
        }
    }
}

/// Turns the line ends of every system into `\n`.
struct Newlines<R> {
    inner: R,
    after_return: bool,
}

impl<R: Read> Read for Newlines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let (read, mut kept) = (self.inner.read(buffer)?, 0);
            for index in 0..read {
                let byte = buffer[index];
                if !(byte == b'\n' && self.after_return) {
                    buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                    kept += 1;
                }
                self.after_return = byte == b'\r';
            }
            if kept > 0 || read == 0 {
                return Ok(kept);
            }
        }
    }
}

/// Each line that is not blank is a text.
fn lines(text: Bytes, path: PathBuf) -> Records {
    let (mut text, mut number) = (BufReader::new(text), 0);
    until_error(move || {
        loop {
            number += 1;
            let (place, mut line) = (Place::Line(number), Vec::new());
            match text
                .by_ref()
                .take(MAX_ROW_BYTES + 1)
                .read_until(b'\n', &mut line)
                .in_file(&path)? as u64
            {
                0 => return Ok(None),
                len if len > MAX_ROW_BYTES => return Err(place.error(&path, TOO_LONG)),
                _ => {}
            }
            let line = str::from_utf8(&line).map_err(|_| place.error(&path, NOT_UTF8))?;
            if !line.trim().is_empty() {
                let fields =
                    Map::from_iter([("text".to_owned(), line.trim_end_matches('\n').into())]);
                return Ok(Some(Record { place, fields }));
            }
        }
    })
}

/// A reader that knows its line.
struct Counted {
    inner: BufReader<Bytes>,
    line: usize,
}

impl Read for Counted {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.inner.read(buffer)?;
        self.line += buffer[..read].iter().filter(|byte| **byte == b'\n').count();
        Ok(read)
    }
}

/// Objects that follow one another, on one line each or not, or that are the items of arrays.
fn json_objects(text: Bytes, path: PathBuf) -> Records {
    let (mut text, mut in_array) = (
        Counted {
            inner: BufReader::new(text),
            line: 1,
        },
        false,
    );
    until_error(move || {
        loop {
            let place = Place::Line(text.line);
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
                    return fields
                        .map(|fields| Some(Record { place, fields }))
                        .map_err(|error| {
                            // The parser counts from the start of the row, so its own line would mislead.
                            let message = error.to_string();
                            place.error(
                                &path,
                                match message.split(" at line ").next().unwrap_or_default() {
                                    _ if row.limit() == 0 => TOO_LONG.to_owned(),
                                    "invalid unicode code point" => NOT_UTF8.to_owned(),
                                    "recursion limit exceeded" => {
                                        "a row may be nested at most 127 deep".to_owned()
                                    }
                                    cause => format!(
                                        "the row that starts here is not a JSON object: {cause}"
                                    ),
                                },
                            )
                        });
                }
            }
            text.read_exact(&mut [0]).in_file(&path)?;
        }
    })
}

fn parquet_rows(file: File, path: PathBuf) -> Result<Records, Error> {
    // The reader panics on some damaged files, and on types that it does not know.
    fn guarded<T>(read: impl FnOnce() -> parquet::errors::Result<T>) -> Result<T, String> {
        let result = catch_unwind(AssertUnwindSafe(read))
            .map_err(|_| "is Parquet that cannot be read".to_owned());
        result?.map_err(|error| error.to_string())
    }
    let rows = guarded(|| {
        Ok(SerializedFileReader::new(file)?
            .into_iter()
            .with_batch_size(64))
    });
    let (mut rows, mut number) = (rows.in_file(&path)?, 0);
    Ok(until_error(move || {
        number += 1;
        let place = Place::Row(number);
        let row = guarded(|| Ok(rows.next().transpose()?.map(|row| row.to_json_value())));
        match row.map_err(|problem| place.error(&path, problem))? {
            Some(row) if row.to_string().len() as u64 > MAX_ROW_BYTES => {
                Err(place.error(&path, TOO_LONG))
            }
            Some(Value::Object(mut fields)) => {
                fields.values_mut().for_each(drop_absent_keys);
                Ok(Some(Record { place, fields }))
            }
            _ => Ok(None),
        }
    }))
}

/// In Parquet, each struct of a column has the keys of all, and nulls for those that it lacks.
fn drop_absent_keys(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(drop_absent_keys),
        Value::Object(fields) => {
            fields.retain(|_, value| !value.is_null());
            fields.values_mut().for_each(drop_absent_keys);
        }
        _ => {}
    }
}
