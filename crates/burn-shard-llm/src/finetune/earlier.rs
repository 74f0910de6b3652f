//! What the output folder holds of a run, and whether a command may go on from it.

use burn_shard::{Checkpoint, Checkpoints};
use serde::{Deserialize, Serialize};

use super::{Finetune, Summary, best::Best, identity::Identity, output::Claim};
use crate::Error;

/// What a checkpoint holds beside the model and the optimizer. Later releases must read it.
#[derive(Serialize, Deserialize)]
pub(super) struct Progress {
    pub identity: Identity,
    pub rows_taken: usize,
    pub summary: Summary,
}

pub(super) struct Earlier {
    pub claim: Claim,
    /// The latest that is intact.
    pub checkpoint: Option<(Checkpoint, Progress)>,
    pub best: Option<Best>,
    /// That of the last process, if it took a step.
    recorded: Option<Identity>,
}

impl Earlier {
    /// It writes nothing.
    pub fn read(settings: &Finetune, warn: &mut dyn FnMut(&str)) -> Result<Self, Error> {
        let claim = Claim::new(&settings.out, settings.resume)?;
        let latest = Checkpoints::new(claim.checkpoints())
            .latest_intact(|fault| warn(&format!("passing over a damaged checkpoint: {fault}")))?;
        let mut checkpoint = match latest {
            Some(checkpoint) => {
                let progress = checkpoint.state()?;
                Some((checkpoint, progress))
            }
            None if claim.has_model() => {
                return Err(Error::file(
                    &settings.out,
                    "holds a finished run without a checkpoint, whose model a resume would replace: \
                     choose another output folder, and give this one as --model to train on from it",
                ));
            }
            None => None,
        };
        let mut best = None;
        let damaged = |fault| warn(&format!("passing over a damaged best step: {fault}"));
        if let Some(saved) = Checkpoints::new(claim.best()).latest_intact(damaged)? {
            let progress = saved.state()?;
            best = Best::of(&saved, &progress);
            if checkpoint
                .as_ref()
                .is_none_or(|(latest, _)| latest.step() < saved.step())
            {
                checkpoint = Some((saved, progress));
            }
        }
        Ok(Self {
            best,
            recorded: claim.identity()?,
            claim,
            checkpoint,
        })
    }

    /// The run as it was at the point from which it would go on.
    pub fn identity(&self) -> Option<&Identity> {
        let saved = self.checkpoint.as_ref();
        (saved.map(|(_, progress)| &progress.identity)).or(self.recorded.as_ref())
    }

    pub fn step(&self) -> usize {
        let saved = self.checkpoint.as_ref();
        saved.map_or(0, |(checkpoint, _)| checkpoint.step() as usize)
    }

    pub fn rows_taken(&self) -> usize {
        let saved = self.checkpoint.as_ref();
        saved.map_or(0, |(_, progress)| progress.rows_taken)
    }

    /// Later checkpoints than the one to go on from may have been damaged or deleted.
    pub fn check_keeps_model(&self, settings: &Finetune, steps: usize) -> Result<(), Error> {
        match self.claim.summary().map(|summary| summary.steps) {
            Some(finished) if finished > steps && self.claim.has_model() => Err(Error::file(
                &settings.out,
                format!("holds a model of {finished} steps, which one of {steps} would replace"),
            )),
            _ => Ok(()),
        }
    }

    /// A warning, if another length of the run moves its schedule.
    pub fn jump_in_rate(&self, settings: &Finetune, steps: usize) -> Option<String> {
        let step = self.step();
        let was = self.claim.metrics_of(step)?.lr;
        let is_moved = (settings.lr_at(step, steps) - was).abs() > 1e-6 * was;
        (is_moved && step < steps).then(|| {
            format!(
                "the schedule now spans {steps} steps, so the learning rate jumps from {was:.2e} at \
                 step {step} to {:.2e}",
                settings.lr_at(step + 1, steps)
            )
        })
    }
}
