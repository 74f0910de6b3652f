//! Rows of tokens, which `data` makes and an objective takes.

mod arrangement;

use serde_json::Value;

pub(crate) use arrangement::{Arrangement, MOST_SHARED_ROWS};

/// The label of a token that is not to be predicted.
pub(crate) const IGNORED: i32 = -100;

/// A row as the model sees it: `targets[i]` should follow `inputs[..=i]`, unless it is negative. It
/// ends at its last target.
#[derive(Debug, Default)]
pub(crate) struct Row {
    pub inputs: Vec<i32>,
    pub targets: Vec<i32>,
}

impl Row {
    pub fn target_count(&self) -> usize {
        self.targets.iter().filter(|id| **id != IGNORED).count()
    }
}

/// An [`Example`](crate::Example) in tokens.
#[derive(Debug)]
pub(crate) struct Encoded {
    pub rows: Vec<Row>,
    pub data: Value,
}

impl Encoded {
    pub fn target_count(&self) -> usize {
        self.rows.iter().map(Row::target_count).sum()
    }

    /// Whether each of its rows has a target.
    pub fn is_usable(&self) -> bool {
        !self.rows.is_empty() && self.rows.iter().all(|row| !row.inputs.is_empty())
    }
}
