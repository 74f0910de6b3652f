//! Finding parameters, and saying what was probably meant when there are none.

use super::{Entry, Params};
use crate::{
    Error,
    compat::groups::{Matcher, Selector},
};

const NEAREST: usize = 3;

impl Params {
    /// Returns the index of the entry that has this name.
    pub fn find(&self, name: &str) -> Result<usize, Error> {
        let has_name = |entry: &Entry| entry.names().any(|own| own == name);
        let index = self.entries.iter().position(has_name);
        index.ok_or_else(|| self.no_match(&[name.to_owned()]))
    }

    /// Returns the entries of which any name is in the group. Each of its patterns must match something.
    pub fn select(&self, group: &Selector) -> Result<Vec<usize>, Error> {
        for alternative in &group.alternatives {
            self.matching(alternative)?;
        }
        self.matching(&group.whole)
    }

    fn matching(&self, Matcher { group, patterns }: &Matcher) -> Result<Vec<usize>, Error> {
        let found = self.indices(|e| e.names().any(|name| group.matches(&e.id, Some(name))));
        if found.is_empty() {
            return Err(self.no_match(patterns));
        }
        Ok(found)
    }

    /// Like [`Params::select`], without buffers.
    pub fn select_weights(&self, group: &Selector) -> Result<Vec<usize>, Error> {
        let problem = "it is a buffer, not a weight";
        self.narrow(self.select(group)?, Entry::is_weight, problem)
    }

    /// Keeps the selected entries for which `keep` holds. If none is left, it fails with `problem`.
    pub fn narrow(
        &self,
        mut selected: Vec<usize>,
        keep: impl Fn(&Entry) -> bool,
        problem: &str,
    ) -> Result<Vec<usize>, Error> {
        let first = &self.entries[selected[0]];
        selected.retain(|index| keep(&self.entries[*index]));
        if selected.is_empty() {
            return Err(first.error(problem));
        }
        Ok(selected)
    }

    pub fn no_match(&self, patterns: &[String]) -> Error {
        let wanted = patterns.join(" ").replace(['\\', '^', '$', '*'], "");
        // Pairs of letters count wherever they are, which suits a pattern for a part of a name.
        let closeness = |name: &str| {
            strsim::sorensen_dice(&wanted, name) + strsim::normalized_levenshtein(&wanted, name)
        };
        let names = self.entries.iter().flat_map(Entry::names);
        let mut names: Vec<_> = names.map(|name| (closeness(name), name)).collect();
        names.sort_by(|a, b| b.0.total_cmp(&a.0));
        let nearest = names.into_iter().take(NEAREST);
        Error::NoMatch {
            pattern: patterns.join("` and `"),
            nearest: nearest.map(|(_, name)| name.to_owned()).collect(),
        }
    }
}
