//! The course of a run: its start or resume, its steps and saves, and its end.

use std::{
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Instant,
};

use burn::tensor::Device;
use burn_shard::{Checkpoint, Checkpoints, Consolidation, FrozenSet, Saving, Snapshot};
use serde::{Deserialize, Serialize};

use super::{
    Event, Finetune, Outcome, Plan, StepMetrics, Summary, identity::Identity, order::Order,
    output::Output, trainer::Trainer,
};
use crate::{
    Error, Evaluation, Pretrained, data::Dataset, devices::Hardware, evaluate::evaluate,
    hf::consolidate,
};

type Notify<'a> = &'a mut dyn FnMut(Event<'_>);

/// All that is read and checked before anything is written.
pub(super) struct Inputs {
    hardware: Hardware,
    pretrained: Pretrained,
    data: Dataset,
    eval_data: Option<Dataset>,
    pub plan: Plan,
}

impl Inputs {
    pub fn read(settings: &Finetune, notify: Notify<'_>) -> Result<Self, Error> {
        settings.validate()?;
        Output::check_free(&settings.out, settings.resume)?;
        let hardware = Hardware::new(&settings.devices, settings.precision)?;
        notify(Event::Status(&format!(
            "opening {}",
            settings.model.display()
        )));
        let pretrained = Pretrained::open(&settings.model)?;

        let lazy = settings.set_up(pretrained.config.model.init(&Device::flex().autodiff()))?;
        settings.training(&pretrained.config.model)?.check(&lazy)?;
        let mut read = |path| {
            let warn = &mut |text: &str| notify(Event::Warning(text));
            Dataset::read(
                path,
                &pretrained,
                settings.data_format,
                settings.seq_len,
                warn,
            )
        };
        let data = read(&settings.data)?;
        let eval_data = settings.eval_data.as_deref().map(read).transpose()?;
        let plan = Plan::new(settings, &lazy, &data, hardware.members())?;
        Ok(Self {
            hardware,
            pretrained,
            data,
            eval_data,
            plan,
        })
    }
}

/// What a checkpoint holds beside the model and the optimizer. Later releases must read it.
#[derive(Serialize, Deserialize)]
struct Progress {
    identity: Identity,
    rows_taken: usize,
    summary: Summary,
}

pub(super) struct Session<'a> {
    settings: &'a Finetune,
    inputs: &'a Inputs,
    notify: Notify<'a>,
    output: Output,
    identity: Identity,
    checkpoints: Checkpoints,
    trainer: Trainer<'a>,
    order: Order,
    step: usize,
    saving: Option<Saving>,
    /// The latest checkpoint, and its step.
    saved: Option<(usize, PathBuf)>,
    has_exploded: bool,
}

impl<'a> Session<'a> {
    pub fn start(
        settings: &'a Finetune,
        inputs: &'a Inputs,
        notify: Notify<'a>,
    ) -> Result<Self, Error> {
        let mut warn = |text: &str| notify(Event::Warning(text));
        let (identity, pretrained) = (
            Identity::new(settings, &inputs.pretrained, &inputs.data),
            &inputs.pretrained,
        );
        let mut output = Output::claim(&settings.out, settings.resume, &identity)?;
        let mut checkpoints = Checkpoints::new(output.checkpoints());
        if let Some(keep) = settings.keep {
            checkpoints = checkpoints.with_keep(keep);
        }
        let checkpoint = checkpoints
            .latest_intact(|fault| warn(&format!("passing over a damaged checkpoint: {fault}")))?;
        let progress = checkpoint
            .as_ref()
            .map(Checkpoint::state::<Progress>)
            .transpose()?;
        let step = checkpoint
            .as_ref()
            .map_or(0, |checkpoint| checkpoint.step() as usize);
        if let Some(progress) = &progress {
            identity.check_continues(&progress.identity, &settings.out)?;
            identity
                .changes_since(&progress.identity)
                .for_each(|change| warn(&change));
        }
        let order = Order::new(
            settings,
            inputs.data.len(),
            step,
            progress.as_ref().map_or(0, |p| p.rows_taken),
        )?;

        let device = inputs.hardware.device.clone().autodiff();
        let model = match checkpoint {
            Some(_) => pretrained.config.model.init(&device),
            None => pretrained.load_warning(&device, &mut warn)?,
        };
        let mut trainer = Trainer::new(settings, &inputs.hardware, settings.set_up(model)?)?;
        let saved = checkpoint
            .as_ref()
            .map(|checkpoint| (step, checkpoint.folder().to_owned()));
        if let Some((checkpoint, progress)) = checkpoint.zip(progress) {
            trainer.resume(checkpoint.with_frozen_set(FrozenSet::AsInModule))?;
            if order.steps() == step {
                trainer.summary = progress.summary;
            }
        }
        trainer.set_policy()?;
        output.begin(step, &identity, &mut warn)?;
        if let Some((_, folder)) = &saved {
            notify(Event::Status(&format!(
                "resuming from {}",
                folder.display()
            )));
        }
        let (saving, has_exploded) = (None, false);
        Ok(Self {
            settings,
            inputs,
            notify,
            output,
            identity,
            checkpoints,
            trainer,
            order,
            step,
            saving,
            saved,
            has_exploded,
        })
    }

