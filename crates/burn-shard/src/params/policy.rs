use burn_shard_backend::{Placement, Target};

/// What the members of a mesh keep of a weight. Its gradient and its optimizer state are in slices
/// under either policy.
///
/// ```
/// # use burn::{nn::LinearConfig, prelude::*};
/// # let mesh = burn_shard::Mesh::cpu(3)?;
/// # let device = mesh.device().autodiff();
/// # let mut model = mesh.shard(LinearConfig::new(8, 5).init(&device))?;
/// use burn::module::ParamGroup;
/// use burn_shard::{NamedParams, Placement, Policy};
///
/// model.set_policy(ParamGroup::all(), Policy::Whole)?;
/// assert_eq!(mesh.placement(&model.weight.val())?, Placement::Replicated);
/// # Ok::<(), burn_shard::Error>(())
/// ```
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
