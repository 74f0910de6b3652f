//! A model's chat template, rendered as transformers renders it.

use std::{fs, io, ops::Range, path::Path};

use minijinja::{Environment, ErrorKind, value::Kwargs};
use serde::Serialize;
use serde_json::{
    Map, Serializer, Value, json,
    ser::{Formatter, PrettyFormatter},
};

use crate::{Error, error::InFile};

/// Stops a template that would never end. Real ones take a few hundred a message.
const FUEL: u64 = 50_000_000;
/// Stands for a reply, to find its place. It is from the private use area.
const MARK: &str = "\u{f8ff}\u{e000}\u{f8ff}";

/// Messages with `role` and `content`, and the tools that they may call.
#[derive(Clone, Debug, Default)]
pub(crate) struct Conversation {
    pub messages: Vec<Value>,
    pub tools: Value,
}

pub(crate) struct ChatTemplate {
    environment: Environment<'static>,
    special_tokens: Map<String, Value>,
    has_tool_calls: bool,
}

/// A JSON file that a model may lack.
pub(super) fn optional_json(path: &Path) -> Result<Value, Error> {
    match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Value::Null),
        text => {
            serde_json::from_str(text.in_file(path)?.trim_start_matches('\u{feff}')).in_file(path)
        }
    }
}

/// `bos_token`, `eos_token` and the like.
pub(super) fn special_tokens(folder: &Path) -> Result<Map<String, Value>, Error> {
    let mut tokens = Map::new();
    for file in ["special_tokens_map.json", "tokenizer_config.json"] {
        for (key, value) in optional_json(&folder.join(file))?
            .as_object()
            .into_iter()
            .flatten()
        {
            if let Some(text) = value
                .as_str()
                .or(value["content"].as_str())
                .filter(|_| key.ends_with("_token"))
            {
                tokens.insert(key.clone(), json!(text));
            }
        }
    }
    Ok(tokens)
}

impl ChatTemplate {
    pub fn read(folder: &Path) -> Result<Option<Self>, Error> {
        let mut path = folder.join("chat_template.jinja");
        let mut source = path
            .exists()
            .then(|| fs::read_to_string(&path).in_file(&path))
            .transpose()?;
        for file in ["chat_template.json", "tokenizer_config.json"] {
            if source.is_none() {
                path = folder.join(file);
                let found = optional_json(&path)?;
                let found = found.get("chat_template").unwrap_or(&Value::Null);
                let named = found
                    .as_array()
                    .and_then(|all| all.iter().find(|one| one["name"] == "default"));
                source = named
                    .map_or(found, |named| &named["template"])
                    .as_str()
                    .map(str::to_owned);
            }
        }
        let template = |source: String| Self::new(&source, special_tokens(folder)?).in_file(&path);
        source.map(template).transpose()
    }

