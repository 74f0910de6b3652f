//! What a fine-tuning run minimises.

mod micro_batch;

use burn::prelude::*;
use serde_json::Value;

use crate::{Error, Pretrained, rows::Encoded};
pub use micro_batch::MicroBatch;

/// A loss of your own for [`Finetune::run_with`](crate::Finetune::run_with), and the rows that it needs.
///
/// All else stays as in any run: the data files and the chat template, devices, micro-batches, packing,
/// LoRA, perturbation, evaluation, checkpoints and resuming. A batch size then counts examples, and the
/// `loss` and `eval_loss` of the metrics are this one.
///
/// This is direct preference optimisation, which the repository's `examples/dpo.rs` checks against
/// PyTorch:
///
/// ```no_run
/// use std::sync::atomic::AtomicBool;
///
/// use burn::{prelude::*, tensor::activation::log_sigmoid};
/// use burn_shard_llm::{CausalLm, Error, Example, Finetune, Mean, MicroBatch, Objective, Pretrained};
/// use serde_json::{Value, json};
///
/// struct Dpo(Option<CausalLm>);
///
/// impl Objective for Dpo {
///     fn name(&self) -> String {
///         "DPO".into()
///     }
///
///     fn fields(&self) -> &[&str] {
///         &["prompt", "chosen", "rejected"]
///     }
///
///     fn example(&self, record: Value) -> Result<Example, String> {
///         let row = |reply: &str| json!({"prompt": record["prompt"], "completion": record[reply]});
///         Ok(Example::new([row("chosen"), row("rejected")]))
///     }
///
///     fn mean(&self) -> Mean {
///         Mean::OverExamples
///     }
///
///     fn start(&mut self, base: &Pretrained, device: &Device) -> Result<(), Error> {
///         self.0 = Some(base.load(device)?);
///         Ok(())
///     }
///
///     fn loss(&self, batch: &MicroBatch<'_>) -> Tensor<1> {
///         let reference = batch.with_frozen(self.0.as_ref().unwrap());
///         let gains = (reference.token_losses() - batch.token_losses()).sum_dim(1).reshape([-1, 2]);
///         let margins = gains.clone().narrow(1, 0, 1) - gains.narrow(1, 1, 1);
///         -log_sigmoid(margins * 0.1).flatten(0, 1)
///     }
/// }
///
/// let settings = Finetune::new("HuggingFaceTB/SmolLM2-135M-Instruct", "pairs.jsonl", "runs/dpo");
/// println!("{}", settings.plan_with(&Dpo(None), |_| ())?);
/// settings.run_with(&mut Dpo(None), &AtomicBool::new(false), |_| ())?;
/// # Ok::<(), Error>(())
/// ```
pub trait Objective: Sync {
    /// Tells this loss from others, so put its settings into it too. A run resumes only under the name
    /// that it began with.
    fn name(&self) -> String;

    /// The fields that it reads of each record, in lower case. A record that lacks one is an error, and
    /// any other field gets a warning. By default it gets all, and they are those of a usual row.
    fn fields(&self) -> &[&str] {
        &[]
    }

    /// Turns a record of the data into rows. By default the record is the one row. An error stops the run
    /// before training, and is shown with the record's file and line.
    fn example(&self, record: Value) -> Result<Example, String> {
        Ok(Example::new([record]))
    }

    /// What a step's sum is divided by. By default, its target tokens.
    fn mean(&self) -> Mean {
        Mean::OverTokens
    }

    /// Loads what the loss needs, such as a reference model, once the input is checked. It is called at
    /// a resume too. `base` is the model as it was before any training, and `device` is the run's,
    /// without autodiff. What it loads is not in the run's [plan](crate::Plan) of its memory.
    fn start(&mut self, _base: &Pretrained, _device: &Device) -> Result<(), Error> {
        Ok(())
    }

    /// The terms of a micro-batch's loss, in `f32` and of any number. Do not average them: those of all a
    /// step's micro-batches are added up, and divided as [`Objective::mean`] says.
    fn loss(&self, batch: &MicroBatch<'_>) -> Tensor<1>;
}

/// What the sum of a step's [loss](Objective) is divided by. That trait has an example.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mean {
    /// The number of its target tokens.
    OverTokens,
    /// The number of its examples.
    OverExamples,
}

impl Mean {
    pub(crate) fn count(self, examples: &[Encoded]) -> usize {
        match self {
            Self::OverTokens => examples.iter().map(Encoded::target_count).sum(),
            Self::OverExamples => examples.len(),
        }
    }
}

/// The rows that an [`Objective`] makes of one record. They stay together in one micro-batch, and if
/// any of them has no token to predict, all are passed over. [`MicroBatch`] has an example.
#[derive(Clone, Debug)]
pub struct Example {
    pub(crate) rows: Vec<Value>,
    pub(crate) data: Value,
}

impl Example {
    /// Each row is an object of one of the usual [formats](crate::RowFormat).
    pub fn new(rows: impl IntoIterator<Item = Value>) -> Self {
        Self {
            rows: rows.into_iter().collect(),
            data: Value::Null,
        }
    }

    /// Adds anything else that the loss needs, such as a reward. [`MicroBatch::data`] gives it back.
    #[must_use]
    pub fn with_data(self, data: impl Into<Value>) -> Self {
        Self {
            data: data.into(),
            ..self
        }
    }
}

/// The usual loss.
pub(crate) struct CrossEntropy;

impl Objective for CrossEntropy {
    fn name(&self) -> String {
        "cross-entropy".to_owned()
    }

    fn loss(&self, batch: &MicroBatch<'_>) -> Tensor<1> {
        batch.arranged_losses()
    }
}
