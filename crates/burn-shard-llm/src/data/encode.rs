//! From a sample to token ids and labels.

use std::{ops::Range, sync::OnceLock};

use jiff::civil::DateTime;

use super::{
    labelled::LabelledRow,
    message,
    remarks::{Remark, Remarks},
    sample::{Chat, Sample},
};
use crate::{
    Pretrained, Setting,
    hf::{ChatTemplate, Conversation, Markup, Omission, Passage, Token, Tokenizer, end_of_turn},
    rows::IGNORED,
};

/// A template, and what it has been found to write.
struct Template {
    inner: ChatTemplate,
    markup: Option<Markup>,
    /// The token that ends a last reply.
    stop: Option<u32>,
}

/// Turns samples into tokens. It reads the tokenizer and the template at the first row that needs them.
pub(super) struct Encoder<'a> {
    model: &'a Pretrained,
    allow_dropped: bool,
    date: Option<DateTime>,
    tokenizer: OnceLock<Result<Tokenizer, String>>,
    template: OnceLock<Result<Option<Template>, String>>,
}

impl<'a> Encoder<'a> {
    pub fn new(model: &'a Pretrained, allow_dropped: bool, date: Option<DateTime>) -> Self {
        Self {
            model,
            allow_dropped,
            date,
            tokenizer: OnceLock::new(),
            template: OnceLock::new(),
        }
    }

    /// One row, or several that must not see each other. Past its first `count` tokens, a row's
    /// tokens only show that it has more.
    pub fn encode(
        &self,
        sample: Sample,
        count: usize,
        remarks: &mut Remarks,
    ) -> Result<Vec<LabelledRow>, String> {
        match sample {
            Sample::Unwanted => Ok(vec![LabelledRow::default()]),
            Sample::Tokens {
                ids,
                labels,
                starts,
            } => self.sequences(&ids, &labels, &starts),
            Sample::Text(text) => Ok(vec![self.document(&text, 0, count, remarks)?]),
            Sample::Chat(chat) if chat.conversation.messages.is_empty() => {
                Ok(vec![LabelledRow::default()])
            }
            Sample::Chat(chat) => match (self.template()?, &chat.plain) {
                (Some(template), _) => self.chat(template, chat, count, remarks),
                (None, Some([prompt, completion])) => {
                    remarks.note(Remark::Joined, true);
                    if !chat.conversation.tools.is_null() {
                        self.omit(Omission::Tools, remarks)?;
                    }
                    let text = [prompt.as_str(), completion].concat();
                    Ok(vec![self.document(&text, prompt.len(), count, remarks)?])
                }
                (None, None) => Err(format!(
                    "a conversation needs a chat template, and {} has no chat_template.jinja: give one with {}",
                    self.model.folder().display(),
                    Setting::ChatTemplate
                )),
            },
        }
    }

    fn tokenizer(&self) -> Result<&Tokenizer, String> {
        let read = || self.model.tokenizer().map_err(|error| error.to_string());
        Ok(self.tokenizer.get_or_init(read).as_ref()?)
    }

    fn template(&self) -> Result<Option<&Template>, String> {
        let read = || {
            let template = self.model.chat_template(self.date);
            let Some(mut inner) = template.map_err(|error| error.to_string())? else {
                return Ok(None);
            };
            let tokenizer = self.tokenizer()?;
            let stop =
                end_of_turn(&inner, tokenizer).and_then(|id| tokenizer.inner.id_to_token(id));
            inner.drop_trailing_header(stop.as_deref());
            Ok(Some(Template {
                markup: inner.markup(),
                stop: end_of_turn(&inner, tokenizer),
                inner,
            }))
        };
        Ok(self.template.get_or_init(read).as_ref()?.as_ref())
    }

    fn sequences(
        &self,
        ids: &[i64],
        labels: &[i64],
        starts: &[usize],
    ) -> Result<Vec<LabelledRow>, String> {
        let id = |id: &i64| self.token("token id", *id);
        let label = |label: &i64| match *label == i64::from(IGNORED) {
            true => Ok(IGNORED),
            false => self.token("label", *label),
        };
        let ends = starts.iter().copied().skip(1).chain([ids.len()]);
        let mut rows = Vec::new();
        for (start, end) in starts.iter().copied().zip(ends) {
            let ids: Result<_, _> = ids[start..end].iter().map(id).collect();
            let labels: Result<_, _> = labels[start..end].iter().map(label).collect();
            rows.push(LabelledRow::new(ids?, labels?));
        }
        Ok(rows)
    }

    fn chat(
        &self,
        template: &Template,
        chat: Chat,
        count: usize,
        remarks: &mut Remarks,
    ) -> Result<Vec<LabelledRow>, String> {
        let mut learnt = Vec::new();
        for (index, message) in chat.conversation.messages.iter().enumerate() {
            let wish = message::asks_to_be_learnt(message)?;
            // An empty reply would teach the model to say nothing.
            let is_empty = message["content"] == "" && message.get("tool_calls").is_none();
            if message["role"] != "assistant" || index < chat.prompt_len {
                remarks.note(Remark::LearnsPrompt, wish == Some(true));
            } else if wish != Some(false) && !is_empty {
                learnt.push(index);
            }
            for name in message.as_object().into_iter().flat_map(|all| all.keys()) {
                if !message::is_known_field(name) && !template.inner.mentions(name) {
                    remarks.note_unused(name.clone());
                }
            }
        }
        remarks.note(Remark::NoEndOfTurn, template.stop.is_none());

        let tokenizer = self.tokenizer()?;
        let conversation = chat.conversation;
        if let Some(passage) = self.templated_already(template, &conversation, &learnt, count)? {
            return Ok(vec![self.label_replies(template, passage)?]);
        }
        let inner = &template.inner;
        let (passages, omitted) =
            inner.passages(conversation, &learnt, self.allow_dropped, tokenizer, count)?;
        for part in omitted {
            self.omit(part, remarks)?;
        }
        let label = |passage| self.label_replies(template, passage);
        passages.into_iter().map(label).collect()
    }

