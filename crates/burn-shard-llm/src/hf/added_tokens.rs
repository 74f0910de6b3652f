//! Tokens that a model did not have: their ids, their rows, and their place in the tokenizer's files.

use std::{ops::Range, sync::OnceLock};

use serde_json::{Value, json};
use tokenizers::AddedToken;

use super::{Pretrained, TOKENIZER_FILE, optional_json};
use crate::Error;

#[derive(Debug, Default)]
pub(super) struct AddedTokens {
    texts: Vec<String>,
    /// The rows of the embedding and the output layer that start afresh.
    rows: Range<usize>,
}

impl AddedTokens {
    /// They are matched in the text as it is, and are kept when ids are decoded.
    pub fn tokens(&self) -> impl Iterator<Item = AddedToken> {
        let token = |text| AddedToken::from(text, false).normalized(false);
        self.texts.iter().map(token)
    }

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
    /// If a token is blank, is given twice, or is one that the tokenizer has already.
    pub fn with_added_tokens<T: Into<String>>(
        mut self,
        tokens: impl IntoIterator<Item = T>,
    ) -> Result<Self, Error> {
        let texts: Vec<String> = tokens.into_iter().map(Into::into).collect();
        if texts.is_empty() {
            return Ok(self);
        }
        let known = self.tokenizer()?.inner;
        for (index, text) in texts.iter().enumerate() {
            let problem = match known.token_to_id(text) {
                Some(id) => format!("the tokenizer has it already, with the id {id}"),
                None if text.trim().is_empty() => "it is blank".to_owned(),
                None if texts[..index].contains(text) => "it is given twice".to_owned(),
                None => continue,
            };
            return Err(Error::Setting(format!(
                "cannot add the token {text:?}: {problem}"
            )));
        }
        let is_first = self.added_tokens.texts.is_empty();
        self.added_tokens.texts.extend(texts.iter().cloned());
        let tokenizer = self.tokenizer()?.inner;
        let id = |text| tokenizer.token_to_id(text).expect("it was added") as usize;

        let vocab_size = self.config.model.architecture.vocab_size;
        let rows = &mut self.added_tokens.rows;
        if is_first {
            // A tokenizer may have more ids than its model has rows, and those between need values too.
            rows.start = id(&texts[0]).min(vocab_size);
        }
        rows.end = id(&texts[texts.len() - 1]) + 1;
        self.config.set_vocab_size(vocab_size.max(rows.end));
        self.tensors.set_vocab_size(&self.config.model);
        self.exported_files = OnceLock::new();
        Ok(self)
    }

    /// The rows of the embedding and the output layer that are for added tokens.
    pub(crate) fn added_rows(&self) -> Range<usize> {
        self.added_tokens.rows.clone()
    }

    /// Those of the tokenizer's files that list added tokens, each with all of them.
    pub(super) fn amended_tokenizer_files(&self) -> Result<Vec<(&'static str, Value)>, Error> {
        if self.added_tokens.texts.is_empty() {
            return Ok(Vec::new());
        }
        let mut tokens = Vec::from_iter(self.tokenizer()?.inner.get_added_tokens_decoder());
        tokens.sort_by_key(|(id, _)| *id);
        let is_new =
            |(_, token): &&(u32, AddedToken)| self.added_tokens.texts.contains(&token.content);
        let read = |name| optional_json(&self.tokenizer_folder.join(name));

        // Ids follow from the order of this list, so it also gets those that other files declare.
        let mut tokenizer = read(TOKENIZER_FILE)?;
        let mut listed = Vec::new();
        for (id, token) in &tokens {
            let mut entry = json!(token);
            entry["id"] = json!(id);
            listed.push(entry);
        }
        tokenizer["added_tokens"] = listed.into();
        let mut files = vec![(TOKENIZER_FILE, tokenizer)];

        let mut config = read("tokenizer_config.json")?;
        if let Some(Value::Object(by_id)) = config.get_mut("added_tokens_decoder") {
            let new = tokens.iter().filter(is_new);
            by_id.extend(new.map(|(id, token)| (id.to_string(), json!(token))));
            files.push(("tokenizer_config.json", config));
        }
        if let Value::Object(mut ids) = read("added_tokens.json")? {
            let new = tokens.iter().filter(is_new);
            ids.extend(new.map(|(id, token)| (token.content.clone(), json!(id))));
            files.push(("added_tokens.json", ids.into()));
        }
        Ok(files)
    }
}
