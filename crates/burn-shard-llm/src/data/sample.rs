//! What a record's fields mean.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::{
    fields::{Fields, field_name, flag, integer},
    message::{self, turn},
    remarks::{Remark, Remarks},
    row_format::{MASKS, RowFormat},
    suggestion,
};
use crate::{Setting, hf::Conversation, rows::IGNORED};

/// Other ways to mark the sequences in a packed row.
const OTHER_BOUNDS: [&str; 4] = ["cu_seqlens", "sequence_ids", "segment_ids", "document_ids"];
const RATINGS: [&str; 2] = ["kto_tag", "label"];
const WEIGHTS: [&str; 3] = ["weight", "sample_weight", "loss_weight"];

pub(super) enum Sample {
    Tokens {
        ids: Vec<i64>,
        labels: Vec<i64>,
        /// Where each of the sequences begins that are packed into it.
        starts: Vec<usize>,
    },
    Text(String),
    Chat(Chat),
    /// A row that says that it is not to be learnt.
    Unwanted,
}

pub(super) struct Chat {
    pub conversation: Conversation,
    /// How many of the first messages are only context.
    pub prompt_len: usize,
    /// The two strings, if it was a plain prompt and completion.
    pub plain: Option<[String; 2]>,
}

pub(super) fn parse(
    fields: Map<String, Value>,
    wanted: Option<RowFormat>,
    remarks: &mut Remarks,
) -> Result<Sample, String> {
    let mut row = Fields::new(fields)?;
    let format = recognise(&row.0, wanted)?;
    // Beside a text, a label is its class.
    let has_reply = ![RowFormat::Tokens, RowFormat::Text].contains(&format);
    let rating = if has_reply { rating(&mut row) } else { None };
    if let (Some((name, _)), None) = (rating, wanted) {
        return Err(format!(
            "it is preference data, whose `{name}` rejects some replies: train on the others with \
             {} {format}, or rename that field if it is no rating",
            Setting::DataFormat
        ));
    }
    let is_unwanted = !has_weight(&mut row)? || rating.is_some_and(|(_, is_good)| !is_good);
    remarks.note(Remark::Unwanted, is_unwanted);
    let sample = match format {
        _ if is_unwanted => return Ok(Sample::Unwanted),
        RowFormat::Tokens => tokens(&mut row)?,
        RowFormat::Text => Sample::Text(row.text("text")?),
        format => chat(&mut row, format)?,
    };
    for (name, _) in row.into_rest() {
        remarks.note_unused(name);
    }
    Ok(sample)
}

fn recognise(row: &Map<String, Value>, wanted: Option<RowFormat>) -> Result<RowFormat, String> {
    let has = |name: &str| row.get(name).is_some_and(|value| !value.is_null());
    let mut found: Vec<_> = RowFormat::matching(has).collect();
    if found.is_empty() || wanted.is_some() {
        // An empty cell, which leaves the row without a target.
        found = RowFormat::matching(|name| row.contains_key(name)).collect();
    }
    let fields = Vec::from_iter(row.keys());
    match (wanted, &found[..]) {
        (Some(wanted), _) if found.contains(&wanted) => Ok(wanted),
        (Some(wanted), _) => Err(format!(
            "it is not a row of the format `{wanted}`: its fields are {fields:?}; name its columns \
             with {} FIELD=NAME",
            Setting::Columns
        )),
        _ if has("chosen") && has("rejected") => {
            Err("it is preference data, which has replies that must not be learnt".into())
        }
        // Tokens were made from whatever else the row has.
        (_, [only] | [only @ RowFormat::Tokens, ..]) => Ok(*only),
        (_, [first, second, ..]) => Err(format!(
            "it is ambiguous, with the fields of both `{first}` and `{second}` rows: choose with {}",
            Setting::DataFormat
        )),
        (_, []) => Err(format!(
            "a row needs `text`, `prompt` and `completion`, `instruction` and `output`, `messages`, \
             `conversations` or `input_ids`, but this has {fields:?}: {}",
            suggestion::advice(row)
        )),
    }
}

