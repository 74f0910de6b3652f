//! Rows as the model will see them.

use std::{fmt, path::PathBuf};

use super::{Column, Columns, LongRows, Remark, RowFormat, RowReader, name_of};
use crate::{
    Error, Pretrained,
    hf::{self, Tokenizer},
    objective::CrossEntropy,
    rows::IGNORED,
};

/// The settings of a look at a dataset. Its fields mean what they do in [`Finetune`](crate::Finetune).
///
/// ```no_run
/// use burn_shard_llm::Preview;
///
/// let settings = Preview::new("HuggingFaceTB/SmolLM2-135M-Instruct", "train.jsonl");
/// let counts = settings.run(
///     |row| {
///         for (text, is_trained) in row.text() {
///             print!("{}", if is_trained { text.to_uppercase() } else { text });
///         }
///     },
///     |warning| eprintln!("{warning}"),
/// )?;
/// println!("{} of {} rows are cut", counts.cut, counts.rows);
/// # Ok::<(), burn_shard_llm::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Preview {
    /// A model's folder or hub id.
    pub model: PathBuf,
    /// The branch, tag or commit of a model on the hub. By default, `main`.
    pub revision: Option<String>,
    /// The folder of an adapter, whose tokenizer is used if it has one.
    pub adapter: Option<PathBuf>,
    /// A file with a template to use in place of the model's.
    pub chat_template: Option<PathBuf>,
    /// Tokens to add to the tokenizer.
    pub add_tokens: Vec<String>,
    /// The data files, which are read one after another.
    pub data: Vec<PathBuf>,
    /// The kind of its rows, if their fields leave that open.
    pub data_format: Option<RowFormat>,
    /// Fields that are in columns of other names.
    pub columns: Vec<Column>,
    /// The most tokens in a row. By default, the model's number of positions.
    pub seq_len: Option<usize>,
    /// What becomes of a longer row.
    pub long_rows: Option<LongRows>,
    /// Whether to accept rows from which the chat template leaves something out.
    pub allow_dropped: bool,
}

/// One row, cut to the sequence length. [`Preview`] has an example.
#[non_exhaustive]
pub struct PreviewRow<'a> {
    /// Its place among all rows, from 1.
    pub number: usize,
    /// Its tokens.
    pub input_ids: &'a [i32],
    /// Beside each token, what is to be predicted there, or -100. As in transformers, the first is never
    /// used, because nothing comes before it.
    pub labels: &'a [i32],
    /// How many tokens are predicted. A row with none is dropped.
    pub trained_tokens: usize,
    /// Whether it had more tokens.
    pub is_cut: bool,
    tokenizer: Option<&'a Tokenizer>,
}

/// What becomes of all the rows. [`Preview`] has an example.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RowCounts {
    /// The rows that the model gets. A row of the data may become several.
    pub rows: usize,
    /// The rows of the data that are longer than the sequence length, and lose their end.
    pub cut: usize,
    /// Those that are longer, and become several.
    pub split: usize,
    /// Those that have no token to predict.
    pub dropped: usize,
    /// The sequence length.
    pub seq_len: usize,
    /// The tokens of all rows, once they are cut.
    pub tokens: usize,
    /// How many of them are predicted.
    pub trained_tokens: usize,
}

impl Preview {
    /// The default settings, whose fields can then be changed.
    pub fn new(model: impl Into<PathBuf>, data: impl Into<PathBuf>) -> Self {
        Self {
            model: model.into(),
            revision: None,
            adapter: None,
            chat_template: None,
            add_tokens: Vec::new(),
            data: vec![data.into()],
            data_format: None,
            columns: Vec::new(),
            seq_len: None,
            long_rows: None,
            allow_dropped: false,
        }
    }

    /// Gives `show` every row in file order, and `warn` what a run would warn of. It loads no weights.
    pub fn run(
        &self,
        mut show: impl FnMut(&PreviewRow<'_>),
        mut warn: impl FnMut(&str),
    ) -> Result<RowCounts, Error> {
        let model = Pretrained::open_at(&self.model, self.revision.as_deref())?
            .with_adapter(self.adapter.as_deref())?
            .with_chat_template(self.chat_template.as_deref())?
            .with_added_tokens(&self.add_tokens)?;
        let reader = RowReader {
            model: &model,
            objective: &CrossEntropy,
            format: self.data_format,
            columns: Columns::new(&self.columns, &[])?,
            seq_len: self.seq_len,
            long_rows: self.long_rows,
            allow_dropped: self.allow_dropped,
            date: Some(hf::now()),
        };
        // Rows of token ids need none.
        let tokenizer = model.tokenizer().ok();
        let mut counts = RowCounts {
            seq_len: reader.max_tokens()?,
            ..RowCounts::default()
        };
        let remarks = reader.scan(&self.data, |read| {
            for (tokens, example) in read.tokens.iter().zip(&read.examples) {
                counts.rows += 1;
                counts.tokens += tokens.ids.len();
                counts.trained_tokens += example.target_count();
                show(&PreviewRow {
                    number: counts.rows,
                    input_ids: &tokens.ids,
                    labels: &tokens.labels,
                    trained_tokens: example.target_count(),
                    is_cut: tokens.is_cut,
                    tokenizer: tokenizer.as_ref(),
                });
            }
            Ok(())
        })?;
        counts.cut = remarks.count(Remark::Long(LongRows::Truncate));
        counts.split = remarks.count(Remark::Long(LongRows::Split));
        counts.dropped = remarks.count(Remark::NoTarget);
        remarks.warn(&name_of(&self.data), counts.seq_len, &mut warn);
        Ok(counts)
    }
}

impl PreviewRow<'_> {
    /// Its text with the special tokens, in runs that are each trained or not. A token that has no text
    /// is given as its id in angle brackets.
    pub fn text(&self) -> Vec<(String, bool)> {
        let tokenizer = self.tokenizer.map(|own| &own.inner);
        let mut stream = tokenizer.map(|own| own.decode_stream(false));
        let mut runs: Vec<(String, bool)> = Vec::new();
        for (index, (id, label)) in self.input_ids.iter().zip(self.labels).enumerate() {
            let is_known = tokenizer.is_some_and(|own| own.id_to_token(*id as u32).is_some());
            let stream = stream.as_mut().filter(|_| is_known);
            let piece = match stream.map(|own| own.step(*id as u32)) {
                // The first bytes of a character have no text until its last one comes.
                Some(Ok(piece)) => piece.unwrap_or_default(),
                _ => format!("<{id}>"),
            };
            let is_trained = index > 0 && *label != IGNORED;
            match runs.last_mut() {
                Some((text, was_trained)) if *was_trained == is_trained => text.push_str(&piece),
                _ => runs.push((piece, is_trained)),
            }
        }
        runs
    }
}

impl fmt::Debug for PreviewRow<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PreviewRow")
            .field("number", &self.number)
            .field("input_ids", &self.input_ids)
            .field("labels", &self.labels)
            .finish_non_exhaustive()
    }
}
