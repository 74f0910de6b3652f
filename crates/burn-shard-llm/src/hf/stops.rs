//! The tokens at which a model stops writing.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::{
    ChatTemplate, GENERATION_FILE, Pretrained, Tokenizer, config::token_ids, optional_json,
};
use crate::Error;

impl Pretrained {
    /// The token that training puts after a text.
    pub(crate) fn end_of_text(&self, tokenizer: &Tokenizer) -> Option<u32> {
        let is_known = |id: &u32| (*id as usize) < self.architecture().vocab_size;
        (tokenizer.eos.filter(is_known))
            .or(self.config.eos_tokens.first().copied())
            .or_else(|| self.listed_stops().ok()?.first().copied())
    }

    /// Every token that any of the model's files says ends a text or a reply.
    pub(crate) fn stop_tokens(&self, tokenizer: &Tokenizer) -> Result<Vec<u32>, Error> {
        let mut stops = self.listed_stops()?;
        stops.extend(&self.config.eos_tokens);
        stops.extend(self.learnt_stops(tokenizer));
        Ok(stops)
    }

    /// The generation config for an export, if the model's own would not stop where training teaches
    /// the model to.
    pub(super) fn amended_generation_config(&self) -> Option<Value> {
        let mut stops = self.listed_stops().ok()?;
        let listed = stops.len();
        for id in self.learnt_stops(&self.tokenizer().ok()?) {
            if !stops.contains(&id) {
                stops.push(id);
            }
        }
        let mut config = self.generation_config().ok()?;
        let keys = config.as_object_mut()?;
        keys.insert("eos_token_id".into(), json!(stops));
        // An adapter's folder has no other file that says where to stop.
        let is_missing = !self.generation_file().exists() && !stops.is_empty();
        (stops.len() > listed || is_missing).then_some(config)
    }

    /// Returns the path of the adapter's generation config if it has one, or else of the model's.
    pub(super) fn generation_file(&self) -> PathBuf {
        let own = self.tokenizer_folder.join(GENERATION_FILE);
        if own.exists() {
            own
        } else {
            self.folder.join(GENERATION_FILE)
        }
    }

    /// Those stop tokens among `targets` whose row of the output layer is nearly another token's, as
    /// where pretraining never saw either. No change to the blocks could make the model prefer them.
    pub(crate) fn untrained_stops(
        &self,
        is_target: impl Fn(u32) -> bool,
    ) -> Result<Vec<u32>, Error> {
        /// Of the row's length. Rows that were trained lie several times as far apart.
        const NEAR: f32 = 0.1;
        let Ok(tokenizer) = self.tokenizer() else {
            return Ok(Vec::new());
        };
        let mut stops = Vec::from_iter(self.learnt_stops(&tokenizer));
        stops.dedup();
        stops.retain(|id| is_target(*id) && !self.added_rows().contains(&(*id as usize)));
        let mut untrained = Vec::new();
        for id in stops {
            let mut own = Vec::new();
            self.each_output_row(|index, row| {
                if index == id as usize {
                    own = row.to_vec();
                }
            })?;
            let reach = NEAR * NEAR * own.iter().map(|value| value * value).sum::<f32>();
            let mut has_twin = false;
            self.each_output_row(|index, row| {
                let mut distance = 0.0;
                let is_near = own.iter().zip(row).all(|(a, b)| {
                    distance += (a - b) * (a - b);
                    distance <= reach
                });
                has_twin |= is_near && index != id as usize;
            })?;
            untrained.extend(has_twin.then_some(id));
        }
        Ok(untrained)
    }

    fn learnt_stops(&self, tokenizer: &Tokenizer) -> impl Iterator<Item = u32> + use<> {
        let template = self.chat_template(Some(super::now())).ok().flatten();
        let end_of_turn = template.and_then(|template| end_of_turn(&template, tokenizer));
        self.end_of_text(tokenizer).into_iter().chain(end_of_turn)
    }

    fn listed_stops(&self) -> Result<Vec<u32>, Error> {
        Ok(token_ids(&self.generation_config()?["eos_token_id"]))
    }

    /// Without the file, transformers takes the ids in the model's config.
    fn generation_config(&self) -> Result<Value, Error> {
        let own = optional_json(&self.generation_file())?;
        if !own.is_null() {
            return Ok(own);
        }
        let config = self.config.exported();
        let keys = ["bos_token_id", "eos_token_id", "pad_token_id"].into_iter();
        let set = keys.filter(|key| !config[key].is_null());
        Ok(set.map(|key| (key, config[key].clone())).collect())
    }
}

/// The first special token after a reply, or else the last of the other added tokens.
pub(crate) fn end_of_turn(template: &ChatTemplate, tokenizer: &Tokenizer) -> Option<u32> {
    let inner = &tokenizer.inner;
    let encoding = inner.encode_fast(template.end_of_turn()?, false).ok()?;
    let added = inner.get_added_vocabulary().get_added_tokens_decoder();
    let mut last = None;
    for id in encoding.get_ids() {
        match added.get(id) {
            Some(token) if token.special => return Some(*id),
            Some(token) if !token.content.trim().is_empty() => last = Some(*id),
            _ => {}
        }
    }
    last
}
