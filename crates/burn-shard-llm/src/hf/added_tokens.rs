//! Tokens that a model did not have: their ids, their rows, and their place in the tokenizer's files.

use std::{ops::Range, sync::OnceLock};

use super::Pretrained;
use crate::{Error, Setting};

#[derive(Debug, Default)]
pub(super) struct AddedTokens {
    pub texts: Vec<String>,
    /// The rows of the embedding and the output layer that start afresh.
    rows: Range<usize>,
}

impl AddedTokens {
    /// Gives a table from the files its new rows, which start at the mean of all its old ones.
    pub fn grow(&self, table: &mut Vec<f32>, width: usize) {
        let count = (table.len() / width) as f64;
        let mut sums = vec![0.0; width];
        for row in table.chunks(width) {
            for (sum, value) in sums.iter_mut().zip(row) {
                *sum += f64::from(*value);
            }
        }
        let mean: Vec<_> = sums.iter().map(|sum| (sum / count) as f32).collect();
        let len = table.len().max(self.rows.end * width);
        table.reserve_exact(len - table.len());
        table.resize(len, 0.0);
        for row in self.rows.clone() {
            table[row * width..][..width].copy_from_slice(&mean);
        }
    }
}

impl Pretrained {
    /// Adds tokens to the tokenizer, with the ids that follow its last.
    ///
    /// A [load](Pretrained::load) gives them rows of the embedding and the output layer, which start at
    /// the mean of the old rows. Those tables grow unless they have spare rows beyond the tokenizer's
    /// ids. An [export](Pretrained::export) has the new tokenizer and the new `vocab_size`.
    ///
    /// # Errors
    ///
    /// If a token is blank, is given twice, is one that the tokenizer has already, or would be decoded as
    /// another text.
    pub fn with_added_tokens<T: Into<String>>(
        mut self,
        tokens: impl IntoIterator<Item = T>,
    ) -> Result<Self, Error> {
        let texts: Vec<String> = tokens.into_iter().map(Into::into).collect();
        if texts.is_empty() {
            return Ok(self);
        }
        let refuse = |text: &str, problem: String| {
            Err(Setting::AddTokens.refuse(format!("cannot add the token {text:?}: {problem}")))
        };
        let known = self.tokenizer()?.inner;
        for (index, text) in texts.iter().enumerate() {
            let problem = match known.token_to_id(text) {
                Some(id) => format!("the tokenizer has it already, with the id {id}"),
                None if text.trim().is_empty() => "it is blank".to_owned(),
                None if texts[..index].contains(text) => "it is given twice".to_owned(),
                None => continue,
            };
            return refuse(text, problem);
        }
        let is_first = self.added_tokens.texts.is_empty();
        self.added_tokens.texts.extend(texts.iter().cloned());
        let tokenizer = self.tokenizer()?.inner;
        let id = |text| tokenizer.token_to_id(text).expect("it was added") as usize;
        for text in &texts {
            let decoded = tokenizer.decode(&[id(text) as u32], false);
            let decoded = decoded.unwrap_or_default();
            if decoded.trim() != text.trim() {
                let problem = format!("this model's tokenizer would decode it as {decoded:?}");
                return refuse(text, problem);
            }
        }

        let vocab_size = self.config.model.architecture.vocab_size;
        let rows = &mut self.added_tokens.rows;
        if is_first {
            // A tokenizer may have more ids than its model has rows, and those between need values too.
            rows.start = id(&texts[0]).min(vocab_size);
        }
        rows.end = id(&texts[texts.len() - 1]) + 1;
        let needed = rows.end;
        self.set_vocab_size(vocab_size.max(needed));
        self.exported_files = OnceLock::new();
        Ok(self)
    }

    /// Gives the config and the two tables this many rows, as an export is to have them.
    pub(super) fn set_vocab_size(&mut self, size: usize) {
        self.config.set_vocab_size(size);
        let tables = self.architecture().tables();
        for weight in &mut self.tensors.weights {
            if tables.contains(&weight.param) {
                weight.stored.iter_mut().for_each(|own| own.shape[0] = size);
            }
        }
    }

    /// The rows of the embedding and the output layer that are for added tokens.
    pub(crate) fn added_rows(&self) -> Range<usize> {
        self.added_tokens.rows.clone()
    }
}
