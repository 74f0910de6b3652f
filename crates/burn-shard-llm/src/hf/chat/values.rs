//! A row's JSON as a template sees it in transformers.

use std::{fmt, sync::Arc};

use minijinja::{
    Error, ErrorKind, State, Value,
    value::{DynObject, Enumerator, Object, ObjectRepr},
};
use serde_json::{Map, Value as Json};

use super::python;

/// The names of a reply's reasoning, of which the first that it has counts.
pub(crate) const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// With its reasoning under both of the names that templates read.
pub(super) fn message(message: &Json) -> Value {
    let mut spellings = REASONING_FIELDS.iter().map(|name| &message[name]);
    let Some(reasoning) = spellings.find(|text| !text.is_null()) else {
        return of(message);
    };
    let mut fields = Map::from_iter([("thinking".to_owned(), reasoning.clone())]);
    fields.extend(message.as_object().cloned().unwrap_or_default());
    fields.insert("reasoning_content".to_owned(), reasoning.clone());
    of(&Json::Object(fields))
}

pub(super) fn of(json: &Json) -> Value {
    let container: Value = match json {
        Json::Array(items) => items.iter().map(of).collect(),
        Json::Object(fields) => (fields.iter())
            .map(|(name, field)| (name.as_str(), of(field)))
            .collect(),
        _ => return Value::from_serialize(json),
    };
    let object = container.as_object().expect("a container is an object");
    Value::from_object(Container(object.clone()))
}

/// A list or a dict that has Python's spelling also where no formatter is asked, as after `~`.
#[derive(Debug)]
struct Container(DynObject);

impl Object for Container {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        self.0.repr()
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.0.get_value(key)
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        self.0.enumerate()
    }

    /// Leaves `items()` to the dict's own methods, although a schema may have a key `items`.
    fn call_method(self: &Arc<Self>, _: &State, _: &str, _: &[Value]) -> Result<Value, Error> {
        Err(ErrorKind::UnknownMethod.into())
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let inner = Value::from_dyn_object(self.0.clone());
        write!(f, "{}", python::text(&inner).unwrap_or(inner))
    }
}
