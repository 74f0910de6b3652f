//! What a template leaves out of a conversation. Each part gets a mark, which the text should then have.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{ChatTemplate, Conversation, REASONING_FIELDS, functions_mut};

/// Digits, which survive escaping, trimming and a change of case. The part's number follows.
const SIGN: &str = "90210738465";
const DIGITS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
pub(crate) enum Omission {
    #[strum(to_string = "a system message")]
    System,
    #[strum(to_string = "a user's message")]
    User,
    #[strum(to_string = "reasoning")]
    Reasoning,
    #[strum(to_string = "tools")]
    Tools,
    #[strum(to_string = "a tool call")]
    Call,
    #[strum(to_string = "text beside a tool call")]
    TextOfCall,
    #[strum(to_string = "the result of a tool call")]
    Result,
}

#[derive(Default)]
struct Marks {
    /// Each part that has a mark, with the index of its message.
    parts: Vec<(usize, Omission)>,
    message: usize,
}

impl Marks {
    fn next(&mut self, kind: Omission) -> String {
        self.parts.push((self.message, kind));
        format!("{SIGN}{:0DIGITS$}", self.parts.len() - 1)
    }

    fn append(&mut self, part: Option<&mut Value>, kind: Omission) {
        if let Some(Value::String(text)) = part
            && !text.trim().is_empty()
        {
            *text += &self.next(kind);
        }
    }

    fn add_to_reply(&mut self, message: &mut Value) {
        let is_filled = |text: &str| !text.trim().is_empty();
        let mut spellings = REASONING_FIELDS.iter().map(|field| message[field].as_str());
        if spellings.any(|text| text.is_some_and(is_filled)) {
            // Some datasets have it in two fields, of which a template needs only one.
            let mark = self.next(Omission::Reasoning);
            for field in REASONING_FIELDS {
                if let Some(Value::String(text)) = message.get_mut(field) {
                    *text += &mark;
                }
            }
        }
        if message.get("tool_calls").is_some() {
            self.append(message.get_mut("content"), Omission::TextOfCall);
        }
        if let Some(Value::String(text)) = message.get_mut("content")
            && let Some(end) = text.find("</think>")
            && !text[..end].replace("<think>", "").trim().is_empty()
        {
            text.insert_str(end, &self.next(Omission::Reasoning));
        }
        for function in functions_mut(message) {
            self.append(function.get_mut("name"), Omission::Call);
        }
    }
}

impl ChatTemplate {
    /// Returns the parts that are left out, each with its message's index. Tools have the index 0.
    pub fn omissions(&self, conversation: &Conversation, prompts: bool) -> Vec<(usize, Omission)> {
        let mut conversation = conversation.clone();
        let mut marks = Marks::default();
        for (index, message) in conversation.messages.iter_mut().enumerate() {
            marks.message = index;
            let kind = match message["role"].as_str() {
                Some("system" | "developer") => Omission::System,
                Some("user") => Omission::User,
                Some("tool") => Omission::Result,
                _ => {
                    marks.add_to_reply(message);
                    continue;
                }
            };
            marks.append(message.get_mut("content"), kind);
        }
        marks.message = 0;
        for tool in conversation.tools.as_array_mut().into_iter().flatten() {
            let name = match tool.get("function") {
                Some(_) => tool.pointer_mut("/function/name"),
                None => tool.get_mut("name"),
            };
            marks.append(name, Omission::Tools);
        }

        // A template that fails because of the marks has at least looked at them.
        let Ok(rendered) = self.render(&conversation, prompts) else {
            return Vec::new();
        };
        let after_signs = rendered.text.split(SIGN).skip(1);
        let found: BTreeSet<usize> = after_signs
            .filter_map(|rest| rest.get(..DIGITS)?.parse().ok())
            .collect();
        let marks = marks.parts.into_iter().enumerate();
        let missing = marks.filter(|(number, _)| !found.contains(number));
        missing.map(|(_, part)| part).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{Omission::*, *};

    #[test]
    fn each_part_that_is_left_out_is_found() {
        let call = |name| json!({"function": {"name": name}});
        let conversation = Conversation {
            messages: vec![
                json!({"role": "system", "content": "same"}),
                json!({"role": "user", "content": "same"}),
                json!({"role": "assistant", "content": "", "tool_calls": [call("a"), call("b")]}),
                json!({"role": "tool", "content": "7"}),
                json!({"role": "assistant", "content": "<think>hm</think>Seven."}),
            ],
            tools: json!([call("a")]),
            ..Conversation::default()
        };
        let omitted = |source| ChatTemplate::of(source).omissions(&conversation, false);
        let all = "{{ tools | tojson }}{% for m in messages %}{{ m.content | upper }}{{ m.tool_calls }}{% endfor %}";
        assert_eq!(omitted(all), []);
        let few = "{% for m in messages if m.role in ['user', 'assistant'] %}{{ m.content.split('</think>')[-1] }}\
            {% if m.tool_calls %}{{ m.tool_calls[0] }}{% endif %}{% endfor %}";
        assert_eq!(
            omitted(few),
            [
                (0, System),
                (2, Call),
                (3, Result),
                (4, Reasoning),
                (0, Tools)
            ]
        );
    }
}
