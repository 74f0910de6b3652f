//! A run between two steps, and what is saved of it.

use std::{num::NonZero, path::PathBuf};

use burn_shard::{Checkpoints, Snapshot};
use burn_shard_format::Run;

use super::{
    card::Card,
    saver::{Reason, Saver},
    trainer::Trainer,
};
use crate::{
    Error, StepMetrics, Summary,
    finetune::{
        folder::{Best, Bookmark, RunFolder},
        identity::Identity,
        prepare::PreparedRun,
    },
    rows::Encoded,
};

pub(crate) struct RunState<'a> {
    pub prepared: &'a PreparedRun,
    pub output: RunFolder,
    pub identity: Identity,
    pub card: Card,
    pub best: Option<Best>,
    pub trainer: Trainer<'a>,
    pub step: usize,
    pub rows_taken: usize,
    pub saver: Saver,
}

impl RunState<'_> {
    /// Takes the next step. If it fails, it can be taken again.
    pub fn train(&mut self, examples: &[Encoded], lr: f64) -> Result<StepMetrics, Error> {
        let step = self.step + 1;
        let is_last = step == self.prepared.plan.steps;
        // A save overlaps the passes. Waiting for it before the update means that nothing is copied.
        let mut before_update = || self.saver.wait().map(drop);
        let metrics = (self.trainer).step(step, is_last, examples, lr, &mut before_update)?;
        self.step = step;
        Ok(metrics)
    }

    /// Returns a snapshot of the weights, whose card names `step`.
    pub fn weights(&self, step: Option<usize>) -> Result<Snapshot, Error> {
        let base = &self.prepared.pretrained;
        let lora = self.prepared.recipe.lora.as_ref();
        base.snapshot(self.trainer.model(), lora, Some(&self.card.of_model(step)))
    }

    /// Returns the summary so far, with the best step.
    pub fn summary(&self) -> Summary {
        Summary {
            best_step: self.best.as_ref().map(|best| best.step),
            best_eval_loss: self.best.as_ref().map(|best| best.loss),
            ..self.trainer.summary.clone()
        }
    }

    fn bookmark(&self, reason: Reason) -> Bookmark {
        Bookmark {
            identity: self.identity.clone(),
            rows_taken: self.rows_taken,
            summary: self.summary(),
            halvings: self.trainer.halvings,
            is_interim: reason != Reason::Asked,
        }
    }

    /// Returns a snapshot of all that a resume needs.
    fn snapshot(&self, bookmark: &Bookmark, named_step: Option<usize>) -> Result<Snapshot, Error> {
        // A resume cuts the metrics back to the checkpoint, so they must not be behind it.
        self.output.sync()?;
        let weights = self.weights(named_step)?;
        let snapshot = weights.with_optimizer(&self.trainer.optimizer)?;
        Ok(snapshot.with_state(bookmark)?)
    }

    /// Saves this step as the best, unless an earlier one had no higher a loss.
    pub fn keep_if_best(&mut self, loss: f64) -> Result<(), Error> {
        if self.best.as_ref().is_none_or(|best| loss < best.loss) {
            self.write_best(Best::new(self.step, loss), &self.bookmark(Reason::Asked))?;
        }
        Ok(())
    }

    /// Writes the best step's checkpoint. The trainer must have that step's weights.
    pub fn write_best(&mut self, mut best: Best, bookmark: &Bookmark) -> Result<(), Error> {
        let checkpoints = Checkpoints::new(self.output.best()).with_keep(1);
        let snapshot = self.snapshot(bookmark, Some(best.step))?;
        best.folder = Some(checkpoints.write(best.step as u64, snapshot)?);
        self.best = Some(best);
        Ok(())
    }

    pub fn clean_up_checkpoints(&mut self) -> Result<(), Error> {
        if let Some(best) = &self.best {
            Run::new(self.output.best()).clean_up(best.step as u64, NonZero::new(1))?;
        }
        let keeps_last = self.prepared.recipe.keeps_checkpoints();
        self.saver.clean_up(self.step as u64, keeps_last)
    }

    pub fn needs_save(&self) -> bool {
        !self.saver.has(self.step as u64)
    }

    pub fn begin_save(&mut self, reason: Reason) -> Result<(), Error> {
        // Checkpoints on the way have one card, so that they can share its file.
        let named_step = (self.step == self.prepared.plan.steps).then_some(self.step);
        let snapshot = self.snapshot(&self.bookmark(reason), named_step)?;
        self.saver.begin(self.step as u64, reason, snapshot);
        Ok(())
    }

    /// Saves this step, and returns its checkpoint once that is durable.
    pub fn save(&mut self, reason: Reason) -> Result<PathBuf, Error> {
        if self.needs_save() {
            self.begin_save(reason)?;
        }
        Ok(self.saver.wait()?.expect("a save has ended"))
    }
}
