//! A model's chat template, rendered as transformers renders it.

mod files;
mod markup;
mod omissions;
mod passages;
mod python;
mod replies;
mod values;

use std::io;

use jiff::civil::DateTime;
use minijinja::{Environment, Template, context};
use serde_json::{Map, Value, json};

pub(super) use files::{TEMPLATE_FILE, TEMPLATE_FOLDER};
pub(crate) use markup::Markup;
pub(crate) use omissions::Omission;
pub(crate) use passages::Passage;
pub(crate) use values::REASONING_FIELDS;

/// Stops a template that would never end. Real ones take a few hundred a message.
const FUEL: u64 = 200_000_000;
/// Eight times the longest row, so that even a row of escapes fits.
const MAX_TEXT_BYTES: usize = 128 << 20;
const TOO_MUCH_TEXT: &str = "it writes more than 128 MiB";

/// Stands for a message, to find its place. It is from the private use area.
const MARK: &str = "\u{f8ff}\u{e000}\u{f8ff}";

const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";

#[derive(Clone, Debug, Default)]
pub(crate) struct Conversation {
    /// Each has a `role` and a `content`.
    pub messages: Vec<Value>,
    /// A list, or null.
    pub tools: Value,
    /// What else the row gives the template.
    pub variables: Map<String, Value>,
}

/// The template named `default`, and any for conversations with tools.
pub(crate) struct ChatTemplate {
    environment: Environment<'static>,
    special_tokens: Map<String, Value>,
    /// The start of a next reply, if the template writes it even when it is not asked to.
    trailing_header: String,
}

/// A conversation and its text.
pub(crate) struct Rendered<'a> {
    renderer: Renderer<'a>,
    messages: Vec<minijinja::Value>,
    pub text: String,
}

/// A template with all its variables but the messages.
#[derive(Clone)]
struct Renderer<'a> {
    template: Template<'a, 'a>,
    variables: minijinja::Value,
    trailing_header: &'a str,
}

impl ChatTemplate {
    /// Without a date, there is no `strftime_now`.
    fn new(special_tokens: Map<String, Value>, date: Option<DateTime>) -> Self {
        let mut environment = python::environment(date);
        environment.set_fuel(Some(FUEL));
        Self {
            environment,
            special_tokens,
            trailing_header: String::new(),
        }
    }

    fn add(&mut self, name: &'static str, source: &str) -> Result<(), minijinja::Error> {
        let source = source.trim_start_matches('\u{feff}');
        // Jinja reads every kind of line end as `\n`.
        let mut source = source.replace("\r\n", "\n").replace('\r', "\n");
        // transformers marks replies with these tags. Here they are found without them.
        for (tag, inert) in [("generation", "if true"), ("endgeneration", "endif")] {
            for open in ["{%", "{% ", "{%-", "{%- "] {
                for close in ["%}", " %}", "-%}", " -%}"] {
                    let marked = format!("{open}{tag}{close}");
                    source = source.replace(&marked, &format!("{open} {inert} {close}"));
                }
            }
        }
        self.environment.add_template_owned(name, source)
    }

    /// Whether the source of either template has this word.
    pub fn mentions(&self, word: &str) -> bool {
        let mut templates = self.environment.templates();
        templates.any(|(_, template)| template.source().contains(word))
    }

    /// With `prompts`, the text ends where a reply would begin.
    pub fn render(
        &self,
        conversation: &Conversation,
        prompts: bool,
    ) -> Result<Rendered<'_>, String> {
        let renderer = self.renderer(conversation)?;
        let render = |messages: &[Value]| {
            let messages: Vec<_> = messages.iter().map(values::message).collect();
            Ok(Rendered {
                text: renderer.render(&messages, prompts)?,
                renderer: renderer.clone(),
                messages,
            })
        };
        if conversation.messages.iter().all(|m| calls(m).is_empty()) {
            return render(&conversation.messages);
        }
        if !renderer.template.source().contains("tool_calls") {
            return Err("the model's chat template has no place for `tool_calls`".into());
        }
        let mut all_calls = conversation.messages.iter().flat_map(calls);
        if all_calls.any(|call| !call["function"]["name"].is_string()) {
            return Err("a tool call has no `name`".into());
        }
        // A few templates, such as DeepSeek's, take arguments only as a string.
        render(&conversation.messages).or_else(|error: String| {
            render(&with_arguments_as_text(&conversation.messages)).map_err(|_| error)
        })
    }

    fn renderer(&self, conversation: &Conversation) -> Result<Renderer<'_>, String> {
        let named = |name| self.environment.get_template(name).ok();
        let for_tools = named(TOOL_USE).filter(|_| !conversation.tools.is_null());
        let missing = || format!("none of the model's chat templates is named `{DEFAULT}`");
        let template = for_tools.or(named(DEFAULT)).ok_or_else(missing)?;
        let mut variables = self.special_tokens.clone();
        variables.insert("documents".into(), Value::Null);
        variables.extend(conversation.variables.clone());
        variables.insert("tools".into(), conversation.tools.clone());
        Ok(Renderer {
            template,
            variables: values::of(&Value::Object(variables)),
            trailing_header: &self.trailing_header,
        })
    }
}

