use std::{fmt, ops::Range, sync::Arc};

/// Where the elements of a tensor are on a mesh.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Placement {
    /// Every member holds the whole value.
    Replicated,
    /// Every member holds a slice, and work follows the slices. Typical of activations.
    Split(Partition),
    /// Every member holds a slice, and an op that needs more gathers it and drops it again.
    /// Typical of weights, gradients and optimizer state.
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

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Replicated => f.write_str("replicated"),
            Self::Split(partition) => write!(f, "split {partition}"),
            Self::Stored(partition) => write!(f, "stored {partition}"),
            Self::Deferred => f.write_str("deferred"),
        }
    }
}

/// One dimension of a tensor cut into a slice per member. Slices may be unequal or empty.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Partition {
    dim: usize,
    /// Member `i` has `bounds[i]..bounds[i + 1]`.
    bounds: Arc<[usize]>,
}

impl Partition {
    /// Consecutive slices of `dim`, with these lengths in member order.
    pub fn new(dim: usize, lens: impl IntoIterator<Item = usize>) -> Self {
        let ends = lens.into_iter().scan(0, |end, len| {
            *end += len;
            Some(*end)
        });
        Self {
            dim,
            bounds: std::iter::once(0).chain(ends).collect(),
        }
    }

    /// The dimension that is cut.
    pub fn dim(&self) -> usize {
        self.dim
    }

    /// The indices along [`Partition::dim`] that each member holds.
    pub fn ranges(&self) -> impl ExactSizeIterator<Item = Range<usize>> + '_ {
        self.bounds.windows(2).map(|pair| pair[0]..pair[1])
    }

    pub(crate) fn even(dim: usize, len: usize, members: usize) -> Self {
        let share = |member| len / members + usize::from(member < len % members);
        Self::new(dim, (0..members).map(share))
    }

    pub(crate) fn range(&self, member: usize) -> Range<usize> {
        self.bounds[member]..self.bounds[member + 1]
    }

    /// The length of the whole dimension.
    pub(crate) fn len(&self) -> usize {
        self.bounds[self.bounds.len() - 1]
    }

    /// The same proportions on another dimension, rounded where they do not divide.
    pub(crate) fn scaled(&self, dim: usize, len: usize) -> Self {
        let (from, to) = (self.len() as u128, len as u128);
        let scale = |bound: &usize| ((*bound as u128 * to + from / 2) / from) as usize;
        Self {
            dim,
            bounds: self.bounds.iter().map(scale).collect(),
        }
    }

    /// What `member` holds, unless that is nothing.
    pub(crate) fn region(&self, member: usize) -> Option<Region> {
        let range = self.range(member);
        (!range.is_empty()).then_some(Region::Slice(self.dim, range))
    }
}

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lens: Vec<_> = self.ranges().map(|range| range.len()).collect();
        write!(f, "on dim {} as {lens:?}", self.dim)
    }
}

/// The part of a tensor that one member wants.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Region {
    Whole,
    Slice(usize, Range<usize>),
}

impl Region {
    pub fn shape(&self, whole: &[usize]) -> Vec<usize> {
        let mut shape = whole.to_vec();
        if let Self::Slice(dim, range) = self {
            shape[*dim] = range.len();
        }
        shape
    }

    /// The runs of row-major indices that the region covers in a tensor of shape `whole`.
    pub fn runs(&self, whole: &[usize]) -> impl Iterator<Item = Range<usize>> + use<> {
        let (outer, stride, run) = match self {
            Self::Whole => (1, 0, 0..whole.iter().product()),
            Self::Slice(dim, range) => {
                let inner: usize = whole[dim + 1..].iter().product();
                let run = range.start * inner..range.end * inner;
                (whole[..*dim].iter().product(), whole[*dim] * inner, run)
            }
        };
        (0..outer).map(move |index| run.start + index * stride..run.end + index * stride)
    }
}

/// The rows of `wanted` that lie in `within`, counted from the start of `within`.
pub(crate) fn overlap(wanted: &Range<usize>, within: &Range<usize>) -> Option<Range<usize>> {
    let (start, end) = (wanted.start.max(within.start), wanted.end.min(within.end));
    (start < end).then(|| start - within.start..end - within.start)
}

/// Where a weight of this shape is put, and its gradient and optimizer state.
pub fn weight_placement(shape: &[usize], members: usize) -> Placement {
    Placement::at_rest(shape, members)
}
