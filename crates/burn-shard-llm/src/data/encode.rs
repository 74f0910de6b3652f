//! From a sample to token ids and labels.

use std::{ops::Range, sync::OnceLock};

use jiff::civil::DateTime;
use tokenizers::Encoding;

use super::{
    message,
    remarks::{Remark, Remarks},
    sample::{IGNORED, Sample},
};
use crate::{
    Pretrained,
    hf::{ChatTemplate, Conversation, REASONING_FIELDS, Tokenizer, end_of_turn},
};

/// A template with one of these may have been rendered differently by the first release.
const CORRECTED_WORDS: [&str; 7] = [
    "iterable",
    "sequence",
    "number",
    "documents",
    "tojson",
    "bos_token",
    "eos_token",
];

/// With unshifted labels. Those past the sequence length only show that there are more.
#[derive(Debug, Default)]
pub(super) struct Tokens {
    pub ids: Vec<i32>,
    pub labels: Vec<i32>,
}

/// It reads the tokenizer and the template at the first row that needs them.
pub(super) struct Encoder<'a> {
    model: &'a Pretrained,
    max_tokens: usize,
    date: Option<DateTime>,
    tokenizer: OnceLock<Result<Tokenizer, String>>,
    template: OnceLock<Result<Option<ChatTemplate>, String>>,
    end_of_turn: OnceLock<Option<u32>>,
}

impl<'a> Encoder<'a> {
    pub fn new(model: &'a Pretrained, max_tokens: usize, date: Option<DateTime>) -> Self {
        Self {
            model,
            max_tokens,
            date,
            tokenizer: OnceLock::new(),
            template: OnceLock::new(),
            end_of_turn: OnceLock::new(),
        }
    }

    pub fn encode(&self, sample: Sample, remarks: &mut Remarks) -> Result<Tokens, String> {
        match sample {
            Sample::Tokens { ids, labels } => {
                let id = |id| self.token("token id", id);
                let label = |label| match label == i64::from(IGNORED) {
                    true => Ok(IGNORED),
                    false => self.token("label", label),
                };
                Ok(Tokens {
                    ids: ids.into_iter().map(id).collect::<Result<_, _>>()?,
                    labels: labels.into_iter().map(label).collect::<Result<_, _>>()?,
                })
            }
            Sample::Text(text) => self.document(&text, 0, remarks),
            Sample::Chat(conversation, _) if conversation.messages.is_empty() => {
                Ok(Tokens::default())
            }
            Sample::Chat(conversation, plain) => match (self.template()?, plain) {
                (Some(template), _) => self.chat(template, conversation, remarks),
                (None, Some([prompt, completion])) => {
                    remarks.note(Remark::Joined, true);
                    if !conversation.tools.is_null() {
                        remarks.note_unused("tools".into());
                    }
                    let text = [prompt.as_str(), &completion].concat();
                    self.document(&text, prompt.len(), remarks)
                }
                (None, None) => Err(format!(
                    "a conversation needs a chat template, and {} has no chat_template.jinja: give one with --chat-template",
                    self.model.folder().display()
                )),
            },
        }
    }

    fn tokenizer(&self) -> Result<&Tokenizer, String> {
        let read = || self.model.tokenizer().map_err(|error| error.to_string());
        Ok(self.tokenizer.get_or_init(read).as_ref()?)
    }

    fn template(&self) -> Result<Option<&ChatTemplate>, String> {
        let read = || (self.model.chat_template(self.date)).map_err(|error| error.to_string());
        Ok(self.template.get_or_init(read).as_ref()?.as_ref())
    }

