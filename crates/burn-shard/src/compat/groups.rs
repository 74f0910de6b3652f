//! The patterns of a `ParamGroup`, which shows them only through serde.

use burn::module::ParamGroup;
use serde_json::{Value, json};

/// A group, taken apart once so that each of its patterns can be checked for a match.
#[derive(Clone, Debug)]
pub struct Selector {
    pub whole: Matcher,
    /// What the group includes or excludes, one alternative at a time.
    pub alternatives: Vec<Matcher>,
}

#[derive(Clone, Debug)]
pub struct Matcher {
    pub group: ParamGroup,
    pub patterns: Vec<String>,
}

impl From<ParamGroup> for Selector {
    fn from(group: ParamGroup) -> Self {
        let json = json!(group);
        let patterns = strings(&json["matcher"]);
        let mut alternatives = split(&json["matcher"]);
        alternatives.extend(split(&json["excludes"]));
        let whole = Matcher { group, patterns };
        Self {
            whole,
            alternatives,
        }
    }
}

fn split(matcher: &Value) -> Vec<Matcher> {
    match (&matcher["Combined"], &matcher["Path"]["Exact"]) {
        _ if matcher.is_null() => Vec::new(),
        (Value::Array(matchers), _) => matchers.iter().flat_map(split).collect(),
        (_, Value::Array(paths)) => {
            let exact = |path| alone(&json!({"Path": {"Exact": [path]}}));
            paths.iter().map(exact).collect()
        }
        _ => vec![alone(matcher)],
    }
}

fn alone(matcher: &Value) -> Matcher {
    let group = serde_json::from_value(json!({"matcher": matcher, "excludes": null}));
    Matcher {
        group: group.expect("a group reads what it writes"),
        patterns: strings(matcher),
    }
}

fn strings(json: &Value) -> Vec<String> {
    match json {
        Value::String(pattern) => vec![pattern.clone()],
        Value::Array(items) => items.iter().flat_map(strings).collect(),
        Value::Object(fields) => fields.values().flat_map(strings).collect(),
        _ => Vec::new(),
    }
}

#[test]
fn a_group_falls_into_its_patterns() {
    let excluded = ParamGroup::from_any_regexes(vec!["c", "d"]).unwrap();
    let selector = Selector::from(ParamGroup::from_paths(vec!["a", "b"]).exclude(excluded));
    assert_eq!(selector.whole.patterns, ["a", "b"]);
    let patterns = selector.alternatives.into_iter().map(|one| one.patterns);
    assert_eq!(Vec::from_iter(patterns), [["a"], ["b"], ["d"], ["c"]]);
}
