//! Training rows, from whatever form a file has them in.
//!
//! A file gives records, a record's fields say what kind of sample it is, and a sample becomes tokens.

mod arrangement;
mod delimited;
mod encode;
mod fields;
mod message;
mod record;
mod records;
mod remarks;
mod sample;

use std::{
    fs::File,
    io::{self, BufWriter, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

use jiff::civil::DateTime;
use rayon::prelude::*;
use xxhash_rust::xxh3::Xxh3;

pub(crate) use arrangement::{Arrangement, MOST_SHARED_ROWS};
use encode::{Encoder, Tokens};
use record::{Record, Records};
use remarks::{Remark, Remarks};
use sample::IGNORED;
pub use sample::RowFormat;

use crate::{Error, Pretrained, error::InFile};

/// The most records that are tokenized side by side, and the size at which no more are added.
const CHUNK_RECORDS: usize = 64;
const CHUNK_BYTES: usize = 4 << 20;

/// A row as the model sees it: `targets[i]` should follow `inputs[..=i]`, unless it is negative. It
/// ends at its last target.
#[derive(Debug, Default)]
pub(crate) struct Row {
    pub inputs: Vec<i32>,
    pub targets: Vec<i32>,
}

impl Row {
    fn new(tokens: &Tokens, max_tokens: usize) -> Self {
        let labels = &tokens.labels[..tokens.labels.len().min(max_tokens)];
        let last = labels
            .iter()
            .rposition(|label| *label != IGNORED)
            .unwrap_or(0);
        Self {
            inputs: tokens.ids[..last].to_vec(),
            targets: labels.get(1..=last).unwrap_or_default().to_vec(),
        }
    }

    pub fn target_count(&self) -> usize {
        self.targets
            .iter()
            .filter(|target| **target != IGNORED)
            .count()
    }
}

/// How files become rows.
pub(crate) struct Reader<'a> {
    pub model: &'a Pretrained,
    pub format: Option<RowFormat>,
    /// By default, the model's positions.
    pub seq_len: Option<usize>,
    /// What a template takes for the present.
    pub date: Option<DateTime>,
}

/// The tokens wait in a temporary file, so memory holds only where each row starts.
pub(crate) struct Dataset {
    /// Its files, for messages.
    name: PathBuf,
    spool: File,
    /// In file order, counting tokens. Rows without a target keep their place.
    bounds: Vec<u64>,
    pub targets: usize,
    pub longest: usize,
    /// Equal for files that give the same rows.
    pub fingerprint: u64,
    /// That of the last file, which is all that the first release read.
    pub last_fingerprint: u64,
    /// Whether the first release may have given any row other tokens.
    pub is_corrected: bool,
}

impl Reader<'_> {
    /// Reads, checks and cuts every row of these files, one after another.
    pub fn read(&self, paths: &[&Path], warn: &mut dyn FnMut(&str)) -> Result<Dataset, Error> {
        let config = &self.model.config.model;
        let max_tokens = self.seq_len.unwrap_or(config.context);
        if !(2..=config.context).contains(&max_tokens) {
            return Err(Error::Setting(format!(
                "the sequence length must be from 2 to the model's {} positions, not {max_tokens}",
                config.context
            )));
        }
        let names: Vec<_> = paths.iter().map(|path| path.as_os_str()).collect();
        let name = PathBuf::from(names.join(", ".as_ref()));
        let no_spool = |error: io::Error| {
            Error::file(&name, format!("its tokens need a temporary file: {error}"))
        };
        let encoder = Encoder::new(self.model, max_tokens, self.date);
        let mut spool = BufWriter::new(tempfile::tempfile().map_err(no_spool)?);
        let (mut all, mut last) = (Xxh3::new(), Xxh3::new());
        let (mut bounds, mut remarks) = (vec![0], Remarks::default());
        let (mut targets, mut longest) = (0, 0);

        for path in paths {
            let (mut records, rows_before) = (records::open(path)?, bounds.len());
            let encode = |record: Result<Record, Error>| {
                let Record { place, fields } = record?;
                let mut remarks = Remarks::default();
                let tokens = sample::parse(fields, self.format, &mut remarks)
                    .and_then(|sample| encoder.encode(sample, &mut remarks))
                    .map_err(|problem| place.error(path, problem))?;
                let row = Row::new(&tokens, max_tokens);
                remarks.note(Remark::Truncated, tokens.ids.len() > max_tokens);
                remarks.note(Remark::NoTarget, row.inputs.is_empty());
                Ok::<_, Error>((row, remarks))
            };
            last.reset();
            while let Some(chunk) = next_chunk(&mut records) {
                for encoded in chunk.into_par_iter().map(encode).collect::<Vec<_>>() {
                    let (row, own_remarks) = encoded?;
                    let numbers = [row.inputs.len() as i32]
                        .into_iter()
                        .chain(row.inputs.iter().chain(&row.targets).copied());
                    let bytes: Vec<_> = numbers.flat_map(i32::to_le_bytes).collect();
                    all.update(&bytes);
                    last.update(&bytes);
                    spool.write_all(&bytes[4..]).map_err(no_spool)?;
                    bounds.push(bounds[bounds.len() - 1] + row.inputs.len() as u64);
                    targets += row.target_count();
                    longest = longest.max(row.inputs.len());
                    remarks.add(own_remarks);
                }
            }
            if bounds.len() == rows_before {
                return Err(Error::file(path, "has no rows"));
            }
        }

        if targets == 0 {
            return Err(Error::file(
                &name,
                format!("no row has a token to predict within its first {max_tokens}"),
            ));
        } else if let Some(window) = config.window.filter(|window| longest > *window) {
            return Err(Error::file(
                &name,
                format!(
                    "rows are longer than the model's sliding window, which is not implemented: set the sequence length to {window} or less"
                ),
            ));
        }
        for warning in remarks.warnings(bounds.len() - 1, max_tokens) {
            warn(&format!("{}: {warning}", name.display()));
        }
        let spool = spool
            .into_inner()
            .map_err(|error| no_spool(error.into_error()))?;
        Ok(Dataset {
            name,
            spool,
            bounds,
            targets,
            longest,
            fingerprint: all.digest(),
            last_fingerprint: last.digest(),
            is_corrected: remarks.has(Remark::Corrected),
        })
    }
}

