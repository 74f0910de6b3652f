//! The rules by which a weight can be updated.

use std::{fmt, sync::Arc};

use burn::{grad_clipping::GradientClipping, optim::DynOptimizer};
use burn_shard_kernels::Kernel;

use crate::Error;

/// The config of an optimizer that is one kernel per weight. Steps and checkpoints need no more of it.
pub(crate) trait FusedRule: fmt::Debug + Send + Sync {
    /// Returns the name under which its state is saved.
    fn kind(&self) -> &'static str;

    /// Returns the names of its state's tensors. Each has the weight's shape, and starts at zero. Name one
    /// whose root is taken `moment_2`, so that `write_state` refuses negative values for it.
    fn moments(&self) -> &'static [&'static str];

    fn validate(&self) -> Result<(), Error>;

    /// Returns the rule of a group that has this decay for all its weights.
    fn decaying_all(&self, weight_decay: f64) -> Arc<dyn FusedRule>;

    /// Returns the kernel from `[weight, gradient, moments..]` to `[weight, moments..]`. `time` counts from 1.
    fn kernel(&self, lr: f64, grad_scale: f64, rank: usize, time: u64) -> Kernel;
}

#[derive(Clone)]
pub(crate) enum UpdateRule {
    Fused(Arc<dyn FusedRule>),
    Burn {
        optimizer: Arc<dyn DynOptimizer>,
        kind: &'static str,
        /// The clipping of its config, which takes each gradient by itself.
        clipping: Option<GradientClipping>,
    },
}

impl fmt::Debug for UpdateRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fused(config) => config.fmt(f),
            Self::Burn { kind, .. } => f.write_str(kind),
        }
    }
}

impl UpdateRule {
    /// Returns the name under which its state is saved.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Fused(config) => config.kind(),
            Self::Burn { kind, .. } => kind,
        }
    }

    pub fn validate(&self) -> Result<(), Error> {
        match self {
            Self::Fused(config) => config.validate(),
            Self::Burn { .. } => Ok(()),
        }
    }
}