/// The field that says yes or no to the row's reply, and what it says.
fn rating(row: &mut Fields) -> Option<(&'static str, bool)> {
    let read = |name: &'static str| {
        let value = row.0.get(name)?;
        let word = value
            .as_str()
            .map_or_else(|| value.to_string(), |text| text.trim().to_lowercase());
        match word.as_str() {
            "-1" | "rejected" | "undesirable" => Some((name, false)),
            "chosen" | "accepted" | "desirable" => Some((name, true)),
            _ => Some((name, flag(name, value).ok()?)),
        }
    };
    let (name, is_good) = RATINGS.into_iter().find_map(read)?;
    row.take(name);
    Some((name, is_good))
}

/// Whether the row's weight is other than 0.
fn has_weight(row: &mut Fields) -> Result<bool, String> {
    let mut has_weight = true;
    for name in WEIGHTS {
        let Some(value) = row.0.get(name) else {
            continue;
        };
        let is_number = |text: &str| text.trim().parse::<f64>().is_ok();
        match flag(name, value) {
            Ok(flag) => has_weight &= flag,
            Err(problem) if value.is_number() || value.as_str().is_some_and(is_number) => {
                return Err(format!(
                    "{problem}, and rows cannot be weighted: rename that field to ignore it"
                ));
            }
            Err(_) => continue,
        }
        row.take(name);
    }
    Ok(has_weight)
}

fn tokens(row: &mut Fields) -> Result<Sample, String> {
    let mut ids = row.list_of("input_ids", integer)?.unwrap_or_default();
    let labels = beside_ids(row, "labels", ids.len(), integer)?;
    let mut labels = labels.unwrap_or_else(|| ids.clone());
    for name in MASKS {
        if let Some(mask) = beside_ids(row, name, ids.len(), flag)? {
            for (label, _) in labels.iter_mut().zip(mask).filter(|(_, is_kept)| !is_kept) {
                *label = IGNORED.into();
            }
        }
    }
    let seen = beside_ids(row, "attention_mask", ids.len(), flag)?.unwrap_or_default();
    let first_hidden = seen.iter().position(|is_seen| !is_seen);
    let len = first_hidden.unwrap_or(ids.len());
    if seen.iter().skip(len).any(|is_seen| *is_seen) {
        return Err("`attention_mask` may hide only padding on the right".into());
    }
    let starts = sequence_starts(row, ids.len(), len)?;
    ids.truncate(len);
    labels.truncate(len);
    Ok(Sample::Tokens {
        ids,
        labels,
        starts,
    })
}

/// Returns where each packed sequence begins in a row of `ids` tokens, the first `seen` of them real.
fn sequence_starts(row: &mut Fields, ids: usize, seen: usize) -> Result<Vec<usize>, String> {
    if let Some(name) = OTHER_BOUNDS.iter().find(|name| row.take(name).is_some()) {
        return Err(format!(
            "`{name}` is not supported: mark packed sequences by `position_ids` that restart"
        ));
    }
    let mut starts = BTreeSet::from([0]);
    let positions = beside_ids(row, "position_ids", ids, integer)?.unwrap_or_default();
    let mut next = 0;
    for (index, position) in positions.into_iter().take(seen).enumerate() {
        if position == 0 {
            starts.insert(index);
        } else if position != next {
            return Err(format!(
                "`position_ids` must count up from 0 in each sequence, but has {position} in place of {next}"
            ));
        }
        next = position + 1;
    }
    if let Some(lengths) = row.list_of("seq_lengths", integer)? {
        let mut end = 0usize;
        for len in lengths {
            starts.extend((end < seen).then_some(end));
            end = end.saturating_add(len.try_into().unwrap_or(usize::MAX));
        }
        if !(seen..=ids).contains(&end) {
            return Err(format!(
                "there are {ids} `input_ids`, but `seq_lengths` does not add up to that"
            ));
        }
    }
    Ok(starts.into_iter().collect())
}