/// A first file and any further ones.
pub(crate) fn files<'a>(first: Option<&'a PathBuf>, more: &'a [PathBuf]) -> Vec<&'a Path> {
    first
        .into_iter()
        .chain(more)
        .map(PathBuf::as_path)
        .collect()
}

fn next_chunk(records: &mut Records) -> Option<Vec<Result<Record, Error>>> {
    let (mut chunk, mut bytes) = (Vec::new(), 0);
    while chunk.len() < CHUNK_RECORDS
        && bytes < CHUNK_BYTES
        && let Some(record) = records.next()
    {
        bytes += record.as_ref().map_or(0, Record::size);
        chunk.push(record);
    }
    (!chunk.is_empty()).then_some(chunk)
}

impl Dataset {
    pub fn len(&self) -> usize {
        self.bounds.len() - 1
    }

    /// Those of these rows that have a target.
    pub fn rows(&self, indices: impl IntoIterator<Item = usize>) -> Result<Vec<Row>, Error> {
        let mut rows = Vec::new();
        for index in indices {
            let (start, len) = (
                self.bounds[index],
                (self.bounds[index + 1] - self.bounds[index]) as usize,
            );
            let (mut spool, mut bytes) = (&self.spool, vec![0; 8 * len]);
            spool
                .seek(SeekFrom::Start(8 * start))
                .and_then(|_| spool.read_exact(&mut bytes))
                .in_file(&self.name)?;
            let mut inputs: Vec<_> = bytes
                .as_chunks()
                .0
                .iter()
                .copied()
                .map(i32::from_le_bytes)
                .collect();
            let targets = inputs.split_off(len);
            rows.extend((len > 0).then_some(Row { inputs, targets }));
        }
        Ok(rows)
    }
}
