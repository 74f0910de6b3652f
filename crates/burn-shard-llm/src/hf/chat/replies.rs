//! Where the replies are in a conversation's text.

use std::ops::Range;

use minijinja::{Value, context};

use super::{MARK, Rendered};

/// Finding a reply renders all that comes before it. Past this many messages, an excerpt is quicker.
const LONG_CONVERSATION: usize = 32;
const REPLIES_PER_EXCERPT: usize = 4;

/// A message, and its bytes in the text.
type Found = (usize, Range<usize>);

impl Rendered<'_> {
    /// The bytes of the replies with these indices, each with its end of turn. Those that start after
    /// the byte `end` may be left out.
    pub fn replies(&self, indices: &[usize], end: usize) -> Result<Vec<Range<usize>>, String> {
        let turns = (self.messages.len() > LONG_CONVERSATION).then(|| Turns::of(&self.messages));
        let mut found: Vec<Found> = Vec::new();
        for group in indices.chunks(REPLIES_PER_EXCERPT) {
            let previous = found.last();
            if previous.is_some_and(|(_, bytes)| bytes.end >= end) {
                break;
            }
            let by_excerpt = (turns.as_ref().zip(previous))
                .and_then(|(turns, previous)| self.by_excerpt(turns, previous, group));
            let replies = match by_excerpt {
                Some(replies) => replies,
                None => self.each(group)?,
            };
            found.extend(group.iter().copied().zip(replies));
        }
        Ok(found.into_iter().map(|(_, bytes)| bytes).collect())
    }

    /// Finds replies in a shorter conversation, unless that spells them differently.
    fn by_excerpt(
        &self,
        turns: &Turns,
        (previous, previous_bytes): &Found,
        group: &[usize],
    ) -> Option<Vec<Range<usize>>> {
        let kept = turns.around(*previous, *group.last()?);
        let messages: Vec<_> = kept.iter().map(|i| self.messages[*i].clone()).collect();
        let excerpt = Rendered {
            text: self.renderer.render(&messages, false).ok()?,
            renderer: self.renderer.clone(),
            messages,
        };
        let indices = [previous].into_iter().chain(group);
        let indices: Vec<_> = indices.map(|i| kept.partition_point(|k| k < i)).collect();
        let replies = excerpt.each(&indices).ok()?;

        let (from, to) = (replies[0].end, previous_bytes.end);
        let spelling = excerpt.text.get(from..replies.last()?.end)?;
        if !self.text[to..].starts_with(spelling) {
            return None;
        }
        let shift = |byte: usize| Some(byte.checked_sub(from)? + to);
        let shifted = |reply: &Range<usize>| Some(shift(reply.start)?..shift(reply.end)?);
        replies[1..].iter().map(shifted).collect()
    }

    fn each(&self, indices: &[usize]) -> Result<Vec<Range<usize>>, String> {
        indices.iter().map(|index| self.reply(*index)).collect()
    }

    pub(super) fn reply(&self, index: usize) -> Result<Range<usize>, String> {
        let through = self.renderer.render(&self.messages[..=index], false)?;
        if self.text.starts_with(&through)
            && let Ok(before) = self.renderer.render(&self.messages[..index], true)
            && through.starts_with(&before)
        {
            return Ok(before.len()..through.len());
        }
        self.reply_by_mark(index)
    }

    /// For templates that write a turn differently once others follow it, as Qwen3's does: a reply is
    /// what changes when a mark takes its place.
    fn reply_by_mark(&self, index: usize) -> Result<Range<usize>, String> {
        let mut marked = self.messages.clone();
        marked[index] = context! { role => "assistant", content => MARK };
        let around = |messages: &[Value]| {
            let text = self.renderer.render(messages, false)?;
            let (before, after) = text
                .split_once(MARK)
                .ok_or("the model's chat template leaves a reply out")?;
            Ok::<_, String>((before.to_owned(), after.to_owned()))
        };
        let (before, after) = around(&marked)?;
        let (_, end_of_turn) = around(&marked[..=index])?;
        let text = &self.text;
        let end = text.len() - shared_bytes(text.chars().rev(), after.chars().rev());
        let start = shared_bytes(text.chars(), before.chars()).min(end);
        Ok(start..end + shared_bytes(text[end..].chars(), end_of_turn.chars()))
    }
}

pub(super) fn shared_bytes(a: impl Iterator<Item = char>, b: impl Iterator<Item = char>) -> usize {
    a.zip(b)
        .take_while(|(a, b)| a == b)
        .map(|(a, _)| a.len_utf8())
        .sum()
}

/// A conversation cut before each reply. Roles still alternate when some of these turns are left out.
struct Turns {
    /// Where each starts, and where the last ends.
    bounds: Vec<usize>,
    last_of_user: usize,
}