    pub fn run(mut self, stop: &AtomicBool) -> Result<Outcome, Error> {
        let steps = self.order.steps();
        (self.notify)(Event::Started {
            done: self.step,
            steps,
        });
        if self.step == 0 {
            self.evaluate()?;
        }
        while self.step < steps {
            if stop.load(Relaxed) {
                let checkpoint = (self.step > 0).then(|| self.save_now()).transpose()?;
                self.output.plot()?;
                return Ok(Outcome::Stopped {
                    step: self.step,
                    checkpoint,
                });
            }
            self.take_step(steps)?;
            if self
                .settings
                .save_every
                .is_some_and(|every| self.step.is_multiple_of(every))
            {
                self.begin_save()?;
            }
        }
        self.finish()
    }

    fn take_step(&mut self, steps: usize) -> Result<(), Error> {
        let (start, step) = (Instant::now(), self.step + 1);
        let rows = self.inputs.data.rows(self.order.next_rows())?;
        let warmup = self
            .settings
            .warmup
            .unwrap_or(self.settings.schedule.default_warmup(steps));
        let lr = self.settings.peak_lr() * self.settings.schedule.factor(step, steps, warmup);
        // A save overlaps the passes. Waiting for it before the update means that nothing is copied.
        let (saving, saved) = (&mut self.saving, &mut self.saved);
        let mut metrics = self.trainer.step(step, step == steps, &rows, lr, &mut || {
            wait(saving, saved, step - 1)
        })?;
        (self.step, metrics.seconds) = (step, start.elapsed().as_secs_f64());

        self.warn_about(&metrics);
        if step == steps
            || self
                .settings
                .eval_every
                .is_some_and(|every| step.is_multiple_of(every))
        {
            metrics.eval_loss = self.evaluate()?.map(|evaluation| evaluation.loss);
        }
        self.output.record(&metrics)?;
        (self.notify)(Event::Step(&metrics));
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
            self.trainer.model(),
            data,
            &self.inputs.hardware,
            self.settings.rows_per_pass(),
        )?;
        (self.notify)(Event::Evaluated {
            step: self.step,
            evaluation,
        });
        self.trainer.summary.eval = Some(evaluation);
        Ok(Some(evaluation))
    }

    fn weights(&self) -> Result<Snapshot, Error> {
        self.inputs.pretrained.snapshot(
            self.trainer.model(),
            self.settings.lora.as_ref().map(|lora| lora.scale()),
        )
    }

    fn begin_save(&mut self) -> Result<(), Error> {
        // A resume cuts the metrics back to the checkpoint, so they must not be behind it.
        self.output.sync()?;
        let (identity, summary) = (self.identity.clone(), self.trainer.summary.clone());
        let progress = Progress {
            identity,
            rows_taken: self.order.taken(),
            summary,
        };
        let snapshot = self
            .weights()?
            .with_optimizer(&self.trainer.optimizer)?
            .with_state(&progress)?;
        self.saving = Some(
            self.checkpoints
                .write_in_background(self.step as u64, snapshot),
        );
        Ok(())
    }

    /// The folder of this step's checkpoint, once it is durable.
    fn save_now(&mut self) -> Result<PathBuf, Error> {
        if self.saving.is_none()
            && self
                .saved
                .as_ref()
                .is_none_or(|(step, _)| *step != self.step)
        {
            (self.notify)(Event::Status(&format!("saving step {}", self.step)));
            self.begin_save()?;
        }
        wait(&mut self.saving, &mut self.saved, self.step)?;
        Ok(self.saved.clone().expect("a save has ended").1)
    }

    fn finish(mut self) -> Result<Outcome, Error> {
        (self.notify)(Event::Status(&format!(
            "writing {}",
            self.settings.out.join("model").display()
        )));
        let keeps_checkpoints = self.settings.save_every.is_some() || self.settings.resume;
        let checkpoint = keeps_checkpoints.then(|| self.save_now()).transpose()?;
        self.output.replace("model", |folder| match checkpoint {
            Some(checkpoint) => {
                Ok(Checkpoint::open(checkpoint)?.consolidate(folder, Consolidation::new())?)
            }
            None => consolidate(self.weights()?, folder),
        })?;
        if let Some(lora) = &self.settings.lora {
            self.output.replace("adapter", |folder| {
                lora.export(self.trainer.model(), &self.inputs.pretrained, folder)
            })?;
        }
        let summary = Summary {
            parameters: self.inputs.plan.parameters,
            trainable_parameters: self.inputs.plan.trainable,
            ..self.trainer.summary
        };
        self.output.plot()?;
        self.output.finish(&summary)?;
        Ok(Outcome::Finished(summary))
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
