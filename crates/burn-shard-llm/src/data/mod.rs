//! Training rows, from whatever form a file has them in.
//!
//! A file gives records, a record's fields say what kind of sample it is, and a sample becomes tokens.

mod delimited;
mod encode;
mod records;
mod sample;

use std::{
    collections::BTreeSet,
    fs::File,
    io::{BufWriter, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

use burn::prelude::*;
use burn_shard::Mesh;
use rayon::prelude::*;
use xxhash_rust::xxh3::Xxh3;

use encode::{Encoder, IGNORED, Tokens};
use records::Record;
pub use sample::RowFormat;

use crate::{Error, Pretrained, error::InFile};

/// Records that are tokenized side by side.
const CHUNK: usize = 64;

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

/// Rows padded on the right, as ids and targets, and split if there is a mesh.
pub(crate) fn collate(
    rows: &[Row],
    device: &Device,
    mesh: Option<&Mesh>,
) -> (Tensor<2, Int>, Tensor<2, Int>) {
    let len = rows.iter().map(|row| row.inputs.len()).max().unwrap_or(0);
    let padded = |part: fn(&Row) -> &[i32], padding| {
        let row = |row| {
            part(row)
                .iter()
                .copied()
                .chain(std::iter::repeat(padding))
                .take(len)
        };
        Tensor::from_data(
            TensorData::new(rows.iter().flat_map(row).collect(), [rows.len(), len]),
            device,
        )
    };
    let batch = (
        padded(|row| &row.inputs, 0),
        padded(|row| &row.targets, IGNORED),
    );
    mesh.into_iter()
        .fold(batch, |batch, mesh| mesh.split(batch))
}

/// The tokens wait in a temporary file, so memory holds only where each row starts.
pub(crate) struct Dataset {
    path: PathBuf,
    spool: File,
    /// In file order, counting tokens. Rows without a target keep their place.
    bounds: Vec<u64>,
    pub targets: usize,
    pub longest: usize,
    /// Equal for files that give the same rows.
    pub fingerprint: u64,
}

impl Dataset {
    /// Reads and checks every row, and cuts it to `seq_len`, or else to the model's positions.
    pub fn read(
        path: &Path,
        model: &Pretrained,
        format: Option<RowFormat>,
        seq_len: Option<usize>,
        warn: &mut dyn FnMut(&str),
    ) -> Result<Self, Error> {
        let (config, encoder) = (&model.config.model, Encoder::new(model));
        let max_tokens = seq_len.unwrap_or(config.context);
        if !(2..=config.context).contains(&max_tokens) {
            return Err(Error::Setting(format!(
                "the sequence length must be from 2 to the model's {} positions, not {max_tokens}",
                config.context
            )));
        }
        let no_spool =
            |error| Error::file(path, format!("its tokens need a temporary file: {error}"));
        let (mut spool, mut hasher) = (
            BufWriter::new(tempfile::tempfile().map_err(no_spool)?),
            Xxh3::new(),
        );
        let (mut bounds, mut unused) = (vec![0], BTreeSet::new());
        let (mut targets, mut longest, mut truncated, mut empty) = (0, 0, 0, 0);

        let mut records = records::open(path)?;
        loop {
            let chunk: Vec<_> = records.by_ref().take(CHUNK).collect();
            if chunk.is_empty() {
                break;
            }
            let encode = |record: Result<Record, Error>| {
                let Record { place, fields } = record?;
                let encoded = sample::parse(fields, format)
                    .and_then(|(sample, rest)| Ok((encoder.encode(sample)?, rest)));
                encoded.map_err(|problem| place.error(path, problem))
            };
            for encoded in chunk.into_par_iter().map(encode).collect::<Vec<_>>() {
                let (tokens, rest) = encoded?;
                let row = Row::new(&tokens, max_tokens);
                let numbers = [row.inputs.len() as i32]
                    .into_iter()
                    .chain(row.inputs.iter().chain(&row.targets).copied());
                let bytes: Vec<_> = numbers.flat_map(i32::to_le_bytes).collect();
                hasher.update(&bytes);
                spool.write_all(&bytes[4..]).map_err(no_spool)?;
                bounds.push(bounds[bounds.len() - 1] + row.inputs.len() as u64);
                (targets, longest) = (targets + row.target_count(), longest.max(row.inputs.len()));
                truncated += usize::from(tokens.ids.len() > max_tokens);
                empty += usize::from(row.inputs.is_empty());
                unused.extend(rest.into_iter().take(20usize.saturating_sub(unused.len())));
            }
        }

        let rows = bounds.len() - 1;
        if rows == 0 {
            return Err(Error::file(path, "has no rows"));
        } else if targets == 0 {
            return Err(Error::file(
                path,
                format!("no row has a token to predict within its first {max_tokens}"),
            ));
        } else if let Some(window) = config.window.filter(|window| longest > *window) {
            return Err(Error::file(
                path,
                format!(
                    "rows are longer than the model's sliding window, which is not implemented: set the sequence length to {window} or less"
                ),
            ));
        }
        for (applies, text) in [
            (
                truncated > 0,
                format!("{truncated} of {rows} rows are truncated to {max_tokens} tokens"),
            ),
            (
                empty > 0,
                format!("{empty} of {rows} rows have no target token"),
            ),
            (
                !unused.is_empty(),
                format!("the fields {:?} are not used", Vec::from_iter(&unused)),
            ),
            (
                encoder.has_joined(),
                "the model has no chat template, so each completion simply follows its prompt"
                    .into(),
            ),
        ] {
            if applies {
                warn(&format!("{}: {text}", path.display()));
            }
        }
        let spool = spool
            .into_inner()
            .map_err(|error| no_spool(error.into_error()))?;
        Ok(Self {
            path: path.to_owned(),
            spool,
            bounds,
            targets,
            longest,
            fingerprint: hasher.digest(),
        })
    }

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
                .in_file(&self.path)?;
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
