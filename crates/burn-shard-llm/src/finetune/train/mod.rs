//! The course of a run: its start or resume, and its steps and saves.

mod batch;
mod card;
mod finish;
mod saver;
mod state;
mod trainer;

use std::{
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Instant,
};

use card::Card;
use saver::{Reason, Saver};
use state::RunState;
use trainer::Trainer;

use super::{
    folder::patiently,
    prepare::{Order, PreparedRun, Start},
    report::Notify,
    settings::RunRecipe,
};
use crate::{
    Error, Evaluation, Event, ExportDtype, Objective, Outcome, StepMetrics, Warning,
    evaluate::evaluate,
};

pub(crate) struct Session<'a> {
    recipe: &'a RunRecipe,
    prepared: &'a PreparedRun,
    notify: Notify<'a>,
    state: RunState<'a>,
    order: Order,
    /// Why the save that is under way was begun.
    reason: Reason,
    has_exploded: bool,
    /// Whether the trainer has the best step's weights, which must not be saved as the last step's.
    has_gone_back: bool,
}

impl<'a> Session<'a> {
    pub fn start(
        objective: &'a dyn Objective,
        prepared: &'a PreparedRun,
        start: Start,
        notify: Notify<'a>,
    ) -> Result<Self, Error> {
        let recipe = &prepared.recipe;
        let earlier = start.earlier;
        let step = earlier.step();
        let checkpoints = earlier.reservation.checkpoints();
        let output = earlier.reservation.open()?;

        let device = prepared.hardware.device.clone().autodiff();
        let mut model = recipe.set_up(&prepared.pretrained, &start.identity.choices, &device)?;
        prepared.storages.mark(&mut model)?;
        let mut to_load = earlier.best_elsewhere.iter().chain(&earlier.latest);
        if earlier.latest.is_none() || to_load.any(|saved| saved.damage.is_some()) {
            let base = &prepared.pretrained;
            model = base.fill(model, &prepared.storages, &mut |_| ())?;
        }
        // The best step's checkpoint lasts only until there is a better one.
        let intact = earlier.latest.iter().filter(|saved| saved.damage.is_none());
        let mut folders = intact.map(|saved| saved.checkpoint.folder().to_owned());
        let saved = folders.find(|folder| folder.starts_with(&checkpoints));
        let saved = saved.map(|folder| (step as u64, folder));
        let mut state = RunState {
            prepared,
            output,
            card: Card::new(objective, prepared, &start.identity),
            best: earlier.best,
            trainer: Trainer::new(prepared, &start.identity.choices, objective, model)?,
            identity: start.identity,
            step,
            rows_taken: start.order.taken(),
            saver: Saver::new(recipe, checkpoints, saved),
        };
        if let Some((saved, best)) = earlier.best_elsewhere.zip(state.best.clone()) {
            state.trainer.resume(&saved)?;
            patiently(notify, || state.write_best(best.clone(), &saved.bookmark))?;
        }
        if let Some(saved) = &earlier.latest {
            state.trainer.resume(saved)?;
            let status = format!("resuming from {}", saved.checkpoint.folder().display());
            notify(Event::Status(&status));
        }
        state.trainer.set_policy()?;
        state.output.begin(step, &state.identity, notify)?;
        Ok(Self {
            recipe,
            prepared,
            notify,
            state,
            order: start.order,
            reason: Reason::Asked,
            has_exploded: false,
            has_gone_back: false,
        })
    }

    pub fn run(mut self, stop: &AtomicBool) -> Result<Outcome, Error> {
        self.train(stop).inspect_err(|error| self.save_after(error))
    }

    fn train(&mut self, stop: &AtomicBool) -> Result<Outcome, Error> {
        let done = self.state.step;
        let steps = self.order.steps();
        (self.notify)(Event::Started { done, steps });
        if done == 0 {
            self.evaluate_first()?;
        } else if done == steps {
            let metrics = self.state.output.metrics()?;
            if metrics.last().is_none_or(|line| line.eval_loss.is_none()) {
                self.evaluate()?;
            }
        }
        for step in done..steps {
            if stop.load(Relaxed) {
                let mut checkpoint = None;
                if step > 0 {
                    checkpoint = Some(self.save_now(Reason::Asked)?);
                    patiently(self.notify, || self.state.output.plot())?;
                }
                return Ok(Outcome::Stopped { step, checkpoint });
            }
            let start = Instant::now();
            self.take_step(step + 1, steps)?;
            self.reason = if is_due(self.recipe.save_every, step + 1) {
                Reason::Asked
            } else if step + 1 < steps && self.state.saver.is_due(start.elapsed()) {
                Reason::Clock
            } else {
                continue;
            };
            patiently(self.notify, || self.state.begin_save(self.reason))?;
        }
        self.finish()
    }

