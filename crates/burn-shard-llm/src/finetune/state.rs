//! A run between two steps, and what is saved of it.

use std::{num::NonZero, path::PathBuf};

use burn_shard::{Checkpoints, Snapshot};
use burn_shard_format::Run;

use super::{
    StepMetrics, Summary,
    best::Best,
    card::Card,
    identity::Identity,
    inputs::Inputs,
    output::Output,
    progress::Progress,
    saves::{Reason, Saves},
    trainer::Trainer,
};
use crate::{Error, data::Encoded};

pub(super) struct State<'a> {
    pub inputs: &'a Inputs,
    pub output: Output,
    pub identity: Identity,
    pub card: Card,
    pub best: Option<Best>,
    pub trainer: Trainer<'a>,
    pub step: usize,
    pub rows_taken: usize,
    pub saves: Saves,
}

impl State<'_> {
    /// Takes the next step. If it fails, it can be taken again.
    pub fn train(
        &mut self,
        is_last: bool,
        examples: &[Encoded],
        lr: f64,
    ) -> Result<StepMetrics, Error> {
        // A save overlaps the passes. Waiting for it before the update means that nothing is copied.
        let mut before_update = || self.saves.wait().map(drop);
        let metrics =
            (self.trainer).step(self.step + 1, is_last, examples, lr, &mut before_update)?;
        self.step += 1;
        Ok(metrics)
    }

    /// `step` is the one that its card names.
    pub fn weights(&self, step: Option<usize>) -> Result<Snapshot, Error> {
        let (base, lora) = (&self.inputs.pretrained, self.inputs.settings.lora.as_ref());
        base.snapshot(self.trainer.model(), lora, Some(&self.card.of_model(step)))
    }

    /// With the best step so far.
    pub fn summary(&self) -> Summary {
        Summary {
            best_step: self.best.as_ref().map(|best| best.step),
            best_eval_loss: self.best.as_ref().map(|best| best.loss),
            ..self.trainer.summary.clone()
        }
    }

    fn progress(&self, reason: Reason) -> Progress {
        Progress {
            identity: self.identity.clone(),
            rows_taken: self.rows_taken,
            summary: self.summary(),
            halvings: self.trainer.halvings,
            is_interim: reason != Reason::Asked,
        }
    }

    /// All that a resume needs.
    fn snapshot(&self, progress: &Progress, named_step: Option<usize>) -> Result<Snapshot, Error> {
        // A resume cuts the metrics back to the checkpoint, so they must not be behind it.
        self.output.sync()?;
        let snapshot = self
            .weights(named_step)?
            .with_optimizer(&self.trainer.optimizer)?;
        Ok(snapshot.with_state(progress)?)
    }

    /// Saves this step as the best, unless an earlier one had no higher a loss.
    pub fn keep_if_best(&mut self, loss: f64) -> Result<(), Error> {
        if self.best.as_ref().is_none_or(|best| loss < best.loss) {
            self.write_best(Best::new(self.step, loss), &self.progress(Reason::Asked))?;
        }
        Ok(())
    }

    /// The trainer must have that step's weights.
    pub fn write_best(&mut self, mut best: Best, progress: &Progress) -> Result<(), Error> {
        let checkpoints = Checkpoints::new(self.output.best()).with_keep(1);
        let snapshot = self.snapshot(progress, Some(best.step))?;
        best.folder = Some(checkpoints.write(best.step as u64, snapshot)?);
        self.best = Some(best);
        Ok(())
    }

    pub fn clean_up_checkpoints(&mut self) -> Result<(), Error> {
        if let Some(best) = &self.best {
            Run::new(self.output.best()).clean_up(best.step as u64, NonZero::new(1))?;
        }
        let keeps_last = self.inputs.settings.keeps_checkpoints();
        self.saves.clean_up(self.step as u64, keeps_last)
    }

    pub fn needs_save(&self) -> bool {
        !self.saves.has(self.step as u64)
    }

    pub fn begin_save(&mut self, reason: Reason) -> Result<(), Error> {
        // Checkpoints on the way have one card, so that they can share its file.
        let named_step = (self.step == self.inputs.plan.steps).then_some(self.step);
        let snapshot = self.snapshot(&self.progress(reason), named_step)?;
        self.saves.begin(self.step as u64, reason, snapshot);
        Ok(())
    }

    /// The folder of this step's checkpoint, once it is durable.
    pub fn save(&mut self, reason: Reason) -> Result<PathBuf, Error> {
        if self.needs_save() {
            self.begin_save(reason)?;
        }
        Ok(self.saves.wait()?.expect("a save has ended"))
    }
}
