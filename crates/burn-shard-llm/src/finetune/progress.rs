//! What a checkpoint holds beside the model and the optimizer. Later releases must read it.

use std::path::Path;

use burn_shard_format::{Checkpoint, Run};
use serde::{Deserialize, Serialize};

use super::{Summary, identity::Identity};
use crate::Error;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Progress {
    pub identity: Identity,
    pub rows_taken: usize,
    pub summary: Summary,
    /// How often the default size of FGM or PGD has been halved.
    #[serde(default)]
    pub halvings: i32,
    /// Whether nobody asked for the checkpoint, so that the next one replaces it.
    #[serde(default)]
    pub is_interim: bool,
}

impl Progress {
    pub fn of(checkpoint: &Checkpoint) -> Result<Self, Error> {
        let progress = Self::deserialize(&checkpoint.manifest().state);
        progress.map_err(|error| {
            Error::file(
                checkpoint.folder(),
                format!("is not from `finetune`: {error}"),
            )
        })
    }

    /// Those of a folder's checkpoints that can be read, with their steps, from the latest back.
    pub fn all_in(folder: &Path) -> impl Iterator<Item = (u64, Self)> + use<> {
        let steps = Run::new(folder)
            .steps()
            .unwrap_or_default()
            .into_iter()
            .rev();
        steps.filter_map(|(step, path)| Some((step, Self::of(&Checkpoint::open(path).ok()?).ok()?)))
    }
}
