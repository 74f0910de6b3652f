//! A file as a stream of records. Its content says what kind of file it is, where it can.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Cursor, Read},
    path::{Path, PathBuf},
};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use serde_json::Map;

use super::{
    columns::Columns,
    delimited, json, parquet,
    record::{Bytes, MAX_ROW_BYTES, NOT_UTF8, Position, Record, Records, TOO_LONG, until_error},
    suggestion,
};
use crate::{Error, error::InFile};

/// How much of a file is looked at to tell its kind.
const HEAD_BYTES: u64 = 1 << 16;

/// Says what to do about a file that starts like this, if it is of a kind that is not read.
fn other_format(head: &[u8]) -> Option<&'static str> {
    let has = |offset, sign: &[u8]| {
        head.get(offset..)
            .is_some_and(|own: &[u8]| own.starts_with(sign))
    };
    Some(if has(0, b"\x28\xb5\x2f\xfd") {
        "is compressed with zstd: unpack it with `zstd -d`"
    } else if has(0, b"\xfd7zXZ\0") {
        "is compressed with xz: unpack it with `xz -d`"
    } else if has(4, b"1AY&SY") {
        "is compressed with bzip2: unpack it with `bzip2 -d`"
    } else if has(0, b"\x04\x22\x4d\x18") {
        "is compressed with lz4: unpack it with `lz4 -d`"
    } else if has(0, b"7z\xbc\xaf") {
        "is a 7z archive: unpack it, and name the files in it"
    } else if has(257, b"ustar\0") || has(257, b"ustar  \0") {
        "is a tar archive: unpack it, and name the files in it"
    } else if has(0, b"PK\x03\x04") {
        "is a zip archive or an Excel workbook: unpack it, or save the sheet as CSV"
    } else if has(0, b"\xd0\xcf\x11\xe0") {
        "is an Excel or Word file: save it as CSV or as text"
    } else if has(0, b"ARROW1") || has(0, b"\xff\xff\xff\xff") {
        "is an Arrow file: convert it with `to_parquet` in datasets or pandas"
    } else if has(0, b"SQLite format 3\0") {
        "is an SQLite database: export the table as CSV or JSON"
    } else if has(0, b"\x93NUMPY") {
        "is a NumPy array: write its rows as JSON lines with `input_ids`"
    } else if has(0, b"\x80") {
        "is a Python pickle, or is not UTF-8: save its rows as JSON lines or Parquet"
    } else if has(0, b"%PDF-") {
        "is a PDF: extract its text, for example with `pdftotext`"
    } else if has(0, b"version https://git-lfs") {
        "is a Git LFS pointer, not the data: run `git lfs pull`"
    } else {
        return None;
    })
}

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
        let file = if is_gzip {
            tempfile::tempfile().and_then(|mut file| io::copy(&mut bytes, &mut file).map(|_| file))
        } else {
            File::open(path)
        };
        return parquet::rows(file.in_file(path)?, path.to_owned());
    }
    if let Some(problem) = other_format(&head) {
        return Err(Error::file(path, problem));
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
    if let Some(zero) = head.iter().position(|byte| *byte == 0) {
        let line = head[..zero].split(|byte| *byte == b'\n').count();
        return Err(Position::Line(line).error(
            path,
            "has a NUL byte, so it is not JSON, CSV, Parquet, gzip or text in UTF-8: convert it to \
             one of those, or remove that byte",
        ));
    }
    let name = path.file_name().unwrap_or_default();
    let name = name.to_string_lossy().to_lowercase();
    let parts = name.trim_end_matches(".gz").rsplit_once('.');
    let extension = parts.map_or("", |(_, extension)| extension);
    let path = path.to_owned();
    let start = head.trim_ascii_start();
    let opens = |bracket: &[u8], next: &[u8]| {
        let inside = start.strip_prefix(bracket);
        inside.is_some_and(|inside| inside.trim_ascii_start().starts_with(next))
    };
    if ["json", "jsonl", "ndjson"].contains(&extension) || opens(b"{", b"\"") || opens(b"[", b"{") {
        return Ok(json::objects(text, columns, path));
    }
    let is_named_text = ["txt", "md", "text"].contains(&extension);
    match delimited::find_header(&head, fields, columns) {
        // Prose may hold a line that reads like a header, which makes no table of it.
        Some(mut header)
            if !is_named_text || (header.names.len() > 1 && header.lines_above == 0) =>
        {
            if header.names.len() == 1 && extension == "tsv" {
                header.separator = b'\t';
            }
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
            let read = self.inner.read(buffer)?;
            let mut kept = 0;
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
    let mut text = BufReader::new(text);
    let mut number = 0;
    until_error(move || {
        loop {
            number += 1;
            let place = Position::Line(number);
            let mut line = Vec::new();
            let mut limited = text.by_ref().take(MAX_ROW_BYTES + 1);
            if limited.read_until(b'\n', &mut line).in_file(&path)? == 0 {
                return Ok(None);
            } else if limited.limit() == 0 {
                return Err(place.error(&path, TOO_LONG));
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
