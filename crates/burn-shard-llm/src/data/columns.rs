//! Our fields from columns of other names.

use std::{
    fmt,
    str::FromStr,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use serde_json::{Map, Value};

use super::{
    fields::{Fields, field_name},
    remarks::Remarks,
    row_format::is_known_field,
};
use crate::{Error, Setting};

/// Reads one of a row's fields from a column of another name. It is written as `FIELD=NAME`.
///
/// ```
/// # use burn_shard_llm::Column;
/// assert_eq!("prompt=question".parse::<Column>()?, Column::new("prompt", "question"));
/// # Ok::<(), burn_shard_llm::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    field: String,
    name: String,
}

impl Column {
    /// Reads `field` from the column `name`. Letter case and spacing make no difference to either.
    pub fn new(field: &str, name: &str) -> Self {
        Self {
            field: field_name(field),
            name: field_name(name),
        }
    }

    fn absence(&self) -> String {
        let setting = Setting::Columns;
        format!("{setting} {self} names a column that is not there")
    }
}

impl FromStr for Column {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let column = text
            .split_once('=')
            .map(|(field, name)| Self::new(field, name));
        let column = column.filter(|own| !own.field.is_empty() && !own.name.is_empty());
        column.ok_or_else(|| Error::parse(text, "is not FIELD=NAME, such as prompt=question"))
    }
}

impl fmt::Display for Column {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.field, self.name)
    }
}

/// Each column, and whether any record has had it.
#[derive(Default)]
pub(crate) struct Columns(Vec<(Column, AtomicBool)>);

impl Columns {
    /// `wanted` are an objective's fields, if it names any.
    pub fn new(columns: &[Column], wanted: &[&str]) -> Result<Self, Error> {
        let setting = Setting::Columns;
        let is_field = |name: &str| match wanted {
            [] => is_known_field(name),
            wanted => wanted.iter().any(|own| field_name(own) == name),
        };
        for (index, column @ Column { field, name }) in columns.iter().enumerate() {
            let problem = if columns[..index].iter().any(|other| other.field == *field) {
                format!("`{field}` has a column already")
            } else if is_field(field) {
                continue;
            } else if is_field(name) {
                format!("the field comes first, as in {setting} {name}={field}")
            } else {
                format!("`{field}` is not a field of any kind of row")
            };
            return Err(setting.refuse(format!("{setting} {column}: {problem}")));
        }
        let unseen = |column: &Column| (column.clone(), AtomicBool::new(false));
        Ok(Self(columns.iter().map(unseen).collect()))
    }

    /// The column that a field is read from, if that has another name.
    pub(super) fn source_of(&self, field: &str) -> Option<&str> {
        let (column, _) = self.0.iter().find(|(column, _)| column.field == field)?;
        Some(&column.name)
    }

    pub(super) fn is_renamed(&self, name: &str) -> bool {
        self.0.iter().any(|(column, _)| column.name == name)
    }

    /// A record without one of the columns keeps that field as it is.
    pub(super) fn apply(&self, Fields(fields): &mut Fields, remarks: &mut Remarks) {
        let mut renamed = Map::<String, Value>::new();
        for (column, is_seen) in &self.0 {
            if let Some(value) = fields.get(&column.name) {
                is_seen.store(true, Relaxed);
                renamed.insert(column.field.clone(), value.clone());
            }
        }
        fields.retain(|name, _| !self.is_renamed(name));
        for (field, value) in renamed {
            let replaced = fields.insert(field.clone(), value);
            if replaced.is_some_and(|own| !own.is_null()) {
                remarks.note_unused(field);
            }
        }
    }

    /// Says which column no record has had so far, if there is one.
    pub(super) fn unseen(&self) -> Option<String> {
        let (column, _) = self.0.iter().find(|(_, is_seen)| !is_seen.load(Relaxed))?;
        Some(column.absence())
    }

    /// Says which field a row has under neither of its names, to go before the reason for a refusal.
    pub(super) fn lacking(&self, row: &Map<String, Value>) -> String {
        let mut columns = self.0.iter().map(|(column, _)| column);
        let lacking =
            columns.find(|own| !row.contains_key(&own.name) && !row.contains_key(&own.field));
        lacking.map_or(String::new(), |column| format!("{}; ", column.absence()))
    }
}
