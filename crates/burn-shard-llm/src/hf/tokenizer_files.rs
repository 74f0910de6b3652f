//! The tokenizer's files in an export, from which transformers must get the tokens of the training.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{Pretrained, TOKENIZER_FILE, optional_json, tokenizer::TokenizerConfig};
use crate::Error;

const CONFIG_FILE: &str = "tokenizer_config.json";
const IDS_FILE: &str = "added_tokens.json";

/// Removes the keys in which transformers has left the paths of whoever saved a model.
pub(super) fn drop_local_paths(config: &mut Value) {
    if let Value::Object(keys) = config {
        keys.retain(|key, value| {
            let is_path = key.ends_with("name_or_path") || key.ends_with("_file");
            !(is_path && value.is_string())
        });
    }
}

impl Pretrained {
    /// Returns the tokenizer's files that an export cannot copy as they are.
    pub(super) fn amended_tokenizer_files(&self) -> Result<BTreeMap<&'static str, Value>, Error> {
        let read = |name| optional_json(&self.tokenizer_folder.join(name));
        let mut files = BTreeMap::new();
        let mut config = read(CONFIG_FILE)?;
        drop_local_paths(&mut config);
        // Some readers would prefer a template in the config to the file.
        if let (Some(_), Value::Object(keys)) = (&self.own_template, &mut config) {
            keys.shift_remove("chat_template");
        }

        // Rows of token ids need no tokenizer.
        if let Ok(tokenizer) = self.tokenizer() {
            let tokenizer = tokenizer.inner;
            let settings = TokenizerConfig::read(self)?;
            let needs_own_steps = settings.class_would_change(&tokenizer);
            if needs_own_steps {
                // This class takes the file as it is, but has no special tokens by default.
                config["tokenizer_class"] = json!("PreTrainedTokenizerFast");
                for (name, token) in settings.named_tokens() {
                    if config[&name].is_null() {
                        config[&name] = token;
                    }
                }
            }
            if needs_own_steps || !self.added_tokens.texts.is_empty() {
                let mut file = read(TOKENIZER_FILE)?;
                file["normalizer"] = json!(tokenizer.get_normalizer());
                file["pre_tokenizer"] = json!(tokenizer.get_pre_tokenizer());
                file["decoder"] = json!(tokenizer.get_decoder());
                let mut ids = read(IDS_FILE)?;
                file["added_tokens"] = self.list_added_tokens(&tokenizer, &mut config, &mut ids);
                files.insert(TOKENIZER_FILE, file);
                files.extend(ids.is_object().then_some((IDS_FILE, ids)));
            }
        }
        if config != read(CONFIG_FILE)? {
            files.insert(CONFIG_FILE, config);
        }
        Ok(files)
    }

    /// Adds the new tokens to the two files, if they list any, and returns the list for `tokenizer.json`.
    /// Ids follow from the order of that list, so it also gets the tokens that other files declare.
    fn list_added_tokens(
        &self,
        tokenizer: &tokenizers::Tokenizer,
        config: &mut Value,
        ids: &mut Value,
    ) -> Value {
        let mut listed = Vec::new();
        for (id, token) in BTreeMap::from_iter(tokenizer.get_added_tokens_decoder()) {
            if self.added_tokens.texts.contains(&token.content) {
                if let Some(Value::Object(by_id)) = config.get_mut("added_tokens_decoder") {
                    by_id.insert(id.to_string(), json!(token));
                }
                if let Value::Object(ids) = ids {
                    ids.insert(token.content.clone(), json!(id));
                }
            }
            let mut entry = json!(token);
            entry["id"] = json!(id);
            listed.push(entry);
        }
        listed.into()
    }
}
