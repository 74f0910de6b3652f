use std::path::PathBuf;

use super::Schedule;
use crate::{Devices, Error};

/// The settings of a fine-tuning run. [`Finetune::run`] carries it out.
///
/// A step minimises the mean cross-entropy over all the target tokens of its rows, with AdamW and a
/// global clip. Its result does not depend on the devices or the micro-batch, beyond rounding.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Finetune {
    /// A model's folder or hub id.
    pub model: PathBuf,
    /// A JSONL file with rows of `text`, or of `input_ids` and optionally `labels`.
    pub data: PathBuf,
    /// The folder for the results, which must hold no other run.
    pub out: PathBuf,
    /// Where to train.
    pub devices: Devices,
    /// The number of steps. The rows wrap round.
    pub steps: Option<usize>,
    /// The number of passes over the data, in place of `steps`. With neither, there is one.
    pub epochs: Option<usize>,
    /// Rows a step, over all members.
    pub batch_size: usize,
    /// Rows a pass, over all members. By default, the whole batch.
    pub micro_batch: Option<usize>,
    /// The most tokens kept of a row. By default, the model's number of positions.
    pub seq_len: Option<usize>,
    /// The peak learning rate.
    pub lr: f64,
    /// How the learning rate falls after the warm-up.
    pub schedule: Schedule,
    /// Steps of linear warm-up. By default 3% of the steps, or none if the schedule is constant.
    pub warmup: Option<usize>,
    /// The decoupled decay of weights with two or more dimensions.
    pub weight_decay: f64,
    /// The limit of the gradient's global norm, or 0 for none.
    pub clip: f64,
    /// Decides the order of the rows.
    pub seed: u64,
    /// Whether each pass over the data takes a new order, rather than the file's.
    pub shuffle: bool,
}

impl Finetune {
    /// The default settings, whose fields can then be changed.
    pub fn new(
        model: impl Into<PathBuf>,
        data: impl Into<PathBuf>,
        out: impl Into<PathBuf>,
    ) -> Self {
        Self {
            model: model.into(),
            data: data.into(),
            out: out.into(),
            devices: Devices::Cpu(1),
            steps: None,
            epochs: None,
            batch_size: 8,
            micro_batch: None,
            seq_len: None,
            lr: 5e-5,
            schedule: Schedule::Cosine,
            warmup: None,
            weight_decay: 0.0,
            clip: 1.0,
            seed: 0,
            shuffle: true,
        }
    }

    pub(super) fn validate(&self) -> Result<(), Error> {
        const MAX_BATCH_SIZE: usize = 1 << 24;
        let invalid = |problem: String| Err(Error::Setting(problem));
        if self.steps.is_some() && self.epochs.is_some() {
            return invalid("give a number of steps or of epochs, not both".into());
        }
        if self.batch_size > MAX_BATCH_SIZE {
            return invalid(format!("the batch size must be at most {MAX_BATCH_SIZE}"));
        }
        for (what, value, least) in [
            ("the number of steps", self.steps, 1),
            ("the number of epochs", self.epochs, 1),
            ("the batch size", Some(self.batch_size), 1),
            ("the micro-batch", self.micro_batch, 1),
            ("the sequence length", self.seq_len, 2),
        ] {
            if let Some(value) = value.filter(|value| *value < least) {
                return invalid(format!("{what} must be at least {least}, not {value}"));
            }
        }
        for (what, value) in [
            ("the learning rate", self.lr),
            ("the weight decay", self.weight_decay),
            ("the clip", self.clip),
        ] {
            if !(0.0..f64::INFINITY).contains(&value) {
                return invalid(format!(
                    "{what} must be finite and not negative, not {value}"
                ));
            }
        }
        Ok(())
    }
}
