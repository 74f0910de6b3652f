//! Which columns of a refused row could stand for the fields that it lacks.

use serde_json::{Map, Value};

use super::row_format::is_known_field;
use crate::Setting;

/// Each begins with our own name, and goes on with those that datasets use, the likeliest first.
const PROMPTS: &[&str] = &[
    "prompt",
    "question",
    "query",
    "problem",
    "instruction",
    "input",
    "user",
    "source",
    "q",
];
const REPLIES: &[&str] = &[
    "completion",
    "response",
    "answer",
    "solution",
    "output",
    "reply",
    "assistant",
    "target",
    "summary",
    "a",
];
const CONTEXTS: &[&str] = &["input", "context"];
const CHATS: &[&str] = &["conversation", "chat", "dialog", "dialogue", "turns"];
const TEXTS: &[&str] = &[
    "content", "body", "document", "article", "story", "sentence", "code",
];
const IDS: &[&str] = &["tokens", "token_ids", "ids"];

/// Returns advice on how to name the columns. The row's names are [normalised](super::fields::field_name).
pub(super) fn advice(row: &Map<String, Value>) -> String {
    let setting = Setting::Columns;
    let found = by_name(row).or_else(|| by_value(row));
    let Some(columns) = found else {
        return format!(
            "name its columns with {setting}, such as {setting} text=NAME, or {setting} \
             prompt=NAME {setting} completion=NAME"
        );
    };
    let is_plain = |c: char| c.is_alphanumeric() || "_.".contains(c);
    let spell = |(field, name): (&str, &str)| match name.chars().all(is_plain) {
        true => format!("{setting} {field}={name}"),
        false => format!("{setting} '{field}={}'", name.replace('\'', r"'\''")),
    };
    let renamed = columns.into_iter().filter(|(field, name)| field != name);
    format!("try {}", renamed.map(spell).collect::<Vec<_>>().join(" "))
}

/// Fields, each with its column.
type Guess<'a> = Option<Vec<(&'static str, &'a str)>>;

pub(super) fn by_name(row: &Map<String, Value>) -> Guess<'static> {
    let first = |names: &[&'static str], fits: fn(&Value) -> bool| {
        let mut names = names.iter().copied();
        names.find(|name| row.get(*name).is_some_and(fits))
    };
    let is_text = |value: &Value| value.is_string() || value.is_number();
    let is_list = |value: &Value| value.is_array() || value == "";
    if let (Some(prompt), Some(reply)) = (first(PROMPTS, is_text), first(REPLIES, is_text)) {
        let Some(input) = first(CONTEXTS, is_text).filter(|input| *input != prompt) else {
            return Some(vec![("prompt", prompt), ("completion", reply)]);
        };
        let alpaca = [("instruction", prompt), ("input", input), ("output", reply)];
        return Some(alpaca.to_vec());
    }
    let chat = first(CHATS, is_list).map(|name| ("messages", name));
    let text = first(TEXTS, Value::is_string).map(|name| ("text", name));
    let ids = first(IDS, is_list).map(|name| ("input_ids", name));
    chat.or(text).or(ids).map(|only| vec![only])
}

fn by_value(row: &Map<String, Value>) -> Guess<'_> {
    let is_chat = |value: &Value| !value[0]["role"].is_null() || !value[0]["from"].is_null();
    if let Some((name, _)) = row.iter().find(|(_, value)| is_chat(value)) {
        return Some(vec![("messages", name)]);
    }
    let is_id = |name: &str| name.is_empty() || name == "id" || name.ends_with("_id");
    let texts = row
        .iter()
        .filter(|(name, value)| value.is_string() && !is_id(name));
    match texts.map(|(name, _)| name.as_str()).collect::<Vec<_>>()[..] {
        // Half of a pair is no text.
        [only] if !is_known_field(only) => Some(vec![("text", only)]),
        [reply, prompt] if reply == "completion" || prompt == "prompt" => {
            Some(vec![("prompt", prompt), ("completion", reply)])
        }
        [prompt, reply] => Some(vec![("prompt", prompt), ("completion", reply)]),
        _ => None,
    }
}
