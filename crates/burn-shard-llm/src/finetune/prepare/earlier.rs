//! What the output folder holds of a run, and whether a command may go on from it.

use std::path::Path;

use burn_shard::NamedParams;
use burn_shard_format::Run;

use crate::{
    CausalLm, Error, Event, Pretrained, Setting, Warning,
    finetune::{
        folder::{Best, Reservation, Saved},
        identity::Identity,
        report::Notify,
        settings::RunRecipe,
    },
};

pub(crate) struct EarlierRun {
    pub reservation: Reservation,
    /// The latest checkpoint that can be used.
    pub latest: Option<Saved>,
    pub best: Option<Best>,
    /// The best step's checkpoint, if `best/` must be written again.
    pub best_elsewhere: Option<Saved>,
    /// The run as it was at the point from which it would go on.
    pub identity: Option<Identity>,
}

impl EarlierRun {
    /// Finds the checkpoints to go on from, and writes nothing.
    pub fn read(
        recipe: &RunRecipe,
        reservation: Reservation,
        base: &Pretrained,
        notify: Notify<'_>,
    ) -> Result<Self, Error> {
        let mut faults = Vec::new();
        let regular = latest_in(&reservation.checkpoints(), base, &mut faults)?;
        let in_best = latest_in(&reservation.best(), base, &mut faults)?;
        // The last of equals wins.
        let usable = in_best.iter().chain(&regular);
        let latest = usable.max_by_key(|own| own.step).cloned();
        if latest.is_none() && !faults.is_empty() {
            let faults = Vec::from_iter(faults.iter().map(Error::to_string));
            let problem = format!("has only damaged checkpoints: {}", faults.join("; "));
            return Err(Error::file(&recipe.out, problem));
        } else if latest.is_none() && reservation.has_model() {
            let problem = format!(
                "holds a finished run without a checkpoint, whose model a resume would replace: \
                 choose another output folder, and give this one as {} to train on from it",
                Setting::Model
            );
            return Err(Error::file(&recipe.out, problem));
        }
        for fault in faults {
            notify(Event::Warning(Warning::DamagedCheckpoint(fault)));
        }
        if let Some(damage) = latest.as_ref().and_then(|own| own.damage.as_ref()) {
            notify(Event::Warning(Warning::DamagedFile(damage.clone())));
        }
        let identity = latest.as_ref().map(|own| own.bookmark.identity.clone());
        let mut earlier = Self {
            identity: identity.or_else(|| reservation.identity()),
            reservation,
            latest,
            best: None,
            best_elsewhere: None,
        };
        if earlier.latest.is_some()
            && let Some(identity) = &earlier.identity
            && identity.fixed.keep_best == Some(true)
        {
            earlier.find_best(recipe, in_best, base)?;
        }
        Ok(earlier)
    }

    /// Finds the best step in the run's records, and then its weights: in `best/`, in another checkpoint,
    /// or only in the export.
    fn find_best(
        &mut self,
        recipe: &RunRecipe,
        in_best: Option<Saved>,
        base: &Pretrained,
    ) -> Result<(), Error> {
        let reservation = &self.reservation;
        let metrics = reservation.metrics();
        let steps = metrics.iter().filter(|line| line.step > 0);
        let evaluated = steps.filter_map(|line| Some(Best::new(line.step, line.eval_loss?)));
        let (mut known, ahead): (Vec<_>, Vec<_>) =
            evaluated.partition(|own| own.step <= self.step());
        if let Some(latest) = &self.latest {
            known.extend(Best::of(&latest.bookmark.summary));
        }
        if let Some(saved) = &in_best {
            let evaluation = saved.bookmark.summary.eval;
            known.extend(evaluation.map(|own| Best::new(saved.step, own.loss)));
        }
        let is_exported = reservation.exports.are_there(recipe.has_adapters());
        let summary = reservation.summary().filter(|_| is_exported);
        let exported = summary.as_ref().and_then(Best::of);
        known.extend(exported.clone());
        let Some(mut best) = Best::among(known) else {
            return Ok(());
        };

        let in_best = in_best.filter(|own| own.step == best.step);
        if let Some(intact) = in_best.as_ref().filter(|own| own.damage.is_none()) {
            best.folder = Some(intact.checkpoint.folder().to_owned());
        } else {
            let name = format!("step-{}", best.step);
            let regular = reservation.checkpoints().join(name);
            self.best_elsewhere = in_best.or_else(|| Saved::open(&regular, base).ok());
        }
        if best.folder.is_some()
            || self.best_elsewhere.is_some()
            || exported.is_some_and(|own| own.step == best.step)
        {
            self.best = Some(best);
        } else if !recipe.keep_best {
            if let Some(identity) = &mut self.identity {
                identity.fixed.keep_best = None;
            }
        } else if !ahead.iter().any(|own| own.loss < best.loss) {
            let problem = format!(
                "lacks an intact copy of step {}, which had the lowest evaluation loss: put it back, \
                 or resume without {} to export the last step",
                best.step,
                Setting::KeepBest
            );
            return Err(Error::file(&self.reservation.best(), problem));
        }
        Ok(())
    }

