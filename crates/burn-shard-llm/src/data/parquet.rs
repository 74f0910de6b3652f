//! Parquet. A few bytes of it can stand for gigabytes, so each row is measured before it is built.

use std::{
    cell::Cell,
    fs::File,
    panic::{self, AssertUnwindSafe},
    path::PathBuf,
    sync::Once,
};

use parquet::{
    basic::Encoding,
    column::{
        page::{Page, PageReader},
        reader::ColumnReader,
    },
    errors::{ParquetError, Result as ParquetResult},
    file::reader::{FileReader, RowGroupReader, SerializedFileReader},
    record::{Field, Row},
};
use serde_json::{Map, Value, json};

use super::record::{
    MAX_ROW_BYTES, MAX_ROW_VALUES, Position, Record, Records, TOO_LONG, is_too_long, until_error,
};
use crate::{Error, error::InFile};

/// The seconds from 1970 within which a date is spelled out.
const DATED_SECONDS: i64 = 1 << 37;

pub(super) fn rows(file: File, path: PathBuf) -> Result<Records, Error> {
    let reader = guarded(|| SerializedFileReader::new(file)).in_file(&path)?;
    for group in 0..reader.num_row_groups() {
        if !guarded(|| fits(&*reader.get_row_group(group)?)).in_file(&path)? {
            return Err(Error::file(&path, TOO_LONG));
        }
    }
    let mut rows = reader.into_iter().with_batch_size(1);
    let mut number = 0;
    Ok(until_error(move || {
        number += 1;
        let place = Position::Row(number);
        let row = guarded(|| Ok(rows.next().transpose()?.map(|row| fields(&row))));
        match row.map_err(|problem| place.error(&path, problem))? {
            Some(fields) if serde_json::to_vec(&fields).is_ok_and(|text| is_too_long(&text)) => {
                Err(place.error(&path, TOO_LONG))
            }
            fields => Ok(fields.map(|fields| Record { place, fields })),
        }
    }))
}

/// The reader panics on some damaged files, and on types that it does not know.
fn guarded<T>(read: impl FnOnce() -> ParquetResult<T>) -> Result<T, String> {
    thread_local!(static IS_GUARDED: Cell<bool> = const { Cell::new(false) });
    static QUIET: Once = Once::new();
    QUIET.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !IS_GUARDED.get() {
                report(info);
            }
        }));
    });
    IS_GUARDED.set(true);
    let result = panic::catch_unwind(AssertUnwindSafe(read));
    IS_GUARDED.set(false);
    let unreadable = "is Parquet that is damaged, or has a column of a type that cannot be read";
    result
        .map_err(|_| unreadable)?
        .map_err(|error| error.to_string())
}

/// Whether every row is small enough to be built.
fn fits(group: &dyn RowGroupReader) -> ParquetResult<bool> {
    let rows = group.metadata().num_rows().max(1) as u64;
    // A dictionary's index may be stored beside each value.
    if group.metadata().total_byte_size() as u64 / rows > 2 * MAX_ROW_BYTES {
        return Ok(false);
    }
    let mut values = 0;
    for (index, column) in group.metadata().columns().iter().enumerate() {
        let deepest = column.column_descr().max_rep_level();
        if deepest == 0 {
            continue;
        }
        values += longest_list(group.get_column_page_reader(index)?, deepest)?;
        if values > MAX_ROW_VALUES {
            return Ok(false);
        }
        // The items of a list may all be one long string, which is copied only into a row.
        if let ColumnReader::ByteArrayColumnReader(mut reader) = group.get_column_reader(index)? {
            let mut defined = Vec::new();
            let mut repeated = Vec::new();
            let mut items = Vec::new();
            while reader
                .read_records(1, Some(&mut defined), Some(&mut repeated), &mut items)?
                .0
                > 0
            {
                if items.drain(..).map(|item| item.len() as u64).sum::<u64>() > MAX_ROW_BYTES {
                    return Ok(false);
                }
                defined.clear();
                repeated.clear();
            }
        }
    }
    Ok(true)
}

