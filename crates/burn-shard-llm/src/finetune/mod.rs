//! A fine-tuning run, from a model and a data file to a folder of results.

mod order;
mod output;
mod schedule;
mod settings;
mod trainer;

use std::time::Instant;

use burn::tensor::Device;
use burn_shard::Mesh;

use order::Order;
use output::Output;
pub use output::{MemberSummary, StepMetrics, Summary};
pub use schedule::Schedule;
pub use settings::Finetune;
use trainer::Trainer;

use crate::{Error, Pretrained, data::Dataset};

/// What a run tells its caller as it goes.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// Something that takes a while has begun.
    Status(&'a str),
    /// Something that the user should know, although the run goes on.
    Warning(&'a str),
    /// All input is checked, and the model is loaded.
    #[non_exhaustive]
    Started {
        /// The number of steps to come.
        steps: usize,
        /// The number of weights' elements.
        parameters: usize,
        /// The number of rows in the data.
        rows: usize,
    },
    /// A step is done.
    Step(&'a StepMetrics),
}

impl Finetune {
    /// Trains, and writes `metrics.jsonl`, `summary.json` and `model` into the output folder. That
    /// folder is not touched until the settings, the devices, the model and every row are checked.
    pub fn run(&self, mut notify: impl FnMut(Event<'_>)) -> Result<Summary, Error> {
        self.validate()?;
        Output::check_free(&self.out)?;
        let mesh = self.devices.mesh()?;

        notify(Event::Status(&format!("opening {}", self.model.display())));
        let pretrained = Pretrained::open(&self.model)?;
        let data = self.read_data(&pretrained, &mut |text| notify(Event::Warning(text)))?;
        let order = Order::new(self, data.rows.len())?;
        let warmup = self
            .warmup
            .unwrap_or(self.schedule.default_warmup(order.steps()));

        let device = mesh
            .as_ref()
            .map_or_else(Device::flex, Mesh::device)
            .autodiff();
        let model = pretrained.load_noting(&device, &mut |name| {
            notify(Event::Warning(&format!(
                "`{name}` holds a NaN or an infinity"
            )));
        })?;
        let mut output = Output::create(&self.out)?;
        let (steps, parameters) = (order.steps(), pretrained.parameters());
        notify(Event::Started {
            steps,
            parameters,
            rows: data.rows.len(),
        });

        let mut trainer = Trainer::new(self, model, device, mesh);
        for (indices, step) in order.zip(1..) {
            let start = Instant::now();
            let rows: Vec<_> = indices.into_iter().map(|index| &data.rows[index]).collect();
            let lr = self.lr * self.schedule.factor(step, steps, warmup);
            let outcome;
            (trainer, outcome) = trainer
                .step(&rows, lr)
                .map_err(|problem| Error::Step { step, problem })?;
            if outcome.tokens == 0 {
                notify(Event::Warning(&format!(
                    "step {step} has no token to predict, and is skipped"
                )));
            }
            let metrics = StepMetrics {
                step,
                loss: outcome.loss,
                grad_norm: outcome.grad_norm,
                lr,
                tokens: outcome.tokens,
                seconds: start.elapsed().as_secs_f64(),
            };
            output.record(&metrics)?;
            notify(Event::Step(&metrics));
        }

        let (model, summary) = trainer.finish(parameters)?;
        notify(Event::Status(&format!(
            "writing {}",
            output.model_folder().display()
        )));
        pretrained.export(&model, output.model_folder())?;
        output.finish(&summary)?;
        Ok(summary)
    }

    fn read_data(&self, model: &Pretrained, warn: &mut dyn FnMut(&str)) -> Result<Dataset, Error> {
        let context = model.config.model.context;
        let max_tokens = self.seq_len.unwrap_or(context);
        if max_tokens > context {
            return Err(Error::Setting(format!(
                "the sequence length {max_tokens} is more than the model's {context} positions"
            )));
        }
        let data = Dataset::read(&self.data, model, max_tokens)?;

        let longest = data
            .rows
            .iter()
            .map(|row| row.inputs.len())
            .max()
            .unwrap_or(0);
        if let Some(window) = model.config.window.filter(|window| longest > *window) {
            return Err(Error::Setting(format!(
                "rows are longer than the model's sliding window, which is not implemented: set \
                 the sequence length to {window} or less"
            )));
        }
        let (rows, truncated) = (data.rows.len(), data.truncated);
        if truncated > 0 {
            warn(&format!(
                "{truncated} of {rows} rows are cut to {max_tokens} tokens"
            ));
        }
        let empty = data
            .rows
            .iter()
            .filter(|row| row.targets.is_empty())
            .count();
        if empty > 0 {
            warn(&format!("{empty} of {rows} rows have no token to predict"));
        }
        Ok(data)
    }
}
