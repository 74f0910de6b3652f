//! A run's settings once they are checked.

use std::{ops::Deref, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::Finetune;
use crate::devices::Ranks;

/// Settings that agree with each other. It dereferences to them, and adds what the check made of them:
/// an enum for choices that exclude each other.
pub(crate) struct RunRecipe {
    pub(super) settings: Finetune,
    pub ranks: Ranks,
    pub length: Length,
    pub tuning: Tuning,
    pub eval_rows: Option<EvalRows>,
}

/// How a step's batch goes through the model. `run.json` stores it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Passes {
    pub micro_batch: usize,
    pub recompute: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum Length {
    Steps(usize),
    Epochs(usize),
}

/// What is trained: the model, new adapters, or a given adapter.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Tuning {
    Full,
    Lora,
    Adapter,
}

pub(crate) enum EvalRows {
    Files(Vec<PathBuf>),
    /// This share of the training data.
    HeldOut(f64),
}

impl Deref for RunRecipe {
    type Target = Finetune;

    fn deref(&self) -> &Finetune {
        &self.settings
    }
}

impl RunRecipe {
    pub fn has_adapters(&self) -> bool {
        self.tuning != Tuning::Full
    }

    pub fn passes(&self) -> Passes {
        Passes {
            micro_batch: self.micro_batch.unwrap_or(usize::MAX).min(self.batch_size),
            recompute: self.recompute,
        }
    }

    /// Takes the passes that fit the memory in place of those that were asked for.
    pub fn set_passes(&mut self, passes: Passes) {
        self.settings.micro_batch = Some(passes.micro_batch);
        self.settings.recompute = passes.recompute;
    }

    /// Whether the last step is saved too, and its checkpoint outlasts the export.
    pub fn keeps_checkpoints(&self) -> bool {
        self.save_every.is_some() || self.resume
    }
}
