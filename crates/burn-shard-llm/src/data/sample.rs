//! What a record's fields mean.

use serde_json::{Map, Value, json};

use crate::{hf::Conversation, names::named};

/// A kind of row. Each row's is recognised by its fields, unless it has those of several.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RowFormat {
    /// `input_ids`, and optionally `labels` and `attention_mask`.
    Tokens,
    /// `text`.
    Text,
    /// `prompt` and `completion`, each a string or a list of messages.
    Completion,
    /// `instruction` and `output`, and optionally `input`, `system` and `history`.
    Alpaca,
    /// `conversations`, a list of `from` and `value`.
    ShareGpt,
    /// `messages`, a list of `role` and `content`.
    Messages,
}

named!(RowFormat {
    Tokens = "tokens",
    Text = "text",
    Completion = "completion",
    Alpaca = "alpaca",
    ShareGpt = "sharegpt",
    Messages = "messages",
});

const REQUIRED: [(RowFormat, &[&str]); 6] = [
    (RowFormat::Tokens, &["input_ids"]),
    (RowFormat::Text, &["text"]),
    (RowFormat::Completion, &["prompt", "completion"]),
    (RowFormat::Alpaca, &["instruction", "output"]),
    (RowFormat::ShareGpt, &["conversations"]),
    (RowFormat::Messages, &["messages"]),
];

impl RowFormat {
    /// The kinds of which a row has all the required fields.
    pub(super) fn matching(has: impl Fn(&str) -> bool) -> impl Iterator<Item = Self> {
        let kinds = REQUIRED
            .into_iter()
            .filter(move |(_, fields)| fields.iter().all(|field| has(field)));
        kinds.map(|(kind, _)| kind)
    }
}

pub(super) enum Sample {
    Tokens {
        ids: Vec<i64>,
        labels: Vec<i64>,
    },
    Text(String),
    /// With the two strings, if it was a plain prompt and completion.
    Chat(Conversation, Option<[String; 2]>),
}

/// A field's name without its letter case and its spacing.
pub(super) fn field_name(name: &str) -> String {
    name.trim_start_matches('\u{feff}')
        .trim()
        .to_lowercase()
        .replace([' ', '-'], "_")
}

/// An object with such names. Tables fill the fields that a row lacks with nulls.
struct Fields(Map<String, Value>);

impl Fields {
    fn new(object: Map<String, Value>) -> Result<Self, String> {
        let mut fields = Map::new();
        for (name, value) in object {
            if fields.insert(field_name(&name), value).is_some() {
                return Err(format!(
                    "it has the field `{}` twice, in different spellings",
                    field_name(&name)
                ));
            }
        }
        Ok(Self(fields))
    }

    fn take(&mut self, name: &str) -> Option<Value> {
        self.0.shift_remove(name).filter(|value| !value.is_null())
    }

    fn text(&mut self, name: &str) -> Result<String, String> {
        self.take(name)
            .map_or(Ok(String::new()), |value| text(name, value))
    }

    fn list(&mut self, name: &str) -> Result<Option<Vec<Value>>, String> {
        match self.take(name) {
            None => Ok(None),
            Some(Value::Array(items)) => Ok(Some(items)),
            Some(Value::String(text)) if text.trim().is_empty() => Ok(None),
            // Tables often keep a list as its JSON.
            Some(Value::String(text)) if let Ok(items) = serde_json::from_str(&text) => {
                Ok(Some(items))
            }
            Some(_) => Err(format!("`{name}` is not a list")),
        }
    }

    fn integers(&mut self, name: &str) -> Result<Option<Vec<i64>>, String> {
        let integer = |value: &Value| {
            // Tables with missing values are often written with `7.0` for 7.
            let whole = || {
                value
                    .as_f64()
                    .filter(|n| n.fract() == 0.0)
                    .map(|n| n as i64)
            };
            value
                .as_i64()
                .or_else(whole)
                .ok_or_else(|| format!("`{name}` holds {value}, which is not a whole number"))
        };
        self.list(name)?
            .map(|list| list.iter().map(integer).collect())
            .transpose()
    }
}

/// The sample, and the names of the fields that it does not use.
pub(super) fn parse(
    fields: Map<String, Value>,
    format: Option<RowFormat>,
) -> Result<(Sample, Vec<String>), String> {
    let mut row = Fields::new(fields)?;
    let sample = match recognise(&row.0, format)? {
        RowFormat::Tokens => tokens(&mut row)?,
        RowFormat::Text => Sample::Text(row.text("text")?),
        format => chat(&mut row, format)?,
    };
    let unused = row.0.into_iter().filter(|(_, value)| !value.is_null());
    Ok((sample, unused.map(|(name, _)| name).collect()))
}

fn recognise(row: &Map<String, Value>, wanted: Option<RowFormat>) -> Result<RowFormat, String> {
    let has = |name: &str| row.get(name).is_some_and(|value| !value.is_null());
    let mut found: Vec<_> = RowFormat::matching(has).collect();
    if found.is_empty() || wanted.is_some() {
        // An empty cell, which leaves the row without a target.
        found = RowFormat::matching(|name| row.contains_key(name)).collect();
    }
    let is_rated =
        has("kto_tag") || row.get("label").is_some_and(Value::is_boolean) && has("completion");
    let fields = Vec::from_iter(row.keys());
    match (wanted, &found[..]) {
        (Some(wanted), _) if found.contains(&wanted) => Ok(wanted),
        (Some(wanted), _) => Err(format!(
            "it is not a row of the format `{wanted}`: its fields are {fields:?}"
        )),
        _ if is_rated || has("chosen") && has("rejected") => {
            Err("it is preference data, which has replies that must not be learnt".into())
        }
        // Tokens were made from whatever else the row has.
        (_, [only] | [only @ RowFormat::Tokens, ..]) => Ok(*only),
        (_, [first, second, ..]) => Err(format!(
            "it is ambiguous, with the fields of both `{first}` and `{second}` rows: choose with --data-format"
        )),
        (_, []) => Err(format!(
            "a row needs `text`, `prompt` and `completion`, `instruction` and `output`, `messages`, \
             `conversations` or `input_ids`, but this has {fields:?}"
        )),
    }
}