impl Turns {
    fn of(messages: &[Value]) -> Self {
        let has_role = |index: &usize, role: &str| {
            let own = messages[*index].get_attr("role");
            own.is_ok_and(|own| own.as_str() == Some(role))
        };
        let mut bounds = vec![0];
        bounds.extend((1..messages.len()).filter(|index| has_role(index, "assistant")));
        bounds.push(messages.len());
        let last_of_user = (0..messages.len()).rfind(|index| has_role(index, "user"));
        Self {
            bounds,
            last_of_user: last_of_user.unwrap_or(0),
        }
    }

    /// The indices of these messages and their neighbours, and of those that templates treat apart: the
    /// first, the last, and the user's last.
    fn around(&self, first: usize, last: usize) -> Vec<usize> {
        let turn_of = |message| self.bounds.partition_point(|start| *start <= message) - 1;
        let final_turn = self.bounds.len() - 2;
        let mut turns = vec![0, turn_of(self.last_of_user), final_turn];
        turns.extend(turn_of(first)..=final_turn.min(turn_of(last) + 1));
        turns.sort_unstable();
        turns.dedup();
        let messages = |turn: usize| self.bounds[turn]..self.bounds[turn + 1];
        turns.into_iter().flat_map(messages).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{
        super::{ChatTemplate, Conversation},
        *,
    };

    const PROMPT: &str = "{% if add_generation_prompt %}[assistant]{% endif %}";
    const PLAIN: &str = "{% for m in messages %}[{{ m.role }}]{% generation %}{{ m.content.strip() }}\
        {%endgeneration%}{{ eos_token }}{% endfor %}";
    const THINKS_LAST: &str = "{% for m in messages %}[{{ m.role }}]\
        {% if loop.last and m.role == 'assistant' %}<think/>{% endif %}{{ m.content | trim }}.{% endfor %}";
    const ENDS_WITH_EOS: &str = "{% for m in messages %}[{{ m.role }}]{{ m.content }};{% endfor %}\
        {% if not add_generation_prompt %}{{ eos_token }}{% endif %}";
    const NUMBERED: &str =
        "{% for m in messages %}[{{ m.role }}]{{ m.content }} {{ loop.index }};{% endfor %}";

    fn conversation<'a>(turns: impl IntoIterator<Item = (&'a str, &'a str)>) -> Conversation {
        let message = |(role, content)| json!({"role": role, "content": content});
        Conversation {
            messages: turns.into_iter().map(message).collect(),
            ..Conversation::default()
        }
    }

    fn replies(source: &str) -> Vec<String> {
        let conversation = conversation([
            ("system", "Be brief."),
            ("user", "Hi"),
            ("assistant", " Hello "),
            ("user", "Hello"),
            ("assistant", "Hi"),
        ]);
        let template = ChatTemplate::of(&[source, PROMPT].concat());
        let rendered = template.render(&conversation, false).unwrap();
        let replies = rendered.replies(&[2, 4], usize::MAX).unwrap().into_iter();
        replies.map(|reply| rendered.text[reply].into()).collect()
    }

    #[test]
    fn replies_are_found_with_their_end_of_turn() {
        assert_eq!(replies(PLAIN), ["Hello</s>", "Hi</s>"]);
    }

    #[test]
    fn so_they_are_where_later_turns_change_earlier_ones() {
        assert_eq!(replies(THINKS_LAST), ["Hello.", "<think/>Hi."]);
        assert_eq!(replies(ENDS_WITH_EOS), [" Hello ;", "Hi;</s>"]);
    }

    #[test]
    fn excerpts_find_what_the_whole_conversation_does() {
        let roles = ["user", "assistant", "tool", "assistant", "assistant"];
        let contents = ["a", "[assistant]", " b. ", "a", "é;", "c", "[user]a"];
        let turns = roles.into_iter().cycle().zip(contents.into_iter().cycle());
        let conversation = conversation(turns.take(94));
        let is_learnt = |index: &usize| roles[index % 5] == "assistant" && index % 11 != 3;
        let learnt: Vec<_> = (0..94).filter(is_learnt).collect();
        for source in [PLAIN, THINKS_LAST, ENDS_WITH_EOS, NUMBERED] {
            let template = ChatTemplate::of(&[source, PROMPT].concat());
            let rendered = template.render(&conversation, false).unwrap();
            let want = rendered.each(&learnt).unwrap();
            assert_eq!(rendered.replies(&learnt, usize::MAX).unwrap(), want);

            let turns = Turns::of(&rendered.messages);
            let quick =
                rendered.by_excerpt(&turns, &(learnt[19], want[19].clone()), &learnt[20..24]);
            assert_eq!(quick.is_some(), source != NUMBERED, "{source}");
        }
    }
}
