//! Where a tensor's elements are. Whether it is split or stored also tells an activation from state,
//! and results inherit that.

use burn_backend::DType;
use serde::{Deserialize, Serialize};

use super::{
    partition::Partition,
    region::{Region, Sequence},
};

/// A shorter dimension is unlikely to be a sequence, and its rows cost little if they are uneven.
const MIN_TOKENS: usize = 64;
/// Spans cost exchanges, so rows stay whole until the busiest member has this many times its share.
const MAX_IMBALANCE: f64 = 1.15;

/// Where the elements of a tensor are on a mesh.
///
/// ```
/// # use burn_shard_backend::{Partition, Placement};
/// let placement = Placement::Stored(Partition::new(0, [3, 2, 2]));
/// assert_eq!(placement.to_string(), "stored on dim 0 as [3, 2, 2]");
/// assert_eq!(placement.partition().map(Partition::dim), Some(0));
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Placement {
    /// Every member holds the whole value.
    Replicated,
    /// Every member holds a slice, and work follows the slices. Typical of activations.
    #[strum(to_string = "split {0}")]
    Split(Partition),
    /// Every member holds a slice, and an op that needs more gathers it and drops it again.
    /// Typical of weights, gradients and optimizer state.
    #[strum(to_string = "stored {0}")]
    Stored(Partition),
    /// No member holds anything yet: the value is built where its consumer wants it.
    Deferred,
}

impl Placement {
    /// The slices, if the tensor is in slices.
    pub fn partition(&self) -> Option<&Partition> {
        match self {
            Self::Split(partition) | Self::Stored(partition) => Some(partition),
            Self::Replicated | Self::Deferred => None,
        }
    }

    /// What `member` holds, unless that is nothing.
    pub(crate) fn region(&self, member: usize) -> Option<Region> {
        match self {
            Self::Replicated => Some(Region::Whole),
            Self::Split(partition) | Self::Stored(partition) => partition.region(member),
            Self::Deferred => None,
        }
    }

    /// Whether a shape has elements, and two dimensions longer than 1.
    pub(crate) fn is_matrix(shape: &[usize]) -> bool {
        shape.iter().filter(|len| **len > 1).count() >= 2 && !shape.contains(&0)
    }

    /// The placement of a weight and of its gradient.
    ///
    /// The longest dimension balances best, and a transposed gradient picks the same one.
    pub(crate) fn at_rest(shape: &[usize], members: usize) -> Self {
        match shape.iter().enumerate().rev().max_by_key(|(_, len)| **len) {
            Some((dim, len)) if Self::is_matrix(shape) => {
                Self::Stored(Partition::even(dim, *len, members))
            }
            _ => Self::Replicated,
        }
    }

    /// Whether rows of this many tokens are better cut into spans than kept whole.
    pub(crate) fn is_better_in_spans(rows: usize, tokens: usize, members: usize) -> bool {
        let imbalance = rows.div_ceil(members) as f64 * members as f64 / rows as f64;
        rows > 1 && tokens >= MIN_TOKENS && imbalance > MAX_IMBALANCE
    }

    /// Even spans, if the shape begins with rows and tokens that are better so.
    pub(crate) fn of_long_rows(shape: &[usize], members: usize) -> Option<Self> {
        let &[rows, len, ..] = shape else {
            return None;
        };
        if shape.contains(&0) || !Self::is_better_in_spans(rows, len, members) {
            return None;
        }
        let tokens = Partition::even(0, rows * len, members);
        Some(Self::Split(tokens.along(Sequence { dim: 1, len })))
    }

    pub(crate) fn is_in_spans(&self) -> bool {
        self.partition().and_then(Partition::sequence).is_some()
    }

    /// The placement with whole rows in the place of spans.
    pub(crate) fn by_rows(&self, shape: &[usize]) -> Self {
        let rows =
            |spans: &Partition| Partition::even(spans.dim(), shape[spans.dim()], spans.members());
        match self {
            Self::Split(spans) if self.is_in_spans() => Self::Split(rows(spans)),
            Self::Stored(spans) if self.is_in_spans() => Self::Stored(rows(spans)),
            other => other.clone(),
        }
    }

    /// The placement of a batch: split along its first dimension that is longer than 1.
    pub(crate) fn of_batch(shape: &[usize], members: usize) -> Self {
        match shape.iter().position(|len| *len > 1) {
            Some(dim) if !shape.contains(&0) => {
                Self::Split(Partition::even(dim, shape[dim], members))
            }
            _ => Self::Replicated,
        }
    }
}

/// Where to put a tensor.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Target {
    /// As a weight: stored if it has two dimensions longer than 1, and otherwise replicated.
    Weight,
    /// Where a weight would be, but counted as optimizer state, like all that is computed from it.
    OptimizerState,
    /// As a batch: split along the first dimension that is longer than 1, or into spans if it is a
    /// few long sequences of vectors.
    Batch,
    /// Exactly here.
    Exact(Placement),
}

impl Target {
    pub(crate) fn placement(self, shape: &[usize], dtype: DType, members: usize) -> Placement {
        match self {
            Self::Weight | Self::OptimizerState => Placement::at_rest(shape, members),
            Self::Batch => match Placement::of_long_rows(shape, members) {
                Some(spans) if dtype.is_float() && shape.len() > 2 => spans,
                _ => Placement::of_batch(shape, members),
            },
            Self::Exact(placement) => placement,
        }
    }
}

/// Returns where a weight of this shape is put, and its gradient and optimizer state.
pub fn weight_placement(shape: &[usize], members: usize) -> Placement {
    Placement::at_rest(shape, members)
}
