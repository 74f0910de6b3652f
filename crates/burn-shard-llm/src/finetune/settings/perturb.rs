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
