use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantNames};

/// A way to perturb a step. [`burn_shard::Perturbation`] defines the first five.
///
/// [`Finetune`](crate::Finetune) has an example.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[non_exhaustive]
pub enum Method {
    /// The fast gradient method.
    Fgm,
    /// Projected gradient ascent.
    Pgd,
    /// Adversarial weight perturbation.
    Awp,
    /// Sharpness-aware minimisation.
    Sam,
    /// Adaptive SAM.
    Asam,
    /// See [`burn_shard::FreeLb`].
    FreeLb,
    /// See [`burn_shard::Mezo`]. It takes the place of AdamW and the clip.
    Mezo,
}

/// A method with just the options that it takes. An option that is `None` has the method's default.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "method", rename_all = "lowercase")]
pub(crate) enum Perturb {
    Fgm(WeightMove),
    Pgd {
        weights: WeightMove,
        ascent: Ascent,
    },
    Awp(WeightMove),
    Sam(WeightMove),
    Asam(WeightMove),
    FreeLb {
        eps: Option<f64>,
        init: Option<f64>,
        ascent: Ascent,
    },
    Mezo(WeightMove),
}

/// Which weights move, and how far.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct WeightMove {
    /// A regular expression.
    pub params: Option<String>,
    pub eps: Option<f64>,
}

/// The inner steps of a method that climbs the loss.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Ascent {
    pub alpha: Option<f64>,
    pub steps: Option<usize>,
}

impl Perturb {
    pub fn method(&self) -> Method {
        match self {
            Self::Fgm(_) => Method::Fgm,
            Self::Pgd { .. } => Method::Pgd,
            Self::Awp(_) => Method::Awp,
            Self::Sam(_) => Method::Sam,
            Self::Asam(_) => Method::Asam,
            Self::FreeLb { .. } => Method::FreeLb,
            Self::Mezo(_) => Method::Mezo,
        }
    }

    /// Returns how the weights move, or `None` for a method that moves the input.
    fn weights(&self) -> Option<&WeightMove> {
        match self {
            Self::Fgm(weights) | Self::Pgd { weights, .. } | Self::Awp(weights) => Some(weights),
            Self::Sam(weights) | Self::Asam(weights) | Self::Mezo(weights) => Some(weights),
            Self::FreeLb { .. } => None,
        }
    }

    pub fn params(&self) -> Option<&str> {
        self.weights()?.params.as_deref()
    }

    pub fn eps(&self) -> Option<f64> {
        match self {
            Self::FreeLb { eps, .. } => *eps,
            _ => self.weights()?.eps,
        }
    }

    pub fn ascent(&self) -> Option<Ascent> {
        match self {
            Self::Pgd { ascent, .. } | Self::FreeLb { ascent, .. } => Some(*ascent),
            _ => None,
        }
    }

    pub fn init(&self) -> Option<f64> {
        match self {
            Self::FreeLb { init, .. } => *init,
            _ => None,
        }
    }
}