    pub fn step(&self) -> usize {
        self.latest.as_ref().map_or(0, |own| own.step)
    }

    pub fn rows_taken(&self) -> usize {
        let latest = self.latest.as_ref();
        latest.map_or(0, |own| own.bookmark.rows_taken)
    }

    /// Returns a warning if the model is frozen otherwise than the checkpoint.
    pub fn change_in_freezing(&self, model: &CausalLm) -> Result<Option<Warning>, Error> {
        let Some(latest) = &self.latest else {
            return Ok(None);
        };
        let table = model.param_table()?;
        let mut changed = table.iter().filter_map(|row| {
            let was = *latest.frozen.get(&row.name)?;
            (was != row.frozen_elements as u64).then_some((row, was))
        });
        Ok(changed.next().map(|(row, was)| Warning::FreezingChanged {
            weights: 1 + changed.count(),
            first: row.name.clone(),
            was,
            now: row.frozen_elements as u64,
        }))
    }

    /// Refuses to replace a finished model by one of fewer steps, as a resume would if later checkpoints
    /// were damaged or deleted.
    pub fn check_keeps_model(&self, recipe: &RunRecipe, steps: usize) -> Result<(), Error> {
        match self.reservation.summary().map(|summary| summary.steps) {
            Some(finished) if finished > steps && self.reservation.has_model() => Err(Error::file(
                &recipe.out,
                format!("holds a model of {finished} steps, which one of {steps} would replace"),
            )),
            _ => Ok(()),
        }
    }

    /// Returns a warning if another length of the run moves its schedule.
    pub fn jump_in_rate(&self, identity: &Identity, steps: usize) -> Option<Warning> {
        let step = self.step();
        let metrics = self.reservation.metrics();
        let line = metrics.iter().find(|line| line.step == step && step > 0)?;
        let was = line.lr;
        let is_moved = (identity.lr_at(step, steps) - was).abs() > 1e-6 * was;
        (is_moved && step < steps).then(|| Warning::RateJumps {
            step,
            steps,
            was,
            now: identity.lr_at(step + 1, steps),
        })
    }
}

/// Returns the latest usable checkpoint, and adds the first fault of each later one to `faults`.
fn latest_in(
    folder: &Path,
    base: &Pretrained,
    faults: &mut Vec<Error>,
) -> Result<Option<Saved>, Error> {
    for (_, path) in Run::new(folder).steps()?.into_iter().rev() {
        match Saved::open(&path, base) {
            Ok(saved) => return Ok(Some(saved)),
            Err(error @ Error::NewerRun { .. }) => return Err(error),
            Err(
                error @ Error::Weights(burn_shard_format::Error::Newer {
                    is_intact: true, ..
                }),
            ) => return Err(error),
            Err(fault) => faults.push(fault),
        }
    }
    Ok(None)
}
