//! What the output folder holds of a run, and whether a command may go on from it.

use std::path::Path;

use burn_shard::NamedParams;
use burn_shard_format::Run;

use super::{Finetune, best::Best, identity::Identity, output::Claim, saved::Saved};
use crate::{CausalLm, Error, Pretrained};

pub(super) struct Earlier {
    pub claim: Claim,
    /// The latest checkpoint that can be used.
    pub latest: Option<Saved>,
    pub best: Option<Best>,
    /// The best step's checkpoint, if `best/` must be written again.
    pub best_elsewhere: Option<Saved>,
    /// The run as it was at the point from which it would go on.
    pub identity: Option<Identity>,
}

impl Earlier {
    /// It writes nothing.
    pub fn read(
        settings: &Finetune,
        claim: Claim,
        base: &Pretrained,
        warn: &mut dyn FnMut(&str),
    ) -> Result<Self, Error> {
        let mut faults = Vec::new();
        let regular = latest_in(&claim.checkpoints(), base, &mut faults)?;
        let in_best = latest_in(&claim.best(), base, &mut faults)?;
        // The last of equals wins.
        let latest = in_best
            .iter()
            .chain(&regular)
            .max_by_key(|own| own.step)
            .cloned();
        if latest.is_none() && !faults.is_empty() {
            let problem = format!("has only damaged checkpoints: {}", faults.join("; "));
            return Err(Error::file(&settings.out, problem));
        } else if latest.is_none() && claim.has_model() {
            return Err(Error::file(
                &settings.out,
                "holds a finished run without a checkpoint, whose model a resume would replace: \
                 choose another output folder, and give this one as --model to train on from it",
            ));
        }
        for fault in faults {
            warn(&format!("passing over a damaged checkpoint: {fault}"));
        }
        if let Some(damage) = latest.as_ref().and_then(|own| own.damage.as_ref()) {
            warn(&format!(
                "the base model makes up for a damaged file: {damage}"
            ));
        }
        let identity = latest.as_ref().map(|own| own.progress.identity.clone());
        let mut earlier = Self {
            identity: identity.or_else(|| claim.identity()),
            claim,
            latest,
            best: None,
            best_elsewhere: None,
        };
        if earlier.latest.is_some() && earlier.identity.as_ref().is_some_and(Identity::keeps_best) {
            earlier.find_best(settings, in_best, base)?;
        }
        Ok(earlier)
    }

    /// The records say which step it is. Its weights may be in `best/`, in another checkpoint, or only in
    /// the export.
    fn find_best(
        &mut self,
        settings: &Finetune,
        in_best: Option<Saved>,
        base: &Pretrained,
    ) -> Result<(), Error> {
        let metrics = self
            .claim
            .metrics()
            .into_iter()
            .filter(|line| line.step > 0);
        let evaluated = metrics.filter_map(|line| Some(Best::new(line.step, line.eval_loss?)));
        let (mut known, ahead): (Vec<_>, Vec<_>) =
            evaluated.partition(|own| own.step <= self.step());
        known.extend(
            self.latest
                .iter()
                .filter_map(|own| Best::of(&own.progress.summary)),
        );
        known.extend(
            in_best
                .iter()
                .filter_map(|own| Some(Best::new(own.step, own.progress.summary.eval?.loss))),
        );
        let exported = self
            .claim
            .summary()
            .filter(|_| self.claim.exports.are_there(settings.has_adapters()));
        let exported = exported.as_ref().and_then(Best::of);
        known.extend(exported.clone());
        let Some(mut best) = Best::among(known) else {
            return Ok(());
        };

        let in_best = in_best.filter(|own| own.step == best.step);
        if let Some(intact) = in_best.as_ref().filter(|own| own.damage.is_none()) {
            best.folder = Some(intact.checkpoint.folder().to_owned());
        } else {
            let regular = self.claim.checkpoints().join(format!("step-{}", best.step));
            self.best_elsewhere = in_best.or_else(|| Saved::open(&regular, base).ok());
        }
        if best.folder.is_some()
            || self.best_elsewhere.is_some()
            || exported.is_some_and(|own| own.step == best.step)
        {
            self.best = Some(best);
        } else if !settings.keep_best {
            self.identity.iter_mut().for_each(Identity::release_best);
        } else if !ahead.iter().any(|own| own.loss < best.loss) {
            let problem = format!(
                "lacks an intact copy of step {}, which had the lowest evaluation loss: put it back, \
                 or resume without --keep-best to export the last step",
                best.step
            );
            return Err(Error::file(&self.claim.best(), problem));
        }
        Ok(())
    }

    pub fn step(&self) -> usize {
        self.latest.as_ref().map_or(0, |own| own.step)
    }

    pub fn rows_taken(&self) -> usize {
        self.latest
            .as_ref()
            .map_or(0, |own| own.progress.rows_taken)
    }

    /// A warning, if the model is frozen otherwise than the checkpoint.
    pub fn change_in_freezing(&self, model: &CausalLm) -> Result<Option<String>, Error> {
        let (Some(latest), table) = (&self.latest, model.param_table()?) else {
            return Ok(None);
        };
        let mut changed = table.iter().filter_map(|row| {
            let was = *latest.frozen.get(&row.name)?;
            (was != row.frozen_elements as u64).then_some((row, was))
        });
        Ok(changed.next().map(|(row, was)| {
            format!(
                "what is frozen has changed in {} weights: `{}` had {was} frozen elements, and now has {}",
                1 + changed.count(),
                row.name,
                row.frozen_elements
            )
        }))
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
        let was = self
            .claim
            .metrics()
            .iter()
            .find(|line| line.step == step && step > 0)?
            .lr;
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

/// Adds the first fault of each later checkpoint to `faults`.
fn latest_in(
    folder: &Path,
    base: &Pretrained,
    faults: &mut Vec<String>,
) -> Result<Option<Saved>, Error> {
    for (_, path) in Run::new(folder).steps()?.into_iter().rev() {
        match Saved::open(&path, base) {
            Ok(saved) => return Ok(Some(saved)),
            Err(
                error @ Error::Weights(burn_shard_format::Error::Newer {
                    is_intact: true, ..
                }),
            ) => return Err(error),
            Err(fault) => faults.push(fault.to_string()),
        }
    }
    Ok(None)
}
