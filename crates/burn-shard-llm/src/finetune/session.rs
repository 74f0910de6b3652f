//! The course of a run: its start or resume, its steps and saves, and its end.

use std::{
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Instant,
};

use burn_shard::{Checkpoint, Checkpoints, Consolidation, FrozenSet};

use super::{
    Event, Finetune, Notify, Outcome, StepMetrics, Summary,
    disk::{is_full, patiently},
    inputs::{Inputs, Start},
    order::Order,
    state::State,
    trainer::Trainer,
};
use crate::{Error, Evaluation, Objective, evaluate::evaluate, hf::consolidate};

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
        let model = match earlier.checkpoint {
            Some(_) => inputs.pretrained.config.model.init(&device),
            None => inputs.pretrained.load_warning(&device, &mut warn)?,
        };
        let model = settings.set_up(model, &inputs.pretrained)?;
        let mut trainer = Trainer::new(settings, objective, &inputs.hardware, model)?;
        let mut saved = None;
        if let Some((checkpoint, progress)) = earlier.checkpoint {
            saved = Some((step, checkpoint.folder().to_owned()));
            trainer.resume(checkpoint.with_frozen_set(FrozenSet::AsInModule))?;
            if order.steps() == step {
                trainer.summary = progress.summary;
            }
        }
        trainer.set_policy()?;
        output.begin(step, &identity, &mut warn)?;
        if let Some((_, folder)) = &saved {
            let status = format!("resuming from {}", folder.display());
            notify(Event::Status(&status));
        }
        let state = State {
            settings,
            inputs,
            output,
            identity,
            trainer,
            step,
            rows_taken: order.taken(),
            checkpoints,
            saving: None,
            saved,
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

    fn finish(mut self) -> Result<Outcome, Error> {
        let status = format!("writing {}", self.settings.out.join("model").display());
        (self.notify)(Event::Status(&status));
        let checkpoint = (self.settings.keeps_checkpoints())
            .then(|| self.save_now())
            .transpose()?;
        let (state, pretrained) = (&self.state, &self.inputs.pretrained);
        let write_model = |folder: &Path| match &checkpoint {
            Some(checkpoint) => {
                Ok(Checkpoint::open(checkpoint)?.consolidate(folder, Consolidation::new())?)
            }
            None => consolidate(state.weights()?, folder),
        };
        patiently(self.notify, || state.output.replace("model", write_model))?;
        if let Some(lora) = &self.settings.lora {
            let write = |folder: &Path| lora.export(state.trainer.model(), pretrained, folder);
            patiently(self.notify, || state.output.replace("adapter", write))?;
        }
        let summary = Summary {
            steps: state.step,
            parameters: self.inputs.plan.parameters,
            trainable_parameters: self.inputs.plan.trainable,
            revision: pretrained.commit().map(str::to_owned),
            ..state.trainer.summary.clone()
        };
        patiently(self.notify, || state.output.plot())?;
        patiently(self.notify, || state.output.finish(&summary))?;
        Ok(Outcome::Finished(summary))
    }
}

fn is_due(every: Option<usize>, step: usize) -> bool {
    every.is_some_and(|every| step.is_multiple_of(every))
}
