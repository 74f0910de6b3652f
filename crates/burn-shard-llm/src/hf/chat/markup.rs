//! What a template writes around the messages, found by rendering marks in their place.

use serde_json::json;

use super::{ChatTemplate, Conversation, MARK, replies::shared_bytes};
use crate::hf::Tokenizer;

/// A shorter cue would be found in ordinary text.
const SHORTEST_CUE: usize = 4;

/// What a template writes around one question and its reply.
pub(crate) struct Markup {
    /// Before the question.
    opening: String,
    /// Between the question and the reply.
    cue: String,
    /// After the reply.
    end: String,
}

impl ChatTemplate {
    /// What the template writes after a last reply.
    pub fn end_of_turn(&self) -> Option<String> {
        Some(self.around(&["?", MARK], false)?.1)
    }

    pub fn markup(&self) -> Option<Markup> {
        let (opening, cue) = self.around(&[MARK], true)?;
        let end = self.end_of_turn()?;
        (cue.trim().len() >= SHORTEST_CUE).then_some(Markup { opening, cue, end })
    }

    /// Some templates begin a next reply after every conversation. From now on, only a prompt has that.
    /// `stop` is the text of the token that ends a reply.
    pub fn drop_trailing_header(&mut self, stop: Option<&str>) {
        let find = || {
            let last = self.end_of_turn()?;
            let followed = self.around(&["?", MARK, "?"], false)?.1;
            let shared = shared_bytes(last.chars(), followed.chars());
            let cue = self.around(&[MARK], true)?.1;
            let is_always_cued = cue == self.around(&[MARK], false)?.1;
            if !is_always_cued || shared == last.len() || !cue.ends_with(&last[shared..]) {
                return None;
            }
            // What all headers begin with is shared too.
            let after_stop = stop.and_then(|stop| last[..shared].split_once(stop));
            let begun = after_stop.map_or(0, |(_, rest)| rest.trim_start().len());
            Some(last[shared - begun..].to_owned())
        };
        self.trailing_header = find().unwrap_or_default();
    }

    /// The text before the mark and after it, where the user and the assistant take turns.
    fn around(&self, contents: &[&str], prompts: bool) -> Option<(String, String)> {
        let turns = ["user", "assistant"].into_iter().cycle().zip(contents);
        let message = |(role, content)| json!({"role": role, "content": content});
        let conversation = Conversation {
            messages: turns.map(message).collect(),
            ..Conversation::default()
        };
        let rendered = self.render(&conversation, prompts).ok()?;
        let (before, after) = rendered.text.split_once(MARK)?;
        Some((before.to_owned(), after.to_owned()))
    }
}

impl Markup {
    /// Whether a message has been through the template already, rather than quoting it.
    pub fn is_in(&self, content: &str, tokenizer: &Tokenizer) -> bool {
        let start = |text: &str| {
            String::from_iter(tokenizer.without_bos(text).trim_start().chars().take(2))
        };
        let cue = self.cue.trim();
        content.trim_end().ends_with(cue)
            || content.contains(cue) && start(content) == start(&self.opening)
    }

    /// The text of such a question and its reply, and the byte at which the reply begins. Either of the
    /// two may have the cue.
    pub fn join(
        &self,
        question: &str,
        reply: &str,
        tokenizer: &Tokenizer,
    ) -> Option<(String, usize)> {
        let bos = |text: &str| text.len() - tokenizer.without_bos(text).len();
        let mut text = match bos(question) {
            0 => self.opening[..bos(&self.opening)].to_owned(),
            _ => String::new(),
        };
        text += question;
        let boundary = text.len();
        text += reply;
        let found = text.match_indices(&self.cue);
        let cues = found.map(|(start, cue)| start..start + cue.len());
        let across = cues.take_while(|cue| cue.start < boundary).last();
        let start = across.map_or(boundary, |cue| cue.end.max(boundary));
        if !self.is_in(&text[..start], tokenizer) {
            return None;
        }
        if !text.trim_end().ends_with(self.end.trim()) {
            text += &self.end;
        }
        Some((text, start))
    }
}
