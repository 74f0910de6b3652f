//! What a tensor is for. Roles are always tracked, since weights exist before a profile starts.

use crate::layout::{Placement, Target};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Weights,
    Gradients,
    OptimizerState,
    Activations,
    /// Memory that is no op's result yet.
    Buffers,
}

impl Role {
    pub const ALL: [Self; 5] = [
        Self::Weights,
        Self::Gradients,
        Self::OptimizerState,
        Self::Activations,
        Self::Buffers,
    ];

    /// Returns the role of a tensor that a caller has placed.
    pub fn of_target(target: &Target) -> Self {
        match target {
            Target::Batch | Target::Exact(Placement::Split(_)) => Self::Activations,
            Target::OptimizerState => Self::OptimizerState,
            Target::Weight | Target::Exact(_) => Self::Weights,
        }
    }

    /// Returns the role of an op's result, given the roles of its inputs.
    pub fn of_result(inputs: Roles, placement: &Placement) -> Self {
        match placement {
            Placement::Split(_) | Placement::Deferred => Self::Activations,
            _ if inputs.has(Self::OptimizerState) => Self::OptimizerState,
            _ if inputs.has(Self::Gradients) => Self::Gradients,
            // Only the backward pass sums a batch into stored slices.
            Placement::Stored(_) if inputs.has(Self::Activations) => Self::Gradients,
            _ if inputs.has(Self::Activations) => Self::Activations,
            _ => Self::Weights,
        }
    }
}

/// A set of roles.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Roles(u8);

impl Roles {
    fn has(self, role: Role) -> bool {
        self.0 & 1 << role as u8 != 0
    }
}

impl FromIterator<Role> for Roles {
    fn from_iter<I: IntoIterator<Item = Role>>(roles: I) -> Self {
        Self(roles.into_iter().fold(0, |set, role| set | 1 << role as u8))
    }
}
