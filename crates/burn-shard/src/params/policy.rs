use burn_shard_backend::{Placement, Target};

/// What the members of a mesh keep of a weight. Its gradient and its optimizer state are in slices
/// under either policy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Policy {
    /// A slice each, gathered for every use (ZeRO-3).
    #[default]
    Stored,
    /// All of it, gathered once after each update (ZeRO-2).
    Whole,
}

impl Policy {
    pub(super) fn target(self) -> Target {
        match self {
            Self::Stored => Target::Weight,
            Self::Whole => Target::Exact(Placement::Replicated),
        }
    }
}
