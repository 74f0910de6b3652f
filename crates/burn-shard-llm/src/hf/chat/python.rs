//! What makes MiniJinja write the text that Jinja writes in transformers.

use std::fmt::Write;

use jiff::{
    civil::DateTime,
    fmt::strtime::{BrokenDownTime, Config, PosixCustom},
};
use minijinja::{
    Environment, Error, ErrorKind, Output, State, Value,
    value::{Kwargs, Rest, ValueKind, from_args},
};

use super::{MAX_TEXT_BYTES, TOO_MUCH_TEXT};

const MAX_DEPTH: usize = 256;

pub(super) fn environment(date: Option<DateTime>) -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_formatter(emit);
    environment.add_filter("string", text);
    environment.add_filter("tojson", to_json);
    let is_iterable = |value: &Value| !value.is_none() && value.try_iter().is_ok();
    environment.add_test("iterable", is_iterable);
    environment.add_test("sequence", is_iterable);
    environment.add_test("number", |value: &Value| {
        matches!(value.kind(), ValueKind::Number | ValueKind::Bool)
    });
    environment.add_function("raise_exception", |message: String| {
        Err::<String, _>(invalid(message))
    });
    if let Some(date) = date {
        environment.add_function("strftime_now", move |format: &str| {
            let config = Config::new().custom(PosixCustom::new()).lenient(true);
            let text = BrokenDownTime::from(date).to_string_with_config(&config, format);
            text.map_err(|error| invalid(error.to_string()))
        });
    }
    environment
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// Writes `{{ value }}`. It keeps a count, since what goes into a macro's result reaches no writer.
fn emit(output: &mut Output, state: &State, value: &Value) -> Result<(), Error> {
    let text = text(value)?;
    let text = text.as_str().unwrap_or_default();
    let before = state.get_temp("emitted").and_then(|count| count.as_usize());
    let emitted = before.unwrap_or(0) + text.len();
    if emitted > MAX_TEXT_BYTES {
        return Err(invalid(TOO_MUCH_TEXT));
    }
    state.set_temp("emitted", emitted.into());
    Ok(output.write_str(text)?)
}

/// Python's `str`.
pub(super) fn text(value: &Value) -> Result<Value, Error> {
    match value.kind() {
        ValueKind::String => Ok(value.clone()),
        ValueKind::Undefined => Ok("".into()),
        _ => {
            let style = Style {
                is_json: false,
                ..Style::default()
            };
            Ok(style.spell(value)?.into())
        }
    }
}

/// Python's `json.dumps`, but for `ensure_ascii`.
pub(super) fn dumps(value: &Value) -> Result<String, Error> {
    Style::default().spell(value)
}

/// transformers puts `json.dumps` in the place of Jinja's filter, with these four options in this order.
fn to_json(value: &Value, arguments: Rest<Value>) -> Result<String, Error> {
    let (positional, named): (&[Value], Kwargs) = from_args(&arguments)?;
    let option = |position: usize, name| {
        let named: Option<Value> = named.get(name)?;
        let value = named.or(positional.get(position).cloned());
        Ok::<_, Error>(value.filter(|value| !value.is_none()))
    };
    let mut style = Style {
        is_ascii: option(0, "ensure_ascii")?.is_some_and(|value| value.is_true()),
        sorts_keys: option(3, "sort_keys")?.is_some_and(|value| value.is_true()),
        ..Style::default()
    };
    if let Some(indent) = option(1, "indent")? {
        style.after_item = ",".into();
        style.indent = Some(match indent.as_str() {
            Some(text) => text.to_owned(),
            None => " ".repeat(i64::try_from(indent)?.clamp(0, 1 << 16) as usize),
        });
    }
    if let Some(separators) = option(2, "separators")? {
        let separators: Vec<_> = separators.try_iter()?.map(|s| s.to_string()).collect();
        [style.after_item, style.after_key] = separators
            .try_into()
            .map_err(|_| invalid("`tojson` takes two separators"))?;
    }
    named.assert_all_used()?;
    style.spell(value)
}