    fn new(source: &str, special_tokens: Map<String, Value>) -> Result<Self, minijinja::Error> {
        let mut source = source.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        // transformers marks replies with these tags. Here they are found without them.
        for (open, close) in [("{%", "%}"), ("{%-", "%}"), ("{%", "-%}"), ("{%-", "-%}")] {
            for (tag, inert) in [("generation", "if true"), ("endgeneration", "endif")] {
                source = source.replace(
                    &format!("{open} {tag} {close}"),
                    &format!("{open} {inert} {close}"),
                );
            }
        }
        let has_tool_calls = source.contains("tool_calls");
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_fuel(Some(FUEL));
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", to_json);
        environment.add_function("raise_exception", |message: String| {
            Err::<String, _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_template_owned("chat", source)?;
        Ok(Self {
            environment,
            special_tokens,
            has_tool_calls,
        })
    }

    /// With `prompts`, the text ends where a reply would begin.
    pub fn render(
        &self,
        messages: &[Value],
        tools: &Value,
        prompts: bool,
    ) -> Result<String, String> {
        if !self.has_tool_calls
            && messages
                .iter()
                .any(|message| message.get("tool_calls").is_some())
        {
            return Err("the model's chat template has no place for `tool_calls`".into());
        }
        let mut context = Value::Object(self.special_tokens.clone());
        (context["messages"], context["tools"]) = (json!(messages), tools.clone());
        context["add_generation_prompt"] = json!(prompts);
        let rendered = self
            .environment
            .get_template("chat")
            .and_then(|template| template.render(context));
        rendered.map_err(|error| format!("the model's chat template refuses it: {error}"))
    }

    /// The whole text, and the bytes of each reply that is to be learnt, with its end of turn.
    pub fn render_with_replies(
        &self,
        conversation: &Conversation,
    ) -> Result<(String, Vec<Range<usize>>), String> {
        let Conversation { messages, tools } = conversation;
        let text = self.render(messages, tools, false)?;
        let mut replies = Vec::new();
        for (index, message) in messages.iter().enumerate() {
            if message["role"] != "assistant" || message["weight"].as_f64() == Some(0.0) {
                continue;
            }
            let before = self.render(&messages[..index], tools, true).ok();
            let through = self.render(&messages[..=index], tools, false)?;
            replies.push(match before {
                Some(before) if through.starts_with(&before) && text.starts_with(&through) => {
                    before.len()..through.len()
                }
                _ => self.find_reply(conversation, index, &text)?,
            });
        }
        Ok((text, replies))
    }

    /// For templates that write a turn differently once others follow it, as Qwen3's does: a reply is
    /// what changes when a mark takes its place.
    fn find_reply(
        &self,
        conversation: &Conversation,
        index: usize,
        text: &str,
    ) -> Result<Range<usize>, String> {
        let mut marked = conversation.messages.clone();
        marked[index] = json!({"role": "assistant", "content": MARK});
        let around = |messages: &[Value]| {
            let text = self.render(messages, &conversation.tools, false)?;
            let (before, after) = text
                .split_once(MARK)
                .ok_or("the model's chat template leaves a reply out")?;
            Ok::<_, String>((before.to_owned(), after.to_owned()))
        };
        let ((before, after), (_, end_of_turn)) = (around(&marked)?, around(&marked[..=index])?);
        let end = text.len() - shared_bytes(text.chars().rev(), after.chars().rev());
        let start = shared_bytes(text.chars(), before.chars()).min(end);
        Ok(start..end + shared_bytes(text[end..].chars(), end_of_turn.chars()))
    }
}

fn shared_bytes(a: impl Iterator<Item = char>, b: impl Iterator<Item = char>) -> usize {
    a.zip(b)
        .take_while(|(a, b)| a == b)
        .map(|(a, _)| a.len_utf8())
        .sum()
}

/// Python's `json.dumps`, which transformers puts in the place of Jinja's filter.
fn to_json(value: minijinja::Value, options: Kwargs) -> Result<String, minijinja::Error> {
    let mut bytes = Vec::new();
    let written = match options.get::<Option<usize>>("indent")? {
        Some(indent) => {
            let indent = vec![b' '; indent.min(64)];
            value.serialize(&mut Serializer::with_formatter(
                &mut bytes,
                PrettyFormatter::with_indent(&indent),
            ))
        }
        None => value.serialize(&mut Serializer::with_formatter(&mut bytes, Spaced)),
    };
    written
        .map_err(|error| minijinja::Error::new(ErrorKind::BadSerialization, error.to_string()))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: ?Sized + io::Write>(
        &mut self,
        writer: &mut W,
        first: bool,
    ) -> io::Result<()> {
        writer.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + io::Write>(
        &mut self,
        writer: &mut W,
        first: bool,
    ) -> io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(b": ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn replies(template: &str) -> Result<Vec<String>, String> {
        let turns = [
            ("system", "Be brief."),
            ("user", "Hi"),
            ("assistant", " Hello "),
            ("user", "Hello"),
            ("assistant", "Hi"),
        ];
        let messages = turns
            .map(|(role, content)| json!({"role": role, "content": content}))
            .into();
        let tokens = [("eos_token".to_owned(), json!("</s>"))]
            .into_iter()
            .collect();
        let template = ChatTemplate::new(template, tokens).unwrap();
        let (text, replies) = template.render_with_replies(&Conversation {
            messages,
            tools: Value::Null,
        })?;
        Ok(replies
            .into_iter()
            .map(|reply| text[reply].to_owned())
            .collect())
    }

    #[test]
    fn replies_are_found_with_their_end_of_turn() {
        let prompt = "{% if add_generation_prompt %}[assistant]{% endif %}";
        let turns = "{% for m in messages %}[{{ m.role }}]{% generation %}{{ m.content.strip() }}{% endgeneration %}{{ eos_token }}{% endfor %}";
        assert_eq!(
            replies(&[turns, prompt].concat()).unwrap(),
            ["Hello</s>", "Hi</s>"]
        );
    }

    #[test]
    fn so_they_are_where_later_turns_change_earlier_ones() {
        let thinks_last = "{% for m in messages %}[{{ m.role }}]{% if loop.last and m.role == 'assistant' %}<think/>{% endif %}\
            {{ m.content | trim }}.{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}";
        assert_eq!(replies(thinks_last).unwrap(), ["Hello.", "<think/>Hi."]);
        let ends_with_eos = "{% for m in messages %}[{{ m.role }}]{{ m.content }};{% endfor %}\
            {% if add_generation_prompt %}[assistant]{% else %}{{ eos_token }}{% endif %}";
        assert_eq!(replies(ends_with_eos).unwrap(), [" Hello ;", "Hi;</s>"]);
    }

    #[test]
    fn a_template_that_refuses_says_why() {
        assert!(
            replies("{{ raise_exception('no system role') }}")
                .unwrap_err()
                .contains("no system role")
        );
    }

    #[test]
    fn json_is_spelled_as_in_python() {
        let template = ChatTemplate::new("{{ tools | tojson }}", Map::new()).unwrap();
        let text = template.render(&[], &json!([{"z": "<é>", "a": [1, null]}]), false);
        assert_eq!(text.unwrap(), r#"[{"z": "<é>", "a": [1, null]}]"#);
    }
}