    fn omit(&self, part: Omission, remarks: &mut Remarks) -> Result<(), String> {
        if !self.allow_dropped {
            return Err(format!(
                "it has {part} for which the model's chat template has no place: give another \
                 {}, or train without that by {}",
                Setting::ChatTemplate,
                Setting::AllowDropped
            ));
        }
        remarks.note(Remark::Omitted(part), true);
        Ok(())
    }

    /// The text as it is, if the conversation has been through the template before.
    fn templated_already(
        &self,
        template: &Template,
        conversation: &Conversation,
        learnt: &[usize],
        count: usize,
    ) -> Result<Option<Passage>, String> {
        let tokenizer = self.tokenizer()?;
        let Some(markup) = &template.markup else {
            return Ok(None);
        };
        let messages = &conversation.messages;
        let content = |index: usize| messages[index]["content"].as_str().unwrap_or_default();
        let is_question = |index: usize| messages[index]["role"] == "user";
        let is_pair = messages.len() == 2 && is_question(0) && conversation.tools.is_null();
        if is_pair && let Some((text, start)) = markup.join(content(0), content(1), tokenizer) {
            let tokens = tokenizer.encode(&text, count)?;
            let replies = learnt.iter().map(|_| start..text.len()).collect();
            return Ok(Some(Passage {
                text,
                tokens,
                replies,
            }));
        }
        let is_marked_up =
            |index: &usize| is_question(*index) && markup.is_in(content(*index), tokenizer);
        match (0..messages.len()).find(is_marked_up) {
            Some(index) => Err(format!(
                "message {} has been through the chat template already: give it as it was before",
                index + 1
            )),
            None => Ok(None),
        }
    }

    /// A template may end earlier replies with another token than the last, which is learnt all the same.
    fn label_replies(&self, template: &Template, passage: Passage) -> Result<LabelledRow, String> {
        let text = passage.text;
        let tokens = passage.tokens;
        let mut replies = passage.replies;
        let tokenizer = self.tokenizer()?;
        let ends_turn =
            |token: &Token| Some(token.id) == template.stop || tokenizer.is_special(token.id);
        for reply in replies.iter_mut().filter(|_| template.stop.is_some()) {
            let after = |byte: usize| tokens.partition_point(|token| token.end <= byte);
            let is_word = |index: &usize| {
                let start = index.checked_sub(1).map_or(0, |before| tokens[before].end);
                text.get(start..tokens[*index].end)
                    .is_none_or(|own| !own.trim().is_empty())
            };
            let last_word = (after(reply.start)..after(reply.end)).rfind(is_word);
            let has_end = last_word.is_some_and(|index| ends_turn(&tokens[index]));
            let next_word = text.len() - text[reply.end..].trim_start().len();
            if !has_end
                && let Some(next) = tokens.get(after(next_word)).filter(|own| ends_turn(own))
            {
                reply.end = next.end;
            }
        }
        let mut row = self.label(tokens.iter().copied(), replies)?;
        let pairs = tokens.iter().zip(&tokenizer.prefix);
        row.bos = pairs.take_while(|(token, bos)| token.id == **bos).count();
        Ok(row)
    }

    /// A text between the tokenizer's special tokens and one end-of-text token, to be learnt from the
    /// byte `start` on.
    fn document(
        &self,
        whole: &str,
        start: usize,
        count: usize,
        remarks: &mut Remarks,
    ) -> Result<LabelledRow, String> {
        if start == whole.len() {
            return Ok(LabelledRow::default());
        }
        let tokenizer = self.tokenizer()?;
        let text = tokenizer.without_bos(whole);
        // A token that ends at byte 0 is never within a run.
        let added = |id: &u32| Token { id: *id, end: 0 };
        let own = tokenizer.encode(text, count.saturating_add(2))?;
        let all = tokenizer.prefix.iter().map(added).chain(own);
        let all = all.chain(tokenizer.suffix.iter().map(added));
        let learnt = start.saturating_sub(whole.len() - text.len())..text.len();
        let mut tokens = self.label(all, vec![learnt])?;
        tokens.bos = tokenizer.prefix.len();
        if start == 0 {
            tokens.labels = tokens.ids.clone();
        }

        let eos = self.model.end_of_text(tokenizer);
        remarks.note(Remark::NoEndOfText, eos.is_none());
        if let Some(eos) = eos {
            let eos = self.token("the end-of-text token", eos.into())?;
            // The tokenizer may have added one to the text's own.
            let most = 1 + usize::from(!tokenizer.suffix.is_empty());
            let last_ids = tokens.ids.iter().rev().take(most);
            let repeated = last_ids.take_while(|id| **id == eos).count();
            for list in [&mut tokens.ids, &mut tokens.labels] {
                list.truncate(list.len() - repeated);
                list.push(eos);
            }
        }
        Ok(tokens)
    }

    /// A token is learnt if it ends within one of these runs of bytes.
    fn label(
        &self,
        all: impl Iterator<Item = Token>,
        mut learnt: Vec<Range<usize>>,
    ) -> Result<LabelledRow, String> {
        learnt.sort_unstable_by_key(|run| run.end);
        let mut tokens = LabelledRow::default();
        for Token { id, end } in all {
            let id = self.token("the tokenizer's id", id.into())?;
            let run = learnt.get(learnt.partition_point(|run| run.end < end));
            let is_learnt = run.is_some_and(|run| run.start < end);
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
