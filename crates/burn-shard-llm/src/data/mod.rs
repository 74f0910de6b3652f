//! Training rows, from whatever form a file has them in.
//!
//! A file gives records, the objective makes rows of each, a row's fields say what kind of sample it is,
//! and a sample becomes tokens.

mod columns;
mod dataset;
mod delimited;
mod encode;
mod fields;
mod file;
mod json;
mod labelled;
mod length;
mod message;
mod parquet;
mod preview;
mod quoting;
mod record;
mod remarks;
mod row_format;
mod sample;
mod suggestion;

use std::path::PathBuf;

use jiff::civil::DateTime;
use rayon::prelude::*;
use serde_json::{Map, Value};

pub use columns::Column;
pub(crate) use columns::Columns;
use dataset::Spool;
pub(crate) use dataset::{Dataset, HoldOut};
use encode::Encoder;
use fields::{Fields, field_name};
use labelled::LabelledRow;
pub use length::LongRows;
pub use preview::{Preview, PreviewRow, RowCounts};
use record::{Record, Records};
use remarks::{Remark, Remarks};
pub use row_format::RowFormat;
use sample::Sample;

use crate::{Error, Example, Objective, Pretrained, Setting, rows::Encoded};

/// The most records that are tokenized side by side, and the size at which no more are added.
const CHUNK_RECORDS: usize = 64;
const CHUNK_BYTES: usize = 4 << 20;

/// How files become rows.
pub(crate) struct RowReader<'a> {
    pub model: &'a Pretrained,
    pub objective: &'a dyn Objective,
    pub format: Option<RowFormat>,
    pub columns: Columns,
    /// By default, the model's positions.
    pub seq_len: Option<usize>,
    pub long_rows: Option<LongRows>,
    pub allow_dropped: bool,
    /// What a template takes for the present.
    pub date: Option<DateTime>,
}

/// A record, once it is read.
struct Read {
    /// Several if the record was split, and none if it was dropped.
    examples: Vec<Encoded>,
    /// The tokens of all the examples' rows.
    tokens: Vec<LabelledRow>,
    remarks: Remarks,
}

