//! The course of a run: its start or resume, and its steps and saves.

mod finish;

use std::{
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Instant,
};

use burn_shard::{Checkpoints, FrozenSet};

use super::{
    Event, Finetune, Notify, Outcome, StepMetrics,
    card::Card,
    disk::{is_full, patiently},
    inputs::{Inputs, Start},
    order::Order,
    state::State,
    trainer::Trainer,
};
use crate::{Error, Evaluation, Objective, evaluate::evaluate};

pub(super) struct Session<'a> {
    settings: &'a Finetune,
    inputs: &'a Inputs,
    notify: Notify<'a>,
    state: State<'a>,
    order: Order,
    has_exploded: bool,
}

impl<'a> Session<'a> {
    pub fn start(
        settings: &'a Finetune,
        objective: &'a dyn Objective,
        inputs: &'a Inputs,
        start: Start,
        notify: Notify<'a>,
    ) -> Result<Self, Error> {
        let identity = start.identity(settings, objective, inputs)?;
        let (earlier, order) = (start.earlier, start.order);
        let step = earlier.step();
        let mut checkpoints = Checkpoints::new(earlier.claim.checkpoints());
        if let Some(keep) = settings.keep {
            checkpoints = checkpoints.with_keep(keep);
        }
        let mut output = earlier.claim.into_output()?;

        let mut warn = |text: &str| notify(Event::Warning(text));
        let device = inputs.hardware.device.clone().autodiff();
        let mut model = settings.set_up(&inputs.pretrained, &device)?;
        inputs.storages.mark(&mut model)?;
        if earlier.checkpoint.is_none() {
            model = inputs.pretrained.fill(model, &inputs.storages, &mut warn)?;
        }
        let mut trainer = Trainer::new(settings, objective, &inputs.hardware, model)?;
        let mut resumed = None;
        if let Some((checkpoint, progress)) = earlier.checkpoint {
            resumed = Some(checkpoint.folder().to_owned());
            trainer.resume(checkpoint.with_frozen_set(FrozenSet::AsInModule))?;
            if order.steps() == step {
                trainer.summary = progress.summary;
            }
        }
        trainer.set_policy()?;
        output.begin(step, &identity, &mut warn)?;
        if let Some(folder) = &resumed {
            let status = format!("resuming from {}", folder.display());
            notify(Event::Status(&status));
        }
        // The best step's checkpoint lasts only until there is a better one.
        let saved = resumed.filter(|folder| !folder.starts_with(output.best()));
        let state = State {
            settings,
            inputs,
            output,
            card: Card::new(settings, objective, inputs, &identity),
            best: earlier.best,
            identity,
            trainer,
            step,
            rows_taken: order.taken(),
            checkpoints,
            saving: None,
            saved: saved.map(|folder| (step, folder)),
        };
        Ok(Self {
            settings,
            inputs,
            notify,
            state,
            order,
            has_exploded: false,
        })
    }

    pub fn run(mut self, stop: &AtomicBool) -> Result<Outcome, Error> {
        let (done, steps) = (self.state.step, self.order.steps());
        (self.notify)(Event::Started { done, steps });
        if done == 0 {
            self.evaluate()?;
        }
        for step in done..steps {
            if stop.load(Relaxed) {
                let checkpoint = (step > 0).then(|| self.save_now()).transpose()?;
                patiently(self.notify, || self.state.output.plot())?;
                return Ok(Outcome::Stopped { step, checkpoint });
            }
            self.take_step(step + 1, steps)?;
            if is_due(self.settings.save_every, step + 1) {
                patiently(self.notify, || self.state.begin_save())?;
            }
        }
        self.finish()
    }

    fn take_step(&mut self, step: usize, steps: usize) -> Result<(), Error> {
        let mut start = Instant::now();
        let examples = self.inputs.data.examples(self.order.next_rows())?;
        let lr = self.settings.lr_at(step, steps);
        let mut metrics = match self.state.train(step == steps, &examples, lr) {
            // The save of the step before has failed, and the weights are still that step's.
            Err(error) if is_full(&error) => {
                self.save_now()?;
                start = Instant::now();
                self.state.train(step == steps, &examples, lr)?
            }
            result => result?,
        };
        metrics.seconds = start.elapsed().as_secs_f64();
        self.state.rows_taken = self.order.taken();

        self.warn_about(&metrics);
        if step == steps || is_due(self.settings.eval_every, step) {
            metrics.eval_loss = self.evaluate()?.map(|evaluation| evaluation.loss);
        }
        patiently(self.notify, || self.state.output.record(&metrics))?;
        patiently(self.notify, || self.state.output.chart(&metrics))?;
        if let Some(loss) = metrics.eval_loss.filter(|_| self.settings.keep_best) {
            patiently(self.notify, || self.state.keep_if_best(loss))?;
        }
        (self.notify)(Event::Step(&metrics));
        if let Some(profile) = self.state.trainer.profile.take() {
            (self.notify)(Event::Profiled(&profile));
        }
        Ok(())
    }

    fn warn_about(&mut self, metrics: &StepMetrics) {
        let warning = match (metrics.loss, metrics.perturbed_loss) {
            (None, _) => format!(
                "step {} has no token to predict, and is skipped",
                metrics.step
            ),
            (Some(clean), Some(perturbed))
                if perturbed > 2.0 * clean + 1.0 && !self.has_exploded =>
            {
                self.has_exploded = true;
                format!(
                    "at step {} the perturbation makes the loss explode from {clean:.2} to {perturbed:.2}: \
                     try a smaller --perturb-eps",
                    metrics.step
                )
            }
            _ => return,
        };
        (self.notify)(Event::Warning(&warning));
    }

    fn evaluate(&mut self) -> Result<Option<Evaluation>, Error> {
        let Some(data) = &self.inputs.eval_data else {
            return Ok(None);
        };
        let evaluation = evaluate(
            self.state.trainer.model(),
            self.state.trainer.objective,
            data,
            &self.inputs.hardware,
            self.settings.rows_per_pass(),
            self.settings.pack,
        )?;
        (self.notify)(Event::Evaluated {
            step: self.state.step,
            evaluation,
        });
        self.state.trainer.summary.eval = Some(evaluation);
        Ok(Some(evaluation))
    }

    fn save_now(&mut self) -> Result<PathBuf, Error> {
        if self.state.needs_save() {
            let status = format!("saving step {}", self.state.step);
            (self.notify)(Event::Status(&status));
        }
        patiently(self.notify, || self.state.save())
    }
}

fn is_due(every: Option<usize>, step: usize) -> bool {
    every.is_some_and(|every| step.is_multiple_of(every))
}
