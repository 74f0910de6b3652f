use std::{f64::consts::PI, str::FromStr};

use crate::{Error, names};

/// How the learning rate falls after the warm-up. No step has a rate of zero: the warm-up starts one
/// step above it, and the fall would reach it one step after the last.
///
/// [`Finetune`](crate::Finetune) has an example.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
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
    pub(super) fn default_warmup(self, steps: usize) -> usize {
        match self {
            Self::Constant => 0,
            Self::Linear | Self::Cosine => (steps as f64 * 0.03).ceil() as usize,
        }
    }

    /// The share of the peak rate at `step`, which counts from 1.
    pub(super) fn factor(self, step: usize, steps: usize, warmup: usize) -> f64 {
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

impl FromStr for Schedule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        names::parse(text)
    }
}
