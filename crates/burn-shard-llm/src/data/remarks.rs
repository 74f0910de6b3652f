//! What the user should know about rows that are not refused.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use super::LongRows;
use crate::hf::Omission;

const MAX_UNUSED_FIELDS: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Remark {
    Long(LongRows),
    /// Its weight is 0, or its rating says that it is not to be learnt.
    Unwanted,
    NoTarget,
    Omitted(Omission),
    /// A message that is no reply says that it is to be learnt.
    LearnsPrompt,
    /// A prompt and a completion were joined for want of a template.
    Joined,
    NoEndOfText,
    NoEndOfTurn,
}

/// The remarks on one record, or their counts over many.
#[derive(Default)]
pub(super) struct Remarks {
    /// The rows of the files that have been added.
    records: usize,
    rows: BTreeMap<Remark, usize>,
    unused_fields: BTreeSet<String>,
}

impl Remarks {
    /// Notes a remark on one record, if it applies.
    pub fn note(&mut self, remark: Remark, applies: bool) {
        if applies {
            self.rows.insert(remark, 1);
        }
    }

    pub fn note_unused(&mut self, field: String) {
        if self.unused_fields.len() < MAX_UNUSED_FIELDS {
            self.unused_fields.insert(field);
        }
    }

    /// Counts the remarks on one more record.
    pub fn add(&mut self, other: Self) {
        self.records += 1;
        for (remark, count) in other.rows {
            *self.rows.entry(remark).or_default() += count;
        }
        for field in other.unused_fields {
            self.note_unused(field);
        }
    }

    pub fn count(&self, remark: Remark) -> usize {
        self.rows.get(&remark).copied().unwrap_or(0)
    }

    /// Gives `warn` each warning about the data of this name.
    pub fn warn(&self, name: &Path, max_tokens: usize, warn: &mut dyn FnMut(&str)) {
        let mut warn = |warning: String| warn(&format!("{}: {warning}", name.display()));
        for (remark, count) in &self.rows {
            let some = format!("{count} of {} rows", self.records);
            warn(match remark {
                Remark::Long(LongRows::Truncate) => format!("{some} are truncated to {max_tokens} tokens"),
                Remark::Long(LongRows::Drop) => format!("{some} are dropped for having more than {max_tokens} tokens"),
                // Nothing is lost.
                Remark::Long(_) => continue,
                Remark::Unwanted => format!("{some} are rejected or have a weight of 0, and are not trained on"),
                Remark::NoTarget => format!("{some} have no target token"),
                Remark::Omitted(part) => {
                    format!("{some} have {part} that the model's chat template leaves out")
                }
                Remark::LearnsPrompt => {
                    format!("{some} ask to learn a message that is no reply, but only replies are learnt")
                }
                Remark::Joined => {
                    "the model has no chat template, so each completion simply follows its prompt".into()
                }
                Remark::NoEndOfText => {
                    "the model names no end-of-text token, so it will not learn where a text ends".into()
                }
                Remark::NoEndOfTurn => {
                    "the model's chat template ends a reply with no special token, so generation has none to stop at".into()
                }
            });
        }
        if !self.unused_fields.is_empty() {
            let fields = Vec::from_iter(&self.unused_fields);
            warn(format!("the fields {fields:?} are not used"));
        }
    }
}
