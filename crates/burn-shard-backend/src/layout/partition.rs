use std::{fmt, ops::Range, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize, de::Error};

use super::region::{Region, Sequence, Span};

/// One dimension of a tensor cut into a slice per member. Slices may be unequal or empty.
///
/// A few long rows do not divide evenly, so they are cut into [spans](Partition::spans) instead.
///
/// ```
/// # use burn_shard_backend::Partition;
/// let rows = Partition::new(0, [3, 2, 2]);
/// assert!(rows.ranges().eq([0..3, 3..5, 5..7]));
/// assert!(rows.elements(&[7, 10]).eq([30, 20, 20]));
///
/// // Three rows of 100 tokens on two members, which share the middle row.
/// let spans = Partition::spans(0, 1, 100, [150, 150]);
/// assert_eq!((spans.dim(), spans.sequence_dim()), (0, Some(1)));
/// assert!(spans.ranges().eq([0..2, 1..3]));
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Partition {
    dim: usize,
    /// Member `i` has `bounds[i]..bounds[i + 1]`. In spans, these count the tokens of all rows.
    #[serde(deserialize_with = "rising_from_zero")]
    bounds: Arc<[usize]>,
    sequence: Option<Sequence>,
}

/// Other bounds would leave elements that no member holds.
fn rising_from_zero<'de, D: Deserializer<'de>>(input: D) -> Result<Arc<[usize]>, D::Error> {
    let bounds = Vec::deserialize(input)?;
    if bounds.first() != Some(&0) || !bounds.is_sorted() {
        return Err(D::Error::custom("a partition's bounds must rise from 0"));
    }
    Ok(bounds.into())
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
            sequence: None,
        }
    }

    /// Lays the rows along `dim` end to end, each with `tokens` indices along `sequence_dim`, and cuts
    /// that into spans of these lengths. A span may begin in one row and end in another.
    ///
    /// # Panics
    ///
    /// If `tokens` is 0.
    pub fn spans(
        dim: usize,
        sequence_dim: usize,
        tokens: usize,
        lens: impl IntoIterator<Item = usize>,
    ) -> Self {
        assert!(tokens > 0, "a row has tokens");
        let sequence = Sequence {
            dim: sequence_dim,
            len: tokens,
        };
        Self::new(dim, lens).along(sequence)
    }

    /// The dimension that is cut.
    pub fn dim(&self) -> usize {
        self.dim
    }

    /// The second dimension that is cut, if the slices are [spans](Partition::spans).
    pub fn sequence_dim(&self) -> Option<usize> {
        self.sequence.map(|sequence| sequence.dim)
    }

    /// The indices along [`Partition::dim`] that each member holds. With spans, it may hold only a
    /// part of the first and of the last.
    pub fn ranges(&self) -> impl ExactSizeIterator<Item = Range<usize>> + '_ {
        (0..self.members()).map(|member| match self.span(member) {
            Some(span) => span.rows(),
            None => self.range(member),
        })
    }

    /// How many elements each member holds of a tensor of this shape.
    pub fn elements(&self, shape: &[usize]) -> impl ExactSizeIterator<Item = usize> + use<'_> {
        let each = shape.iter().product::<usize>() / self.len().max(1);
        (0..self.members()).map(move |member| self.range(member).len() * each)
    }

    pub(crate) fn even(dim: usize, len: usize, members: usize) -> Self {
        let share = |member| len / members + usize::from(member < len % members);
        Self::new(dim, (0..members).map(share))
    }

    /// Reads its bounds as those of spans along a sequence.
    pub(crate) fn along(self, sequence: Sequence) -> Self {
        Self {
            sequence: Some(sequence),
            ..self
        }
    }

    pub(crate) fn sequence(&self) -> Option<Sequence> {
        self.sequence
    }

    pub(crate) fn members(&self) -> usize {
        self.bounds.len() - 1
    }

    /// Whether the slices make up a tensor of this shape.
    pub(crate) fn covers(&self, shape: &[usize]) -> bool {
        let Some(rows) = shape.get(self.dim) else {
            return false;
        };
        match self.sequence {
            None => *rows == self.len(),
            Some(Sequence { dim, len }) => {
                dim != self.dim && shape.get(dim) == Some(&len) && rows * len == self.len()
            }
        }
    }

    /// A member's indices, or its tokens among those of all rows.
    pub(crate) fn range(&self, member: usize) -> Range<usize> {
        self.bounds[member]..self.bounds[member + 1]
    }

    /// The indices, or the tokens, of all members.
    pub(crate) fn len(&self) -> usize {
        self.bounds[self.bounds.len() - 1]
    }

    /// Returns slices of `dim` in the same proportions, rounded where they do not divide.
    pub(crate) fn scaled(&self, dim: usize, len: usize) -> Self {
        let from = self.len() as u128;
        let scale = |bound: &usize| ((*bound as u128 * len as u128 + from / 2) / from) as usize;
        Self {
            dim,
            bounds: self.bounds.iter().map(scale).collect(),
            sequence: None,
        }
    }

    /// `None` unless the slices are spans. The span may be empty.
    pub(crate) fn span(&self, member: usize) -> Option<Span> {
        Some(Span {
            dim: self.dim,
            sequence: self.sequence?,
            tokens: self.range(member),
        })
    }

    /// What `member` holds, unless that is nothing.
    pub(crate) fn region(&self, member: usize) -> Option<Region> {
        let range = self.range(member);
        if range.is_empty() {
            return None;
        }
        Some(match self.span(member) {
            Some(span) => Region::Span(span),
            None => Region::Slice(self.dim, range),
        })
    }
}

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lens: Vec<_> = self.bounds.windows(2).map(|at| at[1] - at[0]).collect();
        match self.sequence_dim() {
            None => write!(f, "on dim {} as {lens:?}", self.dim),
            Some(second) => write!(f, "on dims {} and {second} as {lens:?}", self.dim),
        }
    }
}
