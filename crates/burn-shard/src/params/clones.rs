//! Whole submodules that are clones of each other. One is as likely to be a target network or a teacher,
//! which a step must leave alone, as a layer that is used twice. So the user has to say which.

use std::collections::HashSet;

use burn::module::ParamId;

use super::{Field, Params};
use crate::Error;

impl Params {
    /// Refuses a submodule that is an undeclared clone of another. The ties must have been joined.
    pub(super) fn check_clones_are_declared(&self) -> Result<(), Error> {
        if self.order.len() == self.entries.len() {
            return Ok(());
        }
        let mut all = Vec::new();
        for (entry, field) in self.fields().filter(|(_, field)| !field.is_attached) {
            all.push((field.name.as_str(), entry.id, Some(field)));
        }
        for flag in &self.flags {
            all.push((flag.name.as_str(), flag.param.id, None));
        }
        all.sort_by_key(|(name, ..)| *name);
        let layers = Layers { fields: all };

        let mut declared = HashSet::new();
        let mut unlike = HashSet::new();
        for entry in &self.entries {
            for other in &entry.fields[1..] {
                for pair in holders(entry.name(), &other.name) {
                    if declared.contains(&pair) {
                        break;
                    }
                    if unlike.contains(&pair) || !layers.are_clones(pair) {
                        unlike.insert(pair);
                    } else if layers.are_declared(pair) {
                        declared.insert(pair);
                        break;
                    } else {
                        let [first, second] =
                            pair.map(|path| path.trim_end_matches('.').to_owned());
                        return Err(Error::ClonedModule { first, second });
                    }
                }
            }
        }
        Ok(())
    }
}

/// Returns the pairs of submodules inside which two fields have the same name, from the outermost on.
/// Each path ends with a dot.
fn holders<'a>(first: &'a str, second: &'a str) -> impl Iterator<Item = [&'a str; 2]> {
    first.match_indices('.').filter_map(move |(dot, _)| {
        let end = second.strip_suffix(&first[dot..])?.len();
        Some([&first[..=dot], &second[..=end]])
    })
}

/// A name and an id, with the field unless it is a flag.
type NamedField<'a> = (&'a str, ParamId, Option<&'a Field>);

struct Layers<'a> {
    /// By name, so that those of a submodule follow each other.
    fields: Vec<NamedField<'a>>,
}

impl<'a> Layers<'a> {
    fn fields_in(&self, path: &str) -> &[NamedField<'a>] {
        let rest = &self.fields[self.fields.partition_point(|(name, ..)| *name < path)..];
        &rest[..rest.partition_point(|(name, ..)| name.starts_with(path))]
    }

    /// Layers of one weight cannot be told from two that share it, which is a tie.
    fn are_clones(&self, pair: [&str; 2]) -> bool {
        let [first, second] = pair.map(|path| {
            let fields = self.fields_in(path).iter();
            fields.map(move |(name, id, field)| {
                (&name[path.len()..], id, field.map(|own| &own.container))
            })
        });
        first.len() > 1 && first.eq(second)
    }

    fn are_declared(&self, pair: [&str; 2]) -> bool {
        let [first, second] = pair.map(|path| {
            let fields = self.fields_in(path).iter();
            fields.map(|(.., field)| field.and_then(|own| own.notes.tie_mark))
        });
        first
            .zip(second)
            .any(|marks| matches!(marks, (Some(own), Some(other)) if own != other))
    }
}
