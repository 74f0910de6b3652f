//! A module's plain `Tensor` fields. No visitor sees them, so they are found in its `Debug` text.

use std::collections::HashSet;

use burn::module::{Module, ModuleVisitor};

/// The path, without any indices, of the first that holds floats.
pub(super) fn first_float<M: Module>(module: &M) -> Option<String> {
    // Fields under `#[module(skip)]` are in the text too, but are the module's own affair.
    let mut visited = FieldNames::default();
    module.visit(&mut visited);

    let text = format!("{module:#?}");
    let mut fields: Vec<(usize, &str)> = Vec::new();
    for line in text.lines() {
        let content = line.trim_start();
        let indent = line.len() - content.len();
        fields.retain(|(outer, _)| *outer < indent);
        if content == "kind: Float,"
            && let [path @ .., (_, "primitive")] = &fields[..]
            && path.iter().all(|(_, name)| visited.0.contains(*name))
        {
            let names: Vec<_> = path.iter().map(|(_, name)| *name).collect();
            return Some(names.join("."));
        }
        if let Some((name, _)) = content.split_once(": ") {
            fields.push((indent, name));
        }
    }
    None
}

#[derive(Default)]
struct FieldNames(HashSet<String>);

impl ModuleVisitor for FieldNames {
    fn enter_module(&mut self, name: &str, _container: &str) {
        self.0.insert(name.to_owned());
    }
}
