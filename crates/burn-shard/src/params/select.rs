//! Finding parameters, and saying what was probably meant when there are none.

use burn::module::ParamGroup;
use serde_json::{Value, json};

use super::{Entry, Params, Role};
use crate::Error;

const NEAREST: usize = 3;

impl Params {
    /// The index of the entry that has this name.
    pub fn find(&self, name: &str) -> Result<usize, Error> {
        let index = self
            .entries
            .iter()
            .position(|entry| entry.names().any(|own| own == name));
        index.ok_or_else(|| self.no_match(&[name]))
    }

    /// The entries of which any name is in the group. Each alternative in it must match something.
    pub fn select(&self, group: &ParamGroup) -> Result<Vec<usize>, Error> {
        let matching = |group: &ParamGroup| {
            let matches = |entry: &Entry| {
                entry
                    .names()
                    .any(|name| group.matches(&entry.id, Some(name)))
            };
            (0..self.entries.len())
                .filter(|index| matches(&self.entries[*index]))
                .collect::<Vec<_>>()
        };
        // A group shows its patterns only through serde.
        let described = json!(group);
        for matcher in [&described["matcher"], &described["excludes"]]
            .into_iter()
            .flat_map(alternatives)
        {
            let alone = serde_json::from_value(json!({"matcher": matcher, "excludes": null}));
            if alone.is_ok_and(|alone| matching(&alone).is_empty()) {
                return Err(self.no_match(&patterns(&matcher)));
            }
        }
        let selected = matching(group);
        match selected.is_empty() {
            true => Err(self.no_match(&patterns(&described["matcher"]))),
            false => Ok(selected),
        }
    }

    /// Like [`Params::select`], without buffers.
    pub fn select_weights(&self, group: &ParamGroup) -> Result<Vec<usize>, Error> {
        let mut selected = self.select(group)?;
        let first = &self.entries[selected[0]];
        selected.retain(|index| self.entries[*index].role == Role::Weight);
        match selected.is_empty() {
            true => Err(first.error("it is a buffer, not a weight")),
            false => Ok(selected),
        }
    }

    pub fn no_match(&self, patterns: &[&str]) -> Error {
        let wanted = patterns.join(" ").replace(['\\', '^', '$', '*'], "");
        // Pairs of letters count wherever they are, which suits a pattern for a part of a name.
        let closeness = |name: &str| {
            strsim::sorensen_dice(&wanted, name) + strsim::normalized_levenshtein(&wanted, name)
        };
        let names = self.entries.iter().flat_map(Entry::names);
        let mut names: Vec<_> = names.map(|name| (closeness(name), name)).collect();
        names.sort_by(|a, b| b.0.total_cmp(&a.0));
        Error::NoMatch {
            pattern: patterns.join("` and `"),
            nearest: names
                .iter()
                .take(NEAREST)
                .map(|(_, name)| (*name).to_owned())
                .collect(),
        }
    }
}

fn alternatives(matcher: &Value) -> Vec<Value> {
    match (&matcher["Combined"], &matcher["Path"]["Exact"]) {
        (Value::Array(matchers), _) => matchers.iter().flat_map(alternatives).collect(),
        (_, Value::Array(paths)) => paths
            .iter()
            .map(|path| json!({"Path": {"Exact": [path]}}))
            .collect(),
        _ => vec![matcher.clone()],
    }
}

fn patterns(matcher: &Value) -> Vec<&str> {
    match matcher {
        Value::String(pattern) => vec![pattern],
        Value::Array(items) => items.iter().flat_map(patterns).collect(),
        Value::Object(fields) => fields.values().flat_map(patterns).collect(),
        _ => Vec::new(),
    }
}