fn tokens(row: &mut Fields) -> Result<Sample, String> {
    let mut ids = row.integers("input_ids")?.unwrap_or_default();
    let mut beside_ids = |name| match row.integers(name)? {
        Some(list) if list.len() != ids.len() => Err(format!(
            "there are {} `input_ids`, but `{name}` has {}",
            ids.len(),
            list.len()
        )),
        list => Ok(list),
    };
    let (labels, mask) = (
        beside_ids("labels")?,
        beside_ids("attention_mask")?.unwrap_or_default(),
    );
    let len = mask.iter().position(|seen| *seen == 0).unwrap_or(ids.len());
    if mask.iter().skip(len).any(|seen| *seen != 0) {
        return Err("`attention_mask` may hide only padding on the right".into());
    }
    let mut labels = labels.unwrap_or_else(|| ids.clone());
    ids.truncate(len);
    labels.truncate(len);
    Ok(Sample::Tokens { ids, labels })
}

fn chat(row: &mut Fields, format: RowFormat) -> Result<Sample, String> {
    let turn = |role: &str, content: &str| json!({"role": role, "content": content});
    let (mut messages, mut plain) = (Vec::new(), Vec::new());
    match format {
        RowFormat::Completion => {
            for (name, role) in [("prompt", "user"), ("completion", "assistant")] {
                if row.0.get(name).is_some_and(Value::is_array) {
                    messages.extend(listed(row, name)?);
                } else {
                    plain.push(row.text(name)?);
                    messages.push(turn(role, &plain[plain.len() - 1]));
                }
            }
        }
        RowFormat::Alpaca => {
            for pair in row.list("history")?.unwrap_or_default() {
                let [question, reply]: [String; 2] = serde_json::from_value(pair)
                    .map_err(|_| "`history` is not a list of pairs of strings")?;
                messages.extend([turn("user", &question), turn("assistant", &reply)]);
            }
            let parts = [row.text("instruction")?, row.text("input")?]
                .into_iter()
                .filter(|part| !part.is_empty());
            messages.push(turn("user", &parts.collect::<Vec<_>>().join("\n")));
            messages.push(turn("assistant", &row.text("output")?));
        }
        RowFormat::ShareGpt => messages = listed(row, "conversations")?,
        _ => messages = listed(row, "messages")?,
    }
    let system = row.text("system")?;
    if !system.is_empty() && messages.first() != Some(&turn("system", &system)) {
        if messages
            .first()
            .is_some_and(|first| first["role"] == "system")
        {
            return Err(
                "it is ambiguous: `system` and the first message are different system prompts"
                    .into(),
            );
        }
        messages.insert(0, turn("system", &system));
        plain.clear();
    }
    // An empty reply would teach the model to say nothing.
    for message in messages
        .iter_mut()
        .filter(|m| m["content"] == "" && m.get("tool_calls").is_none())
    {
        message["weight"] = json!(0);
    }
    let tools = json!(row.list("tools")?.filter(|tools| !tools.is_empty()));
    Ok(Sample::Chat(
        Conversation { messages, tools },
        plain.try_into().ok(),
    ))
}

fn listed(row: &mut Fields, name: &str) -> Result<Vec<Value>, String> {
    let numbered = |(item, number)| {
        message(item).map_err(|problem| format!("message {number} of `{name}`: {problem}"))
    };
    row.list(name)?
        .unwrap_or_default()
        .into_iter()
        .zip(1..)
        .map(numbered)
        .collect()
}

/// A message in either spelling, as templates expect it. Fields such as `tool_calls` pass through.
fn message(item: Value) -> Result<Value, String> {
    let Value::Object(object) = item else {
        return Err("it is not an object".into());
    };
    let mut fields = Fields::new(object)?;
    let role = fields
        .take("role")
        .or_else(|| fields.take("from"))
        .ok_or("it has no `role` or `from`")?;
    let role = match field_name(&text("role", role)?).as_str() {
        "user" | "human" => "user",
        "assistant" | "gpt" | "model" | "bot" | "function_call" => "assistant",
        "tool" | "observation" | "function" => "tool",
        "system" => "system",
        "developer" => "developer",
        other => {
            return Err(format!(
                "the role `{other}` is not system, user, assistant or tool"
            ));
        }
    };
    fields
        .0
        .retain(|_, value| !value.is_null() && *value != json!([]));
    let content = match fields.take("content").or_else(|| fields.take("value")) {
        Some(Value::Array(parts)) => {
            let part = |part: &Value| part.as_str().or(part["text"].as_str()).map(str::to_owned);
            parts
                .iter()
                .map(part)
                .collect::<Option<String>>()
                .ok_or("a part of its content is not text")?
        }
        Some(content) => text("content", content)?,
        None if fields.0.contains_key("tool_calls") => String::new(),
        None => return Err("it has no `content` or `value`".into()),
    };
    let own = [
        ("role".to_owned(), json!(role)),
        ("content".to_owned(), json!(content)),
    ];
    Ok(Value::Object(own.into_iter().chain(fields.0).collect()))
}

fn text(name: &str, value: Value) -> Result<String, String> {
    match value {
        Value::String(text) => Ok(text),
        // A table turns an answer such as 42 into a number.
        Value::Number(number) => Ok(number.to_string()),
        _ => Err(format!("`{name}` is not a string")),
    }
}
