use strum::{Display, EnumString, VariantNames};

/// What the members of a mesh hold in slices.
///
/// [`Finetune`](crate::Finetune) has an example.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[non_exhaustive]
pub enum Shard {
    /// Weights, gradients and moments (ZeRO-3).
    Full,
    /// Gradients and moments (ZeRO-2).
    Optimizer,
}
