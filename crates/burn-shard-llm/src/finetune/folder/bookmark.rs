//! What a checkpoint holds beside the model and the optimizer. Later releases must read it.

use std::path::Path;

use burn_shard_format::{Checkpoint, Run};
use serde::{Deserialize, Serialize};

use crate::{
    Error, Summary,
    finetune::identity::{Identity, VERSION},
};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Bookmark {
    #[serde(deserialize_with = "Identity::read")]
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

impl Bookmark {
    pub fn of(checkpoint: &Checkpoint) -> Result<Self, Error> {
        let path = checkpoint.folder();
        let state = &checkpoint.manifest().state;
        if let Some(version) = state["identity"]["version"].as_u64()
            && version > VERSION
        {
            let path = path.to_owned();
            return Err(Error::NewerRun { path, version });
        }
        Self::deserialize(state)
            .map_err(|error| Error::caused(path, format!("is not from `finetune`: {error}"), error))
    }

    /// Returns the bookmarks of a folder's readable checkpoints, with their steps, from the latest back.
    pub fn all_in(folder: &Path) -> impl Iterator<Item = (u64, Self)> + use<> {
        let steps = Run::new(folder).steps().unwrap_or_default();
        let read = |path| Self::of(&Checkpoint::open(path).ok()?).ok();
        let latest_first = steps.into_iter().rev();
        latest_first.filter_map(move |(step, path)| Some((step, read(path)?)))
    }
}