impl RowReader<'_> {
    /// Reads, checks and cuts every row of these files, one after another.
    pub fn read(&self, paths: &[PathBuf], warn: &mut dyn FnMut(&str)) -> Result<Dataset, Error> {
        let name = name_of(paths);
        let max_tokens = self.max_tokens()?;
        let mut spool = Spool::new(&name)?;
        let remarks = self.scan(paths, |read| spool.push_record(&read.examples))?;

        let data = spool.finish()?;
        let window = self.model.architecture().window_limit();
        if data.targets == 0 {
            let problem = format!("no row has a token to predict within its first {max_tokens}");
            return Err(Error::file(&name, problem));
        } else if let Some(window) = window.filter(|window| data.longest > *window) {
            let problem = format!(
                "rows are longer than the model's sliding window, which is not implemented for its family: set the sequence length to {window} or less"
            );
            return Err(Error::file(&name, problem));
        }
        remarks.warn(&name, max_tokens, warn);
        Ok(data)
    }

    fn max_tokens(&self) -> Result<usize, Error> {
        let context = self.model.architecture().context;
        let max_tokens = self.seq_len.unwrap_or(context);
        if !(2..=context).contains(&max_tokens) {
            return Err(Setting::SeqLen.refuse(format!(
                "the sequence length must be from 2 to the model's {context} positions, not {max_tokens}"
            )));
        }
        Ok(max_tokens)
    }

    /// Gives `take` each record in order.
    fn scan(
        &self,
        paths: &[PathBuf],
        mut take: impl FnMut(&Read) -> Result<(), Error>,
    ) -> Result<Remarks, Error> {
        let max_tokens = self.max_tokens()?;
        if paths.is_empty() {
            return Err(Setting::Data.refuse("no data file is given"));
        }
        let encoder = Encoder::new(self.model, self.allow_dropped, self.date);
        let mut remarks = Remarks::default();
        for path in paths {
            let mut records = file::open(path, self.objective.fields(), &self.columns)?;
            let encode = |record: Result<Record, Error>| {
                let Record { place, fields } = record?;
                let encoded = self.encode(fields, &encoder, max_tokens);
                encoded.map_err(|problem| place.error(path, problem))
            };
            let mut is_empty = true;
            while let Some(chunk) = next_chunk(&mut records) {
                for read in chunk.into_par_iter().map(encode).collect::<Vec<_>>() {
                    let read = read?;
                    take(&read)?;
                    is_empty = false;
                    remarks.add(read.remarks);
                }
            }
            if is_empty {
                return Err(Error::file(path, "has no rows"));
            }
        }
        match self.columns.unseen() {
            Some(problem) => Err(Error::file(&name_of(paths), problem)),
            None => Ok(remarks),
        }
    }

    fn encode(
        &self,
        fields: Map<String, Value>,
        encoder: &Encoder<'_>,
        max_tokens: usize,
    ) -> Result<Read, String> {
        let mut remarks = Remarks::default();
        let record = self.fields_to_read(fields, &mut remarks)?;
        let lacking = self.columns.lacking(&record);
        let Example { rows, data } = self.objective.example(record.into())?;
        let mut pieces = Vec::new();
        for row in rows {
            let Value::Object(row) = row else {
                return Err("the objective made a row that is not an object".to_owned());
            };
            let sample = sample::parse(row, self.format, &mut remarks)
                .map_err(|problem| format!("{lacking}{problem}"))?;
            pieces.push(self.rows_of(sample, encoder, max_tokens, &mut remarks)?);
        }
        let example = |tokens: &[LabelledRow]| Encoded {
            rows: tokens.iter().map(LabelledRow::shifted).collect(),
            data: data.clone(),
        };
        let rows = pieces.len();
        let is_dropped = pieces.iter().any(Vec::is_empty);
        if is_dropped {
            pieces.clear();
        }
        let tokens: Vec<_> = pieces.into_iter().flatten().collect();
        let examples: Vec<_> = match rows {
            _ if is_dropped => Vec::new(),
            1 => tokens.chunks(1).map(example).collect(),
            _ if tokens.len() == rows => vec![example(&tokens)],
            _ => {
                return Err(format!(
                    "one of its rows would become several, but the loss needs each whole: see {} and {}",
                    Setting::LongRows,
                    Setting::AllowDropped
                ));
            }
        };
        remarks.note(Remark::NoTarget, !examples.iter().all(Encoded::is_usable));
        Ok(Read {
            examples,
            tokens,
            remarks,
        })
    }

    /// Returns the rows that a sample becomes, none longer than `tokens`.
    fn rows_of(
        &self,
        sample: Sample,
        encoder: &Encoder<'_>,
        tokens: usize,
        remarks: &mut Remarks,
    ) -> Result<Vec<LabelledRow>, String> {
        let long_rows = self.long_rows.unwrap_or(match (&sample, self.seq_len) {
            (Sample::Text(_), _) => LongRows::Split,
            (_, Some(_)) => LongRows::Truncate,
            (_, None) => LongRows::Refuse,
        });
        let needed = match long_rows {
            LongRows::Split => usize::MAX,
            _ => tokens,
        };
        let mut rows = Vec::new();
        for whole in encoder.encode(sample, needed, remarks)? {
            rows.extend(whole.fit(tokens, long_rows, remarks)?);
        }
        // A row without a target keeps its place, but a piece of one has none.
        if rows.iter().any(LabelledRow::has_target) {
            rows.retain(LabelledRow::has_target);
        } else if remarks.count(Remark::Long(LongRows::Drop)) == 0 {
            rows.resize_with(1, LabelledRow::default);
        }
        Ok(rows)
    }

    /// The fields that the objective names, or all if it names none.
    fn fields_to_read(
        &self,
        fields: Map<String, Value>,
        remarks: &mut Remarks,
    ) -> Result<Map<String, Value>, String> {
        let mut fields = Fields::new(fields)?;
        self.columns.apply(&mut fields, remarks);
        if self.objective.fields().is_empty() {
            return Ok(fields.0);
        }
        let mut wanted = Map::new();
        for name in self.objective.fields() {
            let value = fields.take(&field_name(name));
            let value = value.ok_or_else(|| format!("its field `{name}` is missing or empty"))?;
            wanted.insert((*name).to_owned(), value);
        }
        for (name, _) in fields.into_rest() {
            remarks.note_unused(name);
        }
        Ok(wanted)
    }
}

/// What messages call the data in these files.
fn name_of(paths: &[PathBuf]) -> PathBuf {
    let names: Vec<_> = paths.iter().map(|path| path.as_os_str()).collect();
    names.join(", ".as_ref()).into()
}

fn next_chunk(records: &mut Records) -> Option<Vec<Result<Record, Error>>> {
    let mut chunk = Vec::new();
    let mut bytes = 0;
    while chunk.len() < CHUNK_RECORDS
        && bytes < CHUNK_BYTES
        && let Some(record) = records.next()
    {
        bytes += record.as_ref().map_or(0, Record::size);
        chunk.push(record);
    }
    (!chunk.is_empty()).then_some(chunk)
}
