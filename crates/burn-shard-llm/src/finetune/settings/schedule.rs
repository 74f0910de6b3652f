use std::f64::consts::PI;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantNames};

/// How the learning rate falls after the warm-up. No step has a rate of zero: the warm-up starts one
/// step above it, and the fall would reach it one step after the last.
///
/// [`Finetune`](crate::Finetune) has an example.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[non_exhaustive]
pub enum Schedule {
    /// It does not.
    Constant,
    /// In a straight line.
    Linear,
    /// Along half a cosine.
    Cosine,
}

impl Schedule {
    /// Returns the steps of a warm-up that takes this share of the run, or 0 if the rate is constant.
    pub(crate) fn default_warmup(self, steps: usize, share: f64) -> usize {
        match self {
            Self::Constant => 0,
            Self::Linear | Self::Cosine => (steps as f64 * share).ceil() as usize,
        }
    }

    /// The share of the peak rate at `step`, which counts from 1.
    pub(crate) fn factor(self, step: usize, steps: usize, warmup: usize) -> f64 {
        if step <= warmup {
            return step as f64 / warmup as f64;
        }
        let progress = (step - 1 - warmup) as f64 / (steps - warmup) as f64;
        match self {
            Self::Constant => 1.0,
            Self::Linear => 1.0 - progress,
            Self::Cosine => 0.5 * (1.0 + (PI * progress).cos()),
        }
    }
}