    /// Keeps the steps so far, if the devices and the disk still allow it.
    fn save_after(&mut self, error: &Error) {
        if self.state.step == 0 || self.has_gone_back {
            return;
        }
        let saved = match error.is_disk_full() {
            // It has been waited for already.
            true => self.state.save(Reason::Failure),
            false => self.save_now(Reason::Failure),
        };
        let is_export = self.state.step == self.order.steps()
            && matches!(error, Error::Mesh(burn_shard::Error::Checkpoint(_)));
        let is_narrow = self.recipe.export_dtype != ExportDtype::F32;
        let step = self.state.step;
        (self.notify)(Event::Warning(match saved {
            Ok(folder) if is_export && is_narrow => Warning::SavedAfterFailedExport(folder),
            Ok(folder) => Warning::SavedAfterFailure(folder),
            Err(source) => Warning::NotSaved { step, source },
        }));
    }

    fn evaluate_first(&mut self) -> Result<(), Error> {
        let start = Instant::now();
        let Some(evaluation) = self.evaluate()? else {
            return Ok(());
        };
        self.record(&StepMetrics {
            eval_loss: Some(evaluation.loss),
            seconds: start.elapsed().as_secs_f64(),
            ..StepMetrics::default()
        })
    }

    fn record(&mut self, metrics: &StepMetrics) -> Result<(), Error> {
        patiently(self.notify, || self.state.output.record(metrics))?;
        patiently(self.notify, || self.state.output.chart(metrics))
    }

    fn take_step(&mut self, step: usize, steps: usize) -> Result<(), Error> {
        let mut start = Instant::now();
        let examples = self.prepared.data.examples(self.order.next_rows())?;
        let lr = self.state.identity.lr_at(step, steps);
        let halvings = self.state.trainer.halvings;
        let mut metrics = match self.state.train(&examples, lr) {
            // The save of the step before has failed, and the weights are still that step's.
            Err(error) if error.is_disk_full() && !matches!(error, Error::Step { .. }) => {
                self.save_now(self.reason)?;
                start = Instant::now();
                self.state.train(&examples, lr)?
            }
            result => result?,
        };
        metrics.seconds = start.elapsed().as_secs_f64();
        self.state.rows_taken = self.order.taken();

        if self.state.trainer.halvings > halvings {
            let eps = 0.5f64.powi(self.state.trainer.halvings);
            let status = format!(
                "from step {step}, the perturbation has the size {eps}, since a larger one would raise the loss by half"
            );
            (self.notify)(Event::Status(&status));
        }
        self.warn_about(&metrics);
        let is_evaluated = step == steps || is_due(self.recipe.eval_every, step);
        let evaluation = match is_evaluated {
            true => self.evaluate(),
            false => Ok(None),
        };
        // The step is taken, even if its evaluation has failed.
        metrics.eval_loss = evaluation.iter().flatten().map(|own| own.loss).next();
        self.record(&metrics)?;
        evaluation?;
        if let Some(loss) = metrics.eval_loss.filter(|_| self.recipe.keep_best) {
            patiently(self.notify, || self.state.keep_if_best(loss))?;
        }
        (self.notify)(Event::Step(&metrics));
        if let Some(profile) = self.state.trainer.profile.take() {
            (self.notify)(Event::Profiled(&profile));
        }
        Ok(())
    }

    fn warn_about(&mut self, metrics: &StepMetrics) {
        let step = metrics.step;
        let warning = match (metrics.loss, metrics.perturbed_loss) {
            (None, _) => Warning::StepSkipped { step },
            (Some(clean), Some(perturbed))
                if perturbed > 2.0 * clean + 1.0 && !self.has_exploded =>
            {
                self.has_exploded = true;
                Warning::LossExplodes {
                    step,
                    clean,
                    perturbed,
                }
            }
            _ => return,
        };
        (self.notify)(Event::Warning(warning));
    }

    fn evaluate(&mut self) -> Result<Option<Evaluation>, Error> {
        let Some(data) = &self.prepared.eval_data else {
            return Ok(None);
        };
        let evaluation = evaluate(
            self.state.trainer.model(),
            self.state.trainer.objective,
            data,
            &self.prepared.hardware,
            self.recipe.passes().micro_batch,
            self.recipe.pack,
        )?;
        let step = self.state.step;
        (self.notify)(Event::Evaluated { step, evaluation });
        self.state.trainer.summary.eval = Some(evaluation);
        Ok(Some(evaluation))
    }

    fn save_now(&mut self, reason: Reason) -> Result<PathBuf, Error> {
        if self.state.needs_save() {
            let status = format!("saving step {}", self.state.step);
            (self.notify)(Event::Status(&status));
        }
        patiently(self.notify, || self.state.save(reason))
    }
}

fn is_due(every: Option<usize>, step: usize) -> bool {
    every.is_some_and(|every| step.is_multiple_of(every))
}
