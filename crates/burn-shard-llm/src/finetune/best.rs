//! The step with the lowest evaluation loss so far.
//!
//! It is a whole checkpoint, and a resume goes on from it if it is the latest. So it is never from a step
//! that the resumed run has yet to take.

use std::path::PathBuf;

use burn_shard::Checkpoint;

use super::earlier::Progress;

#[derive(Clone, Debug)]
pub(super) struct Best {
    pub step: usize,
    pub loss: f64,
    pub folder: PathBuf,
}

impl Best {
    pub fn of(checkpoint: &Checkpoint, progress: &Progress) -> Option<Self> {
        Some(Self {
            step: checkpoint.step() as usize,
            loss: progress.summary.eval?.loss,
            folder: checkpoint.folder().to_owned(),
        })
    }
}