/// The most values that a row has in a column of lists. A row begins at each repetition level of 0.
fn longest_list(pages: Box<dyn PageReader>, deepest: i16) -> ParquetResult<u64> {
    let mut longest = 0;
    let mut current = 0;
    for page in pages {
        let page = page?;
        let levels = match &page {
            Page::DataPage {
                buf,
                rep_level_encoding: Encoding::RLE,
                ..
            } => buf.get(4..),
            Page::DataPageV2 { buf, .. } => buf.get(..),
            // The encoding that came before runs takes a bit or more for each value.
            Page::DataPage { .. } | Page::DictionaryPage { .. } => continue,
        };
        let count = |level: u32, run: u64| {
            current = if level == 0 { 1 } else { current + run };
            longest = longest.max(current);
        };
        let bits = deepest.ilog2() as usize + 1;
        levels
            .and_then(|levels| each_run(levels, bits, page.num_values().into(), count))
            .ok_or_else(|| ParquetError::EOF("a page ends within its levels".into()))?;
    }
    Ok(longest)
}

/// Decodes Parquet's mix of runs and packed bits, without expanding the runs as the crate would.
fn each_run(
    mut bytes: &[u8],
    bits: usize,
    mut left: u64,
    mut take: impl FnMut(u32, u64),
) -> Option<()> {
    let bits_at = |bytes: &[u8], start: usize| {
        let bit = |at: usize| u32::from(bytes[(start + at) / 8] >> ((start + at) % 8) & 1) << at;
        (0..bits).map(bit).sum::<u32>()
    };
    while left > 0 {
        let header = prost::encoding::decode_varint(&mut bytes).ok()?;
        let is_packed = header & 1 == 1;
        let count = header >> 1;
        // Packed values come in groups of eight.
        let run = left.min(count.checked_mul(if is_packed { 8 } else { 1 })?);
        if is_packed {
            let packed = bytes.split_off(..(run as usize * bits).div_ceil(8))?;
            (0..run as usize).for_each(|index| take(bits_at(packed, index * bits), 1));
        } else {
            take(bits_at(bytes.split_off(..bits.div_ceil(8))?, 0), run);
        }
        left -= run;
    }
    Some(())
}

fn fields(row: &Row) -> Map<String, Value> {
    let columns = row.get_column_iter();
    columns
        .map(|(name, field)| (name.clone(), value(field)))
        .collect()
}

fn value(field: &Field) -> Value {
    match field {
        // Each struct of a column has the keys of all, and nulls for those that it lacks.
        Field::Group(row) => without_nulls(fields(row)),
        Field::ListInternal(list) => list.elements().iter().map(value).collect(),
        Field::MapInternal(map) => {
            let key = |key: &Field| match value(key) {
                Value::String(text) => text,
                other => other.to_string(),
            };
            let entries = map.entries().iter();
            without_nulls(entries.map(|(name, own)| (key(name), value(own))))
        }
        // pandas writes text like this if it holds it as bytes.
        Field::Bytes(bytes) => bytes
            .as_utf8()
            .map_or_else(|_| json!({"bytes": bytes.len()}), Value::from),
        // Widening would give 0.1 more digits.
        Field::Float(number) => json!(number.to_string().parse::<f64>().ok()),
        Field::Date(days) if i64::from(*days).abs() > DATED_SECONDS / 86_400 => json!(days),
        Field::TimestampMillis(time) if (time / 1_000).abs() > DATED_SECONDS => json!(time),
        Field::TimestampMicros(time) if (time / 1_000_000).abs() > DATED_SECONDS => json!(time),
        other => other.to_json_value(),
    }
}

fn without_nulls(entries: impl IntoIterator<Item = (String, Value)>) -> Value {
    let entries = entries.into_iter();
    entries.filter(|(_, own)| !own.is_null()).collect()
}
