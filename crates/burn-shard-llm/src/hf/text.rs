use tokenizers::Tokenizer;

use super::{
    Pretrained, TOKENIZER_FILE,
    chat::{ChatTemplate, optional_json, special_tokens},
    config::token_ids,
};
use crate::{Error, error::InFile};

impl Pretrained {
    /// The token ids of a text, with any special tokens that the tokenizer adds. It reads the
    /// tokenizer anew each time.
    pub fn tokenize(&self, text: &str) -> Result<Vec<u32>, Error> {
        let encoding = self
            .tokenizer()?
            .encode_fast(text, true)
            .in_file(&self.folder.join(TOKENIZER_FILE))?;
        Ok(encoding.get_ids().to_vec())
    }

    pub(crate) fn tokenizer(&self) -> Result<Tokenizer, Error> {
        let path = self.folder.join(TOKENIZER_FILE);
        let failed = |error| Error::file(&path, format!("text needs this tokenizer: {error}"));
        let mut tokenizer = Tokenizer::from_file(&path).map_err(failed)?;
        // A saved tokenizer may pad and truncate, which would change rows without a word.
        tokenizer
            .with_padding(None)
            .with_truncation(None)
            .map_err(failed)?;
        Ok(tokenizer)
    }

    pub(crate) fn chat_template(&self) -> Result<Option<ChatTemplate>, Error> {
        ChatTemplate::read(&self.folder)
    }

    /// Every token that any of the model's files says ends a text.
    pub(crate) fn stop_tokens(&self, tokenizer: &Tokenizer) -> Result<Vec<u32>, Error> {
        let generation = optional_json(&self.folder.join("generation_config.json"))?;
        let special = special_tokens(&self.folder)?;
        let named = special
            .get("eos_token")
            .and_then(|token| tokenizer.token_to_id(token.as_str()?));
        Ok([
            self.config.eos_tokens.clone(),
            token_ids(&generation["eos_token_id"]),
            Vec::from_iter(named),
        ]
        .concat())
    }
}
