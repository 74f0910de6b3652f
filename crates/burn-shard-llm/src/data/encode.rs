//! From a sample to token ids and labels.

use std::{
    ops::Range,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use tokenizers::Tokenizer;

use super::sample::Sample;
use crate::{Pretrained, hf::ChatTemplate};

/// The label of a token that is not to be predicted.
pub(super) const IGNORED: i32 = -100;

/// With unshifted labels.
#[derive(Default)]
pub(super) struct Tokens {
    pub ids: Vec<i32>,
    pub labels: Vec<i32>,
}

/// It reads the tokenizer and the template at the first row that needs them.
pub(super) struct Encoder<'a> {
    model: &'a Pretrained,
    tokenizer: OnceLock<Result<Tokenizer, String>>,
    template: OnceLock<Result<Option<ChatTemplate>, String>>,
    joined: AtomicBool,
}

impl<'a> Encoder<'a> {
    pub fn new(model: &'a Pretrained) -> Self {
        Self {
            model,
            tokenizer: OnceLock::new(),
            template: OnceLock::new(),
            joined: AtomicBool::new(false),
        }
    }

    /// Whether a prompt and a completion were joined for want of a template.
    pub fn has_joined(&self) -> bool {
        self.joined.load(Relaxed)
    }

    pub fn encode(&self, sample: Sample) -> Result<Tokens, String> {
        match sample {
            Sample::Tokens { ids, labels } => {
                let label = |label| {
                    if label == i64::from(IGNORED) {
                        Ok(IGNORED)
                    } else {
                        self.token("label", label)
                    }
                };
                Ok(Tokens {
                    ids: ids
                        .into_iter()
                        .map(|id| self.token("token id", id))
                        .collect::<Result<_, _>>()?,
                    labels: labels.into_iter().map(label).collect::<Result<_, _>>()?,
                })
            }
            Sample::Text(text) => self.document(&text, 0),
            Sample::Chat(conversation, _) if conversation.messages.is_empty() => {
                Ok(Tokens::default())
            }
            Sample::Chat(conversation, plain) => {
                let template = self
                    .template
                    .get_or_init(|| self.model.chat_template().map_err(|e| e.to_string()));
                match (template.as_ref()?, plain) {
                    (Some(template), _) => {
                        let (text, replies) = template.render_with_replies(&conversation)?;
                        // The template writes any special tokens itself.
                        self.tokenize(&text, false, &replies)
                    }
                    (None, Some([prompt, completion])) => {
                        self.joined.store(true, Relaxed);
                        self.document(&[prompt.as_str(), &completion].concat(), prompt.len())
                    }
                    (None, None) => Err(format!(
                        "a conversation needs a chat template, and {} has no chat_template.jinja",
                        self.model.folder().display()
                    )),
                }
            }
        }
    }

    /// A text with the tokenizer's special tokens and the model's end-of-text token, to be learnt
    /// from the byte `start` on.
    fn document(&self, text: &str, start: usize) -> Result<Tokens, String> {
        if start == text.len() {
            return Ok(Tokens::default());
        }
        let mut tokens = self.tokenize(text, true, std::slice::from_ref(&(start..text.len())))?;
        if start == 0 {
            tokens.labels = tokens.ids.clone();
        }
        if let Some(eos) = self.model.config.eos_tokens.first() {
            let eos = self.token("the end-of-text token", (*eos).into())?;
            if tokens.ids.last() == Some(&eos) {
                tokens.ids.pop();
                tokens.labels.pop();
            }
            tokens.ids.push(eos);
            tokens.labels.push(eos);
        }
        Ok(tokens)
    }

    /// A token is learnt if it ends within one of these runs of bytes.
    fn tokenize(
        &self,
        text: &str,
        adds_special: bool,
        learnt: &[Range<usize>],
    ) -> Result<Tokens, String> {
        let tokenizer = self
            .tokenizer
            .get_or_init(|| self.model.tokenizer().map_err(|e| e.to_string()));
        let encoding = tokenizer
            .as_ref()?
            .encode(text, adds_special)
            .map_err(|error| error.to_string())?;
        let mut tokens = Tokens::default();
        for (id, (_, end)) in encoding.get_ids().iter().zip(encoding.get_offsets()) {
            let id = self.token("the tokenizer's id", (*id).into())?;
            let is_learnt = learnt.iter().any(|run| run.start < *end && *end <= run.end);
            tokens.ids.push(id);
            tokens.labels.push(if is_learnt { id } else { IGNORED });
        }
        Ok(tokens)
    }

    fn token(&self, what: &str, id: i64) -> Result<i32, String> {
        let size = self.model.config.model.vocab_size;
        let token = i32::try_from(id)
            .ok()
            .filter(|id| (0..size as i32).contains(id));
        token.ok_or_else(|| format!("{what} {id} is outside the vocabulary of {size} tokens"))
    }
}