impl Renderer<'_> {
    fn render(&self, messages: &[minijinja::Value], prompts: bool) -> Result<String, String> {
        let context = context! {
            messages => minijinja::Value::from(messages.to_vec()),
            add_generation_prompt => prompts,
            ..self.variables.clone()
        };
        let mut text = Limited(Vec::new());
        match self.template.render_captured_to(context, &mut text) {
            Ok(_) => {
                let mut text = String::from_utf8(text.0).expect("a template writes text");
                if !prompts && text.ends_with(self.trailing_header) {
                    text.truncate(text.len() - self.trailing_header.len());
                }
                Ok(text)
            }
            Err(error) if error.kind() == minijinja::ErrorKind::WriteFailure => {
                Err(format!("the model's chat template fails: {TOO_MUCH_TEXT}"))
            }
            Err(error) => Err(format!("the model's chat template refuses it: {error}")),
        }
    }
}

struct Limited(Vec<u8>);

impl io::Write for Limited {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_TEXT_BYTES {
            return Err(io::Error::other(TOO_MUCH_TEXT));
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn calls(message: &Value) -> &[Value] {
    message["tool_calls"].as_array().map_or(&[], Vec::as_slice)
}

/// The `function` of each tool call.
fn functions_mut(message: &mut Value) -> impl Iterator<Item = &mut Value> {
    let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut);
    let calls = calls.into_iter().flatten();
    calls.filter_map(|call| call.get_mut("function"))
}

fn with_arguments_as_text(messages: &[Value]) -> Vec<Value> {
    let mut messages = messages.to_vec();
    for function in messages.iter_mut().flat_map(functions_mut) {
        if let Some(arguments) = function.get_mut("arguments").filter(|a| !a.is_string())
            && let Ok(text) = python::dumps(&values::of(arguments))
        {
            *arguments = json!(text);
        }
    }
    messages
}

#[cfg(test)]
impl ChatTemplate {
    fn of(source: &str) -> Self {
        let tokens = Map::from_iter([("eos_token".to_owned(), json!("</s>"))]);
        let mut template = Self::new(tokens, Some(jiff::civil::datetime(2024, 7, 6, 9, 5, 0, 0)));
        template.add(DEFAULT, source).unwrap();
        template
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(source: &str, messages: Vec<Value>) -> Result<String, String> {
        let conversation = Conversation {
            messages,
            ..Conversation::default()
        };
        Ok(ChatTemplate::of(source).render(&conversation, false)?.text)
    }

    #[test]
    fn line_ends_change_nothing() {
        assert_eq!(render("a\nb\r\nc\rd", vec![]).unwrap(), "a\nb\nc\nd");
    }

    #[test]
    fn a_template_that_refuses_says_why() {
        let error = render("{{ raise_exception('no system role') }}", vec![]).unwrap_err();
        assert!(error.contains("no system role"), "{error}");
    }

    #[test]
    fn a_template_that_writes_without_end_is_stopped() {
        let each = |body: &str| format!("{{% for i in range(99999) %}}{body}{{% endfor %}}");
        let (literal, computed) = (each(&"x".repeat(1 << 16)), each("{{ 'x' * 99999 }}"));
        let captured = format!("{{% set all %}}{computed}{{% endset %}}");
        for source in [literal, computed, captured] {
            let error = render(&source, vec![]).unwrap_err();
            assert!(error.contains(TOO_MUCH_TEXT), "{error}");
        }
    }

    #[test]
    fn a_template_that_joins_arguments_as_strings_gets_strings() {
        let call = json!({"function": {"name": "f", "arguments": {"a": [1, 2]}}});
        let source = "{{ 'json ' + messages[0].tool_calls[0].function.arguments }}";
        let text = render(source, vec![json!({"tool_calls": [call]})]);
        assert_eq!(text.unwrap(), r#"json {"a": [1, 2]}"#);
    }
}
