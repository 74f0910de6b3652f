use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Evaluation;

/// One line of `metrics.jsonl`.
///
/// [`Finetune`](crate::Finetune) has an example.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StepMetrics {
    /// From 1. With evaluation data, a line for step 0 has the first evaluation.
    pub step: usize,
    /// The mean loss of the clean weights before the update, unless the step had no target.
    pub loss: Option<f64>,
    /// The global norm of what the optimizer got, before clipping. For MeZO, the slope's size.
    pub grad_norm: Option<f64>,
    /// The loss of the last perturbed pass.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub perturbed_loss: Option<f64>,
    /// The learning rate.
    pub lr: f64,
    /// The number of target tokens.
    pub tokens: usize,
    /// From taking the rows to the finished update.
    pub seconds: f64,
    /// The loss on the evaluation data after the update, at the steps that measure it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval_loss: Option<f64>,
}

/// The content of `summary.json`. It covers the whole run, also after a resume.
///
/// [`Finetune`](crate::Finetune) has an example.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Summary {
    /// The steps of the whole run.
    pub steps: usize,
    /// The number of weights' elements, counting a tied weight once.
    pub parameters: usize,
    /// How many of them are not frozen.
    pub trainable_parameters: usize,
    /// How often each op had to gather its inputs and run whole.
    pub fallbacks: BTreeMap<String, u64>,
    /// What ran `matmul` and `attention`, as in a mesh's [report](burn_shard::Report::kernels).
    pub kernels: BTreeMap<String, String>,
    /// The most bytes that the members together received in one step.
    pub bytes_moved_per_step: u64,
    /// The [collectives](burn_shard::Report::collectives) of the last step.
    pub collectives_per_step: u64,
    /// One entry per member, so none without a mesh.
    pub members: Vec<MemberSummary>,
    /// The loss of the first step that had one, and of the last.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub losses: Option<[f64; 2]>,
    /// The first loss on the evaluation data.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_eval_loss: Option<f64>,
    /// The last result on the evaluation data.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval: Option<Evaluation>,
    /// With [`keep_best`](crate::Finetune::keep_best), the step that was exported.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub best_step: Option<usize>,
    /// Its loss on the evaluation data.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub best_eval_loss: Option<f64>,
    /// The commit of a model from the hub.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
}

/// The memory of one member, in bytes of tensors.
///
/// [`Finetune`](crate::Finetune) has an example.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MemberSummary {
    /// Weights, the step's gradients and moments, at their largest, wherever they are.
    pub state_bytes: u64,
    /// Everything on its device, with activations and gathered weights, at its largest.
    pub peak_bytes: u64,
    /// The most that it kept off its device.
    #[serde(default)]
    pub offloaded_bytes: u64,
}
