//! An object's fields, however their names and values are spelled.

use serde_json::{Map, Value};

/// A field's name without its letter case and its spacing.
pub(super) fn field_name(name: &str) -> String {
    name.trim_start_matches('\u{feff}')
        .trim()
        .to_lowercase()
        .replace([' ', '-'], "_")
}

/// An object whose keys went through [`field_name`]. Tables fill the fields that a row lacks with nulls.
pub(super) struct Fields(pub Map<String, Value>);

impl Fields {
    pub fn new(object: Map<String, Value>) -> Result<Self, String> {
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

    pub fn take(&mut self, name: &str) -> Option<Value> {
        self.0.shift_remove(name).filter(|value| !value.is_null())
    }

    pub fn text(&mut self, name: &str) -> Result<String, String> {
        self.take(name)
            .map_or(Ok(String::new()), |value| text(name, value))
    }

    pub fn list(&mut self, name: &str) -> Result<Option<Vec<Value>>, String> {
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

    pub fn list_of<T>(
        &mut self,
        name: &str,
        convert: fn(&str, &Value) -> Result<T, String>,
    ) -> Result<Option<Vec<T>>, String> {
        let convert = |list: Vec<Value>| list.iter().map(|item| convert(name, item)).collect();
        self.list(name)?.map(convert).transpose()
    }

    /// Returns the fields that were not taken, and are not null.
    pub fn into_rest(self) -> impl Iterator<Item = (String, Value)> {
        self.0.into_iter().filter(|(_, value)| !value.is_null())
    }
}

pub(super) fn text(name: &str, value: Value) -> Result<String, String> {
    match value {
        Value::String(text) => Ok(text),
        // A table turns an answer such as 42 into a number.
        Value::Number(number) => Ok(number.to_string()),
        _ => Err(format!("`{name}` is not a string")),
    }
}

pub(super) fn integer(name: &str, value: &Value) -> Result<i64, String> {
    // Tables with missing values are often written with `7.0` for 7.
    let whole = value.as_f64().filter(|number| number.fract() == 0.0);
    (value.as_i64().or(whole.map(|number| number as i64)))
        .ok_or_else(|| format!("`{name}` holds {value}, which is not a whole number"))
}

pub(super) fn flag(name: &str, value: &Value) -> Result<bool, String> {
    let unquote = |text: &str| text.trim().to_lowercase().parse::<Value>().ok();
    match value.as_str().and_then(unquote).as_ref().unwrap_or(value) {
        Value::Bool(flag) => Ok(*flag),
        number if number.as_f64() == Some(0.0) => Ok(false),
        number if number.as_f64() == Some(1.0) => Ok(true),
        _ => Err(format!(
            "`{name}` holds {value}, which is not 0, 1, true or false"
        )),
    }
}
