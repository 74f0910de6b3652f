//! A conversation as the texts that are trained on: one if that loses nothing, and else one for each reply.

use std::{collections::BTreeSet, ops::Range};

use serde_json::Value;

use super::{ChatTemplate, Conversation, Omission, calls, replies::shared_bytes};
use crate::hf::{Token, Tokenizer};

/// The most bytes that a template writes between a prompt and the content of its reply.
const LONGEST_GAP: usize = 64;

pub(crate) struct Passage {
    pub text: String,
    pub tokens: Vec<Token>,
    /// The bytes of the replies that are learnt.
    pub replies: Vec<Range<usize>>,
}

/// Passages, and what the template leaves out of them.
type Passages = (Vec<Passage>, BTreeSet<Omission>);

impl ChatTemplate {
    /// `learnt` are indices of messages. Only the first `count` tokens of a passage are needed. With
    /// `may_omit`, the conversation stays one text whatever is left out of it.
    pub fn passages(
        &self,
        mut conversation: Conversation,
        learnt: &[usize],
        may_omit: bool,
        tokenizer: &Tokenizer,
        count: usize,
    ) -> Result<Passages, String> {
        let mut omitted = self.omitted(&conversation, false, learnt);
        if !may_omit && omitted.contains(&Omission::Call) {
            // Some templates write a call only if its message has no content at all.
            let mut bare = conversation.clone();
            for message in &mut bare.messages {
                if !calls(message).is_empty() && message["content"] == "" {
                    message["content"] = Value::Null;
                }
            }
            let still_omitted = self.omitted(&bare, false, learnt);
            if self.render(&bare, false).is_ok() && !still_omitted.contains(&Omission::Call) {
                (conversation, omitted) = (bare, still_omitted);
            }
        }

        let rendered = self.render(&conversation, false)?;
        if may_omit || omitted.is_empty() || learnt.is_empty() {
            let tokens = tokenizer.encode(&rendered.text, count)?;
            let end = tokens.get(count).map_or(usize::MAX, |token| token.end);
            // A template may refuse the marks by which replies are found in the middle of a text.
            if let Ok(replies) = rendered.replies(learnt, end) {
                let text = rendered.text;
                omitted.retain(|_| !learnt.is_empty());
                return Ok((
                    vec![Passage {
                        text,
                        tokens,
                        replies,
                    }],
                    omitted,
                ));
            }
        }
        self.reply_by_reply(&conversation, learnt, tokenizer, count)
    }

    fn reply_by_reply(
        &self,
        conversation: &Conversation,
        learnt: &[usize],
        tokenizer: &Tokenizer,
        count: usize,
    ) -> Result<Passages, String> {
        let (mut passages, mut omitted): Passages = Default::default();
        for index in learnt {
            let (text, reply) = self.as_last(conversation, *index, &mut omitted)?;
            let tokens = tokenizer.encode(&text, count)?;
            let first_unneeded = tokens.get(count);
            let is_out_of_reach = first_unneeded.is_some_and(|token| token.end <= reply.start);
            let continued = passages.pop_if(|earlier| text.starts_with(&earlier.text));
            let mut replies = continued.map_or(Vec::new(), |earlier| earlier.replies);
            replies.push(reply);
            passages.push(Passage {
                text,
                tokens,
                replies,
            });
            if is_out_of_reach {
                break;
            }
        }
        Ok((passages, omitted))
    }

    /// The text that ends with a reply, and the reply's bytes in it.
    fn as_last(
        &self,
        conversation: &Conversation,
        index: usize,
        omitted: &mut BTreeSet<Omission>,
    ) -> Result<(String, Range<usize>), String> {
        let mut start = Conversation {
            messages: conversation.messages[..=index].to_vec(),
            tools: conversation.tools.clone(),
            variables: conversation.variables.clone(),
        };
        let rendered = self.render(&start, false)?;
        let reply = rendered.reply(index)?;
        let (own, context): (Vec<_>, Vec<_>) =
            (self.omissions(&start, false).into_iter()).partition(|(at, _)| *at == index);
        omitted.extend(own.into_iter().map(|(_, part)| part));
        let context = that_matter(context, &[]);
        if context.is_empty() {
            return Ok((rendered.text, reply));
        }
        // Some templates write the system message only into a prompt, which is what the model will see.
        start.messages.pop();
        let prompt = self.render(&start, true)?.text;
        omitted.extend(self.omitted(&start, true, &[]));
        // The reply begins where the text last reads like the end of that prompt.
        let starts = reply.start.saturating_sub(LONGEST_GAP)..=reply.start;
        let likeness = |start: &usize| {
            let before = rendered.text.get(..*start)?;
            Some(shared_bytes(before.chars().rev(), prompt.chars().rev()))
        };
        let start = starts.max_by_key(likeness).unwrap_or(reply.start);
        let text = [&prompt, &rendered.text[start..reply.end]].concat();
        let reply = prompt.len()..text.len();
        Ok((text, reply))
    }

    fn omitted(
        &self,
        conversation: &Conversation,
        prompts: bool,
        learnt: &[usize],
    ) -> BTreeSet<Omission> {
        that_matter(self.omissions(conversation, prompts), learnt)
    }
}

/// The thoughts of a reply that is only context are missing when the model is in use too.
fn that_matter(parts: Vec<(usize, Omission)>, learnt: &[usize]) -> BTreeSet<Omission> {
    let mut kept = BTreeSet::new();
    for (index, part) in parts {
        let is_thought = matches!(part, Omission::Reasoning | Omission::TextOfCall);
        if !is_thought || learnt.binary_search(&index).is_ok() {
            kept.insert(part);
        }
    }
    kept
}
