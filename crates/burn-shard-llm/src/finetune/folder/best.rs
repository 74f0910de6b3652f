//! The step with the lowest evaluation loss so far.
//!
//! It is a whole checkpoint, and a resume goes on from it if it is the latest.

use std::path::PathBuf;

use crate::Summary;

#[derive(Clone, Debug)]
pub(crate) struct Best {
    pub step: usize,
    pub loss: f64,
    /// Its checkpoint. Without one, its weights are only in the run's export.
    pub folder: Option<PathBuf>,
}

impl Best {
    pub fn new(step: usize, loss: f64) -> Self {
        Self {
            step,
            loss,
            folder: None,
        }
    }

    pub fn of(summary: &Summary) -> Option<Self> {
        Some(Self::new(summary.best_step?, summary.best_eval_loss?))
    }

    /// Returns the step with the lowest loss, and the earliest of equals.
    pub fn among(all: impl IntoIterator<Item = Self>) -> Option<Self> {
        let all = all.into_iter();
        all.min_by(|a, b| a.loss.total_cmp(&b.loss).then(a.step.cmp(&b.step)))
    }
}
