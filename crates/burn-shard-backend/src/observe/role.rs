//! What a tensor is for. Roles are always tracked, since weights exist before a profile starts.

use crate::layout::{Placement, Target};

/// Ordered by precedence: an op's result gets the greatest role among its inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::VariantArray)]
pub(crate) enum Role {
    /// Memory that is no op's result yet.
    Buffers,
    Weights,
    Activations,
    Gradients,
    OptimizerState,
}

impl Role {
    /// Returns the role of a tensor that a caller has placed.
    pub fn of_target(target: &Target) -> Self {
        match target {
            Target::Batch | Target::Exact(Placement::Split(_)) => Self::Activations,
            Target::OptimizerState => Self::OptimizerState,
            Target::Weight | Target::Exact(_) => Self::Weights,
        }
    }

    /// Returns the role of an op's result, given the greatest role of its inputs.
    pub fn of_result(inputs: Self, placement: &Placement) -> Self {
        match placement {
            Placement::Split(_) | Placement::Deferred => Self::Activations,
            // Only the backward pass sums a batch into stored slices.
            Placement::Stored(_) if inputs == Self::Activations => Self::Gradients,
            _ => inputs,
        }
    }
}