    fn chat(
        &self,
        template: &ChatTemplate,
        conversation: Conversation,
        remarks: &mut Remarks,
    ) -> Result<Tokens, String> {
        let mut learnt = Vec::new();
        for (index, message) in conversation.messages.iter().enumerate() {
            let wish = message::asks_to_be_learnt(message)?;
            // An empty reply would teach the model to say nothing.
            let is_empty = message["content"] == "" && message.get("tool_calls").is_none();
            if message["role"] != "assistant" {
                remarks.note(Remark::LearnsPrompt, wish == Some(true));
            } else if wish != Some(false) && !is_empty {
                learnt.push(index);
            }
            let reasons = REASONING_FIELDS.iter().any(|name| !message[name].is_null());
            remarks.note(Remark::Corrected, wish == Some(false) || reasons);
            for name in message.as_object().into_iter().flat_map(|all| all.keys()) {
                if !message::is_known_field(name) && !template.mentions(name) {
                    remarks.note_unused(name.clone());
                }
            }
        }

        let tokenizer = self.tokenizer()?;
        let rendered = template.render(&conversation, false)?;
        // The template writes any special tokens itself.
        let encoding = tokenizer.encode_start(&rendered.text, false, self.max_tokens)?;
        let last = encoding.get_offsets().get(self.max_tokens);
        let replies = rendered.replies(&learnt, last.map_or(usize::MAX, |(_, end)| *end))?;
        drop(rendered);

        for part in template.omissions(conversation) {
            remarks.note(Remark::Omitted(part), true);
        }
        let stop = (self.end_of_turn).get_or_init(|| end_of_turn(template, tokenizer));
        remarks.note(Remark::NoEndOfTurn, stop.is_none());
        let is_corrected = CORRECTED_WORDS.iter().any(|word| template.mentions(word));
        remarks.note(Remark::Corrected, is_corrected || tokenizer.is_amended);
        self.label(&encoding, replies)
    }

    /// A text between the tokenizer's special tokens and one end-of-text token, to be learnt from the
    /// byte `start` on.
    fn document(&self, whole: &str, start: usize, remarks: &mut Remarks) -> Result<Tokens, String> {
        if start == whole.len() {
            return Ok(Tokens::default());
        }
        let tokenizer = self.tokenizer()?;
        let text = tokenizer.without_bos(whole);
        let encoding = tokenizer.encode_start(text, true, self.max_tokens + 2)?;
        let learnt = start.saturating_sub(whole.len() - text.len())..text.len();
        let mut tokens = self.label(&encoding, vec![learnt])?;
        if start == 0 {
            tokens.labels = tokens.ids.clone();
        }

        let eos = self.model.end_of_text(tokenizer);
        remarks.note(Remark::NoEndOfText, eos.is_none());
        let is_corrected = tokenizer.is_amended
            || text.len() < whole.len()
            || eos != self.model.config.eos_tokens.first().copied();
        remarks.note(Remark::Corrected, is_corrected);
        if let Some(eos) = eos {
            let eos = self.token("the end-of-text token", eos.into())?;
            // The tokenizer may have added one to the text's own.
            let is_added = encoding.get_special_tokens_mask().last() == Some(&1);
            let repeated = tokens.ids.iter().rev().take_while(|id| **id == eos);
            let repeated = repeated.take(1 + usize::from(is_added)).count();
            remarks.note(Remark::Corrected, repeated > 1);
            for list in [&mut tokens.ids, &mut tokens.labels] {
                list.truncate(list.len() - repeated);
                list.push(eos);
            }
        }
        Ok(tokens)
    }

    /// A token is learnt if it ends within one of these runs of bytes.
    fn label(&self, encoding: &Encoding, mut learnt: Vec<Range<usize>>) -> Result<Tokens, String> {
        learnt.sort_unstable_by_key(|run| run.end);
        let mut tokens = Tokens::default();
        for (id, (_, end)) in encoding.get_ids().iter().zip(encoding.get_offsets()) {
            let id = self.token("the tokenizer's id", (*id).into())?;
            let run = learnt.get(learnt.partition_point(|run| run.end < *end));
            let is_learnt = run.is_some_and(|run| run.start < *end);
            tokens.ids.push(id);
            tokens.labels.push(if is_learnt { id } else { IGNORED });
        }
        Ok(tokens)
    }

    fn token(&self, what: &str, id: i64) -> Result<i32, String> {
        let size = self.model.architecture().vocab_size;
        let token = i32::try_from(id)
            .ok()
            .filter(|id| (0..size as i32).contains(id));
        token.ok_or_else(|| format!("{what} {id} is outside the vocabulary of {size} tokens"))
    }
}