/// JSON, or else Python's `repr`.
struct Style {
    is_json: bool,
    is_ascii: bool,
    sorts_keys: bool,
    indent: Option<String>,
    after_item: String,
    after_key: String,
}

impl Default for Style {
    fn default() -> Self {
        Self {
            is_json: true,
            is_ascii: false,
            sorts_keys: false,
            indent: None,
            after_item: ", ".into(),
            after_key: ": ".into(),
        }
    }
}

impl Style {
    fn spell(&self, value: &Value) -> Result<String, Error> {
        let mut text = String::new();
        self.write(&mut text, value, 0)?;
        Ok(text)
    }

    fn write(&self, text: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            return Err(invalid("a value is nested too deeply"));
        } else if text.len() > MAX_TEXT_BYTES {
            return Err(invalid(TOO_MUCH_TEXT));
        }
        match value.kind() {
            ValueKind::Undefined if self.is_json => {
                return Err(invalid("an undefined value has no JSON"));
            }
            ValueKind::None if self.is_json => *text += "null",
            ValueKind::Bool if self.is_json => write!(text, "{}", value.is_true())?,
            ValueKind::Number if !value.is_integer() => *text += &float(value.clone().try_into()?),
            ValueKind::String => self.write_string(text, value.as_str().unwrap_or_default())?,
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => {
                self.write_items(text, value, depth)?;
            }
            _ => write!(text, "{value}")?,
        }
        Ok(())
    }

    fn write_items(&self, text: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        let break_line = |text: &mut String, depth| {
            if let Some(indent) = &self.indent {
                text.push('\n');
                text.extend(std::iter::repeat_n(indent.as_str(), depth));
            }
        };
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<_> = value.try_iter()?.collect();
        if is_map && self.sorts_keys {
            items.sort();
        }
        text.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                *text += &self.after_item;
            }
            break_line(text, depth + 1);
            if is_map && self.is_json && item.as_str().is_none() {
                self.write_string(text, &self.spell(item)?)?;
            } else {
                self.write(text, item, depth + 1)?;
            }
            if is_map {
                *text += &self.after_key;
                self.write(text, &value.get_item(item)?, depth + 1)?;
            }
        }
        if !items.is_empty() {
            break_line(text, depth);
        }
        text.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn write_string(&self, text: &mut String, string: &str) -> std::fmt::Result {
        let is_double = self.is_json || string.contains('\'') && !string.contains('"');
        let quote = if is_double { '"' } else { '\'' };
        text.push(quote);
        for c in string.chars() {
            let is_invisible = c.is_control() || c.is_whitespace() && c != ' ';
            match c {
                '\n' => *text += "\\n",
                '\r' => *text += "\\r",
                '\t' => *text += "\\t",
                '\u{8}' if self.is_json => *text += "\\b",
                '\u{c}' if self.is_json => *text += "\\f",
                _ if c == quote || c == '\\' => text.extend(['\\', c]),
                _ if self.is_json && (c < ' ' || self.is_ascii && c > '~') => {
                    for unit in c.encode_utf16(&mut [0; 2]) {
                        write!(text, "\\u{unit:04x}")?;
                    }
                }
                _ if self.is_json || !is_invisible => text.push(c),
                ..='\u{ff}' => write!(text, "\\x{:02x}", u32::from(c))?,
                _ => write!(text, "\\u{:04x}", u32::from(c))?,
            }
        }
        text.push(quote);
        Ok(())
    }
}

/// Rust and Python agree but for the exponent, which in Python has a sign and two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').map(|(m, e)| (m, e.parse::<i32>())) {
        Some((mantissa, Ok(exponent))) => format!("{mantissa}e{exponent:+03}"),
        _ => text,
    }
}