fn beside_ids<T>(
    row: &mut Fields,
    name: &str,
    ids: usize,
    convert: fn(&str, &Value) -> Result<T, String>,
) -> Result<Option<Vec<T>>, String> {
    match row.list_of(name, convert)? {
        Some(list) if list.len() != ids => Err(format!(
            "there are {ids} `input_ids`, but `{name}` has {}",
            list.len()
        )),
        list => Ok(list),
    }
}

fn chat(row: &mut Fields, format: RowFormat) -> Result<Sample, String> {
    let mut messages = Vec::new();
    let mut plain = Vec::new();
    let mut prompt_len = 0;
    match format {
        RowFormat::Completion => {
            for (name, role) in [("prompt", "user"), ("completion", "assistant")] {
                // The second time round, these are the prompt's.
                prompt_len = messages.len();
                if holds_messages(row, name)? {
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
            let mut parts = vec![row.text("instruction")?, row.text("input")?];
            parts.retain(|part| !part.is_empty());
            messages.push(turn("user", &parts.join("\n")));
            messages.push(turn("assistant", &row.text("output")?));
        }
        RowFormat::ShareGpt => messages = listed(row, "conversations")?,
        _ => messages = listed(row, "messages")?,
    }
    let system = row.text("system")?;
    if !system.is_empty() && messages.first() != Some(&turn("system", &system)) {
        if messages.first().is_some_and(|own| own["role"] == "system") {
            return Err(
                "it is ambiguous: `system` and the first message are different system prompts"
                    .into(),
            );
        }
        messages.insert(0, turn("system", &system));
        prompt_len += 1;
        plain.clear();
    }

    let mut tools = message::tools(row.take("tools"), format == RowFormat::ShareGpt)?;
    tools.extend(message::tools(row.take("functions"), true)?);
    let variables = template_variables(row)?;
    let conversation = Conversation {
        messages,
        tools: json!((!tools.is_empty()).then_some(tools)),
        variables,
    };
    Ok(Sample::Chat(Chat {
        conversation,
        prompt_len,
        plain: plain.try_into().ok(),
    }))
}

fn template_variables(row: &mut Fields) -> Result<Map<String, Value>, String> {
    const NAME: &str = "chat_template_kwargs";
    let mut variables = match row.take(NAME) {
        None => Map::new(),
        Some(Value::Object(variables)) => variables,
        Some(Value::String(text)) if let Ok(variables) = serde_json::from_str(&text) => variables,
        Some(_) => return Err(format!("`{NAME}` is not an object")),
    };
    variables.retain(|_, value| !value.is_null());
    Ok(variables)
}

/// Whether a field is a list of messages, or the JSON of one, as in a table's cell.
fn holds_messages(row: &Fields, name: &str) -> Result<bool, String> {
    let text = match row.0.get(name) {
        Some(Value::String(text)) if text.trim_start().starts_with('[') => text,
        other => return Ok(other.is_some_and(Value::is_array)),
    };
    let is_message = |item: &Map<String, Value>| {
        let has = |names: &[&str]| item.keys().any(|key| names.contains(&&*field_name(key)));
        has(&["role", "from"]) && has(&["content", "value", "tool_calls", "function_call"])
    };
    if let Ok(items) = serde_json::from_str::<Vec<Map<String, Value>>>(text) {
        return Ok(items.iter().any(is_message));
    }
    // pandas writes Python's spelling of a list.
    let letters = text.chars().filter(|c| !c.is_whitespace());
    let start = String::from_iter(letters.take(16)).replace('"', "'");
    if start.starts_with("[{'role':") || start.starts_with("[{'content':") {
        return Err(format!(
            "`{name}` looks like a list of messages, but is not JSON"
        ));
    }
    Ok(false)
}

fn listed(row: &mut Fields, name: &str) -> Result<Vec<Value>, String> {
    let numbered = |(item, number)| {
        message::parse(item).map_err(|problem| format!("message {number} of `{name}`: {problem}"))
    };
    let items = row.list(name)?.unwrap_or_default();
    items.into_iter().zip(1..).map(numbered).collect()
}
