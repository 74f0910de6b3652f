use std::fmt;

use burn::{prelude::*, tensor::FloatDType};
use serde_json::Value;

use crate::{
    CausalLm,
    devices::Hardware,
    rows::{Arrangement, Encoded},
};

/// The examples of one pass, and the model that is to be run on them.
///
/// Its tensors have a row for each row of each example, in their order, padded on the right to the
/// longest. That is so whether or not the run packs its rows. Each call of
/// [`token_losses`](MicroBatch::token_losses) or [`logits`](MicroBatch::logits) is a forward pass in
/// the run's precision, and gives `f32`.
///
/// ```
/// use burn::{prelude::*, tensor::activation::log_softmax};
/// use burn_shard_llm::{CausalLm, Example, MicroBatch};
/// use serde_json::{Value, json};
///
/// fn example(record: Value) -> Example {
///     Example::new([json!({"text": record["text"]})]).with_data(record["reward"].clone())
/// }
///
/// /// Each row's cross-entropy, weighted by its reward.
/// fn weighted(batch: &MicroBatch<'_>) -> Tensor<1> {
///     let losses: Tensor<1> = batch.token_losses().sum_dim(1).flatten(0, 1);
///     let rewards: Vec<f32> = batch.data().map(|reward| reward.as_f64().unwrap() as f32).collect();
///     Tensor::from_floats(rewards.as_slice(), &losses.device()) * losses
/// }
///
/// /// The cross-entropy with a teacher's distribution, at each target.
/// fn distilled(batch: &MicroBatch<'_>, teacher: &CausalLm) -> Tensor<1> {
///     let wanted = log_softmax(batch.with_frozen(teacher).logits(), 2).exp();
///     let losses = -(wanted * log_softmax(batch.logits(), 2)).sum_dim(2).squeeze_dim::<2>(2);
///     losses.mask_fill(batch.targets().lower_scalar(0), 0.0).flatten(0, 1)
/// }
/// ```
pub struct MicroBatch<'a> {
    model: CausalLm,
    examples: &'a [Encoded],
    arrangement: Arrangement<'a>,
    hardware: &'a Hardware,
    /// With autodiff if the pass has gradients.
    device: Device,
    /// FreeLB's, on the embedded tokens.
    offset: Option<Tensor<3>>,
}

impl<'a> MicroBatch<'a> {
    pub(crate) fn new(
        model: &CausalLm,
        examples: &'a [Encoded],
        hardware: &'a Hardware,
        pack: bool,
        device: &Device,
        offset: Option<Tensor<3>>,
    ) -> Self {
        Self {
            model: in_precision(model, hardware),
            examples,
            arrangement: Arrangement::new(examples, hardware.mesh.as_ref(), pack),
            hardware,
            device: device.clone(),
            offset,
        }
    }

    /// The cross-entropy of each target, as `[rows, tokens]`. It is 0 where there is none, so the sum of
    /// a row is minus the log-probability of its targets. The logits are never held all at once.
    pub fn token_losses(&self) -> Tensor<2> {
        let losses = self.arranged_losses().unsqueeze_dim(1);
        let losses = self.arrangement.by_row(losses).squeeze_dim(2);
        losses.mask_fill(self.targets().lower_scalar(0), 0.0)
    }

    /// The logits for each target, as `[rows, tokens, vocabulary]`. Those on padding mean nothing.
    pub fn logits(&self) -> Tensor<3> {
        let (inputs, _) = self.arrangement.tensors(&self.device, self.offset.clone());
        let (hidden, head) = self.model.hidden(inputs, None);
        let hidden = self.arrangement.by_row(hidden);
        let [rows, tokens, _] = hidden.dims();
        let logits = head.logits(hidden.flatten(0, 1)).cast(FloatDType::F32);
        let [_, vocabulary] = logits.dims();
        logits.reshape([rows, tokens, vocabulary])
    }

    /// The token that is to be predicted at each place, as `[rows, tokens]`, or -100 where there is none.
    pub fn targets(&self) -> Tensor<2, Int> {
        self.arrangement.targets_by_row(&self.device)
    }

    /// What [`Example::with_data`](crate::Example::with_data) gave each example, in their order.
    pub fn data(&self) -> impl ExactSizeIterator<Item = &'a Value> + use<'a> {
        self.examples.iter().map(|example| &example.data)
    }

    /// The same examples for another model, such as a reference or a teacher, which gets no gradients.
    pub fn with_frozen(&self, model: &CausalLm) -> Self {
        Self {
            model: in_precision(&model.valid(), self.hardware),
            arrangement: self.arrangement.clone(),
            device: self.device.clone().without_autodiff(),
            offset: None,
            ..*self
        }
    }

    /// The token losses as the pass has them, which is all that their sum needs.
    pub(crate) fn arranged_losses(&self) -> Tensor<1> {
        let (inputs, targets) = self.arrangement.tensors(&self.device, self.offset.clone());
        self.model.losses(inputs, targets)
    }
}

/// Returns the model in the run's precision, which shares its tensors.
fn in_precision(model: &CausalLm, hardware: &Hardware) -> CausalLm {
    let view = hardware.view(model);
    CausalLm::clone(&view.expect("the device was checked for the precision"))
}

impl fmt::Debug for MicroBatch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MicroBatch")
            .field("examples", &self.examples.len())
            .finish_non_exhaustive()
    }
}
