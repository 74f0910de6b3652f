//! Messages, tool calls and tools, from any spelling to the one that templates expect.

use serde_json::{Value, json};

use super::fields::{Fields, field_name, flag, text};
use crate::hf::REASONING_FIELDS;

/// Fields that say whether a message is learnt, each with the value that says yes.
const LEARNING_FLAGS: [(&str, bool); 5] = [
    ("weight", true),
    ("train", true),
    ("training", true),
    ("loss", true),
    ("masked", false),
];

/// The fields of a message that mean something to us. Others are the template's affair.
pub(super) fn is_known_field(name: &str) -> bool {
    ["role", "content", "tool_calls", "tool_call_id"].contains(&name)
        || REASONING_FIELDS.contains(&name)
        || LEARNING_FLAGS.iter().any(|(flag, _)| *flag == name)
}

pub(super) fn turn(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

pub(super) fn parse(item: Value) -> Result<Value, String> {
    let Value::Object(object) = item else {
        return Err("it is not an object".into());
    };
    let mut fields = Fields::new(object)?;
    let role = fields.take("role").or_else(|| fields.take("from"));
    let spelling = field_name(&text("role", role.ok_or("it has no `role` or `from`")?)?);
    let is_call = ["function_call", "tool_call"].contains(&spelling.as_str());
    let role = match spelling.as_str() {
        _ if is_call => "assistant",
        "user" | "human" => "user",
        "assistant" | "gpt" | "model" | "bot" => "assistant",
        "tool" | "observation" | "function" | "tool_response" => "tool",
        "system" => "system",
        "developer" => "developer",
        other => {
            return Err(format!(
                "the role `{other}` is not system, user, assistant or tool"
            ));
        }
    };
    if fields.take("train_detail").is_some() {
        return Err("`train_detail` is not supported: give `input_ids` and `labels`".into());
    }

    let mut content = fields.take("content").or_else(|| fields.take("value"));
    let in_content = content.take_if(|_| is_call);
    let mut calls = Vec::new();
    for listed in [
        in_content,
        fields.take("tool_calls"),
        fields.take("function_call"),
    ] {
        for call in items(listed).map_err(|problem| format!("a tool call {problem}"))? {
            calls.push(tool_call(call)?);
        }
    }
    let content = match content {
        Some(Value::Array(parts)) => {
            let part = |part: &Value| part.as_str().or(part["text"].as_str()).map(str::to_owned);
            let parts: Option<String> = parts.iter().map(part).collect();
            parts.ok_or("a part of its content is not text")?
        }
        Some(content) => text("content", content)?,
        None if !calls.is_empty() => String::new(),
        None => return Err("it has no `content` or `value`".into()),
    };

    let mut message = turn(role, &content);
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    for (name, value) in fields.into_rest().filter(|(_, value)| *value != json!([])) {
        message[name] = value;
    }
    asks_to_be_learnt(&message)?;
    Ok(message)
}

/// What a message says about being learnt, if anything. One no is enough.
pub(super) fn asks_to_be_learnt(message: &Value) -> Result<Option<bool>, String> {
    let mut wish = None;
    for (name, yes) in LEARNING_FLAGS {
        if let Some(value) = message.get(name) {
            wish = Some(flag(name, value)? == yes && wish != Some(false));
        }
    }
    Ok(wish)
}

/// A value that may have been saved as its JSON, even twice.
fn unquoted(mut value: Value) -> Result<Value, String> {
    while let Value::String(text) = &value {
        value = match text.trim() {
            "" => Value::Null,
            text => serde_json::from_str(text).map_err(|error| format!("is not JSON: {error}"))?,
        };
    }
    Ok(value)
}

/// The objects in a list, or a lone one.
fn items(listed: Option<Value>) -> Result<Vec<Value>, String> {
    let items = match unquoted(listed.unwrap_or_default())? {
        Value::Null => Vec::new(),
        Value::Array(items) => items,
        only => vec![only],
    };
    let object = |item| match unquoted(item)? {
        Value::Object(mut fields) => {
            fields.retain(|_, value| !value.is_null());
            Ok(Value::Object(fields))
        }
        _ => Err("is not an object".to_owned()),
    };
    items.into_iter().map(object).collect()
}

/// As `{"type": "function", "function": {"name": …, "arguments": {…}}}`, beside any `id`.
fn tool_call(mut call: Value) -> Result<Value, String> {
    if call.get("function").is_none() {
        let mut fields = call.as_object().cloned().unwrap_or_default();
        let mut function = json!({"name": fields.shift_remove("name")});
        let mut spellings = ["arguments", "parameters", "args", "input"].into_iter();
        function["arguments"] = json!(spellings.find_map(|name| fields.shift_remove(name)));
        fields.insert("type".into(), json!("function"));
        fields.insert("function".into(), function);
        call = Value::Object(fields);
    }
    let function = &mut call["function"];
    *function = unquoted(function.take())
        .ok()
        .filter(Value::is_object)
        .ok_or("the `function` of a tool call is not an object")?;
    let arguments = &mut function["arguments"];
    let is_meant_as_json = |text: &str| text.trim_start().starts_with(['{', '[']);
    match unquoted(arguments.clone()) {
        Ok(Value::Null) => *arguments = json!({}),
        Ok(parsed @ (Value::Object(_) | Value::Array(_))) => *arguments = parsed,
        Err(problem) if arguments.as_str().is_some_and(is_meant_as_json) => {
            return Err(format!("`arguments` {problem}"));
        }
        // Such as the code for an interpreter.
        _ => {}
    }
    if has_rounded_integer(arguments) {
        return Err("`arguments` has an integer of more than 64 bits: write it as a string".into());
    }
    Ok(call)
}

fn has_rounded_integer(value: &Value) -> bool {
    match value {
        Value::Number(own) if own.is_f64() => own.as_f64().map(f64::abs) >= Some(i64::MAX as f64),
        Value::Array(items) => items.iter().any(has_rounded_integer),
        Value::Object(fields) => fields.values().any(has_rounded_integer),
        _ => false,
    }
}

/// With `are_functions`, each is a tool's `function` unless it has one.
pub(super) fn tools(listed: Option<Value>, are_functions: bool) -> Result<Vec<Value>, String> {
    let mut tools = items(listed).map_err(|problem| format!("a tool {problem}"))?;
    for tool in &mut tools {
        if are_functions && tool.get("function").is_none() {
            *tool = json!({"type": "function", "function": tool.take()});
        }
        if let Some(parameters) = tool.pointer_mut("/function/parameters") {
            if let Ok(schema @ Value::Object(_)) = unquoted(parameters.clone()) {
                *parameters = schema;
            }
            // A table gives each tool the parameters of all.
            if let Some(Value::Object(properties)) = parameters.get_mut("properties") {
                properties.retain(|_, schema| !schema.is_null());
            }
        }
    }
    Ok(tools)
}
