//! A run between two steps, and its checkpoints.

use std::path::PathBuf;

use burn_shard::{__private::clean_up, Checkpoints, Saving, Snapshot};

use super::{
    Finetune, StepMetrics, best::Best, card::Card, earlier::Progress, identity::Identity,
    inputs::Inputs, output::Output, trainer::Trainer,
};
use crate::{Error, data::Encoded};

pub(super) struct State<'a> {
    pub settings: &'a Finetune,
    pub inputs: &'a Inputs,
    pub output: Output,
    pub identity: Identity,
    pub card: Card,
    pub best: Option<Best>,
    pub trainer: Trainer<'a>,
    pub step: usize,
    pub rows_taken: usize,
    pub checkpoints: Checkpoints,
    pub saving: Option<Saving>,
    /// The latest checkpoint, and its step.
    pub saved: Option<(usize, PathBuf)>,
}

impl State<'_> {
    /// Takes the next step. If it fails before its update, it can be taken again.
    pub fn train(
        &mut self,
        is_last: bool,
        examples: &[Encoded],
        lr: f64,
    ) -> Result<StepMetrics, Error> {
        // A save overlaps the passes. Waiting for it before the update means that nothing is copied.
        let mut before_update = || wait(&mut self.saving, &mut self.saved, self.step);
        let metrics =
            (self.trainer).step(self.step + 1, is_last, examples, lr, &mut before_update)?;
        self.step += 1;
        Ok(metrics)
    }

    pub fn weights(&self) -> Result<Snapshot, Error> {
        let card = self.card.of_model();
        self.inputs.pretrained.snapshot(
            self.trainer.model(),
            self.settings.lora.as_ref(),
            Some(&card),
        )
    }

    pub fn needs_save(&self) -> bool {
        let is_saved = matches!(self.saved, Some((step, _)) if step == self.step);
        self.saving.is_none() && !is_saved
    }

    /// All that a resume needs.
    fn snapshot(&self) -> Result<Snapshot, Error> {
        // A resume cuts the metrics back to the checkpoint, so they must not be behind it.
        self.output.sync()?;
        let progress = Progress {
            identity: self.identity.clone(),
            rows_taken: self.rows_taken,
            summary: self.trainer.summary.clone(),
        };
        let snapshot = self.weights()?.with_optimizer(&self.trainer.optimizer)?;
        Ok(snapshot.with_state(&progress)?)
    }

    /// Saves this step as the best, unless an earlier one had no higher a loss.
    pub fn keep_if_best(&mut self, loss: f64) -> Result<(), Error> {
        if self.best.as_ref().is_none_or(|best| loss < best.loss) {
            let checkpoints = self.best_checkpoints();
            let folder = checkpoints.write(self.step as u64, self.snapshot()?)?;
            self.best = Some(Best {
                step: self.step,
                loss,
                folder,
            });
        }
        Ok(())
    }

    fn best_checkpoints(&self) -> Checkpoints {
        Checkpoints::new(self.output.best()).with_keep(1)
    }

    /// A save clears up after one that was killed, but a resumed run may have had none to make.
    pub fn clean_up_checkpoints(&self) -> Result<(), Error> {
        if let Some(best) = &self.best {
            clean_up(&self.best_checkpoints(), best.step as u64)?;
        }
        Ok(clean_up(&self.checkpoints, self.step as u64)?)
    }

    pub fn begin_save(&mut self) -> Result<(), Error> {
        let snapshot = self.snapshot()?;
        self.saving = Some(
            self.checkpoints
                .write_in_background(self.step as u64, snapshot),
        );
        Ok(())
    }

    /// The folder of this step's checkpoint, once it is durable.
    pub fn save(&mut self) -> Result<PathBuf, Error> {
        if self.needs_save() {
            self.begin_save()?;
        }
        wait(&mut self.saving, &mut self.saved, self.step)?;
        Ok(self.saved.clone().expect("a save has ended").1)
    }
}

/// Waits for the save of this step, if one is under way.
fn wait(
    saving: &mut Option<Saving>,
    saved: &mut Option<(usize, PathBuf)>,
    step: usize,
) -> Result<(), Error> {
    if let Some(saving) = saving.take() {
        *saved = Some((step, saving.wait()?));
    }
    Ok(())
}
