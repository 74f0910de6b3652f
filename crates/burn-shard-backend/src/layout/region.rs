//! The part of a tensor that one member holds or wants.

use std::{fmt, iter, ops::Range};

use burn_backend::{Bytes, DType, TensorData};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Region {
    Whole,
    /// These indices of this dimension.
    Slice(usize, Range<usize>),
    Span(Span),
}

/// Consecutive tokens of rows that are laid end to end. Its shard is shaped as one row of them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    /// The dimension of the rows.
    pub dim: usize,
    pub sequence: Sequence,
    /// Its indices among the tokens of all rows.
    pub tokens: Range<usize>,
}

/// The dimension along which each row has its tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Sequence {
    pub dim: usize,
    pub len: usize,
}

/// What a span has of one row.
pub(crate) struct Segment {
    pub row: usize,
    /// Its indices among the tokens of the row.
    pub tokens: Range<usize>,
    /// Its indices among the tokens of the span.
    pub in_span: Range<usize>,
}

/// A range of indices in each dimension.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Extent(pub Vec<Range<usize>>);

impl Region {
    /// The shape of its shard.
    pub fn shape(&self, whole: &[usize]) -> Vec<usize> {
        let mut shape = whole.to_vec();
        match self {
            Self::Whole => {}
            Self::Slice(dim, range) => shape[*dim] = range.len(),
            Self::Span(span) => {
                shape[span.dim] = 1;
                shape[span.sequence.dim] = span.tokens.len();
            }
        }
        shape
    }

    /// The extents that make it up, each as it lies in the whole tensor and in the shard.
    pub fn extents(&self, whole: &[usize]) -> Vec<(Extent, Extent)> {
        let in_whole = Extent::all(whole);
        let in_shard = Extent::all(&self.shape(whole));
        match self {
            Self::Whole => vec![(in_whole, in_shard)],
            Self::Slice(dim, range) => vec![(in_whole.with(*dim, range.clone()), in_shard)],
            Self::Span(span) => {
                let extents = |segment: Segment| {
                    let dim = span.sequence.dim;
                    let row = in_whole.with(span.dim, segment.row..segment.row + 1);
                    let in_whole = row.with(dim, segment.tokens);
                    (in_whole, in_shard.with(dim, segment.in_span))
                };
                span.segments().map(extents).collect()
            }
        }
    }

    /// The runs of row-major indices that it covers in a tensor of shape `whole`. Unless it is a span,
    /// they are in the order of its shard.
    pub fn runs<'a>(&self, whole: &'a [usize]) -> impl Iterator<Item = Range<usize>> + use<'a> {
        let extents = self.extents(whole).into_iter();
        extents.flat_map(|(extent, _)| extent.runs(whole))
    }

    /// Copies a region that is no span out of a whole value.
    pub fn cut(&self, data: &TensorData) -> TensorData {
        let shape = self.shape(data.shape());
        let size = data.dtype().size();
        let mut bytes = zeroed(&shape, data.dtype());
        let whole = data.as_bytes();
        let shard = &mut *bytes;
        let mut filled = 0;
        for run in self.runs(data.shape()) {
            let run = &whole[run.start * size..run.end * size];
            shard[filled..][..run.len()].copy_from_slice(run);
            filled += run.len();
        }
        TensorData::from_bytes(bytes, shape, data.dtype())
    }
}

/// Room for a tensor, aligned for its dtype. Burn would copy a `Vec<u8>` to align it.
pub fn zeroed(shape: &[usize], dtype: DType) -> Bytes {
    let len = shape.iter().product();
    match dtype.size() {
        8 => Bytes::from_elems(vec![0u64; len]),
        4 => Bytes::from_elems(vec![0u32; len]),
        2 => Bytes::from_elems(vec![0u16; len]),
        size => Bytes::from_elems(vec![0u8; len * size]),
    }
}

impl Span {
    /// The rows of which it has any token.
    pub fn rows(&self) -> Range<usize> {
        let first = self.tokens.start / self.sequence.len;
        if self.tokens.is_empty() {
            return first..first;
        }
        first..self.tokens.end.div_ceil(self.sequence.len)
    }

    /// Returns the whole rows of which it has any token.
    pub fn whole_rows(&self) -> Region {
        Region::Slice(self.dim, self.rows())
    }

    /// Returns the span as it lies in a tensor of only its own rows.
    pub fn in_own_rows(&self) -> Self {
        let before = self.rows().start * self.sequence.len;
        Self {
            tokens: self.tokens.start - before..self.tokens.end - before,
            ..*self
        }
    }

    pub fn segments(&self) -> impl Iterator<Item = Segment> {
        self.rows().filter_map(|row| {
            let of_row = row * self.sequence.len..(row + 1) * self.sequence.len;
            Some(Segment {
                row,
                tokens: overlap(&self.tokens, &of_row)?,
                in_span: overlap(&of_row, &self.tokens)?,
            })
        })
    }
}

impl Extent {
    pub fn all(shape: &[usize]) -> Self {
        Self(shape.iter().map(|len| 0..*len).collect())
    }

    pub fn with(&self, dim: usize, range: Range<usize>) -> Self {
        let mut extent = self.clone();
        extent.0[dim] = range;
        extent
    }

    /// Where in a shard its overlap with one of that shard's [extents](Region::extents) lies.
    pub fn in_shard(&self, (in_whole, in_shard): &(Self, Self)) -> Option<Self> {
        let range = |dim: usize| {
            let common = overlap(&self.0[dim], &in_whole.0[dim])?;
            let start = in_shard.0[dim].start;
            Some(start + common.start..start + common.end)
        };
        let ranges = (0..self.0.len()).map(range);
        ranges.collect::<Option<_>>().map(Self)
    }

    /// The runs of row-major indices that it covers in a tensor of shape `whole`.
    pub fn runs(self, whole: &[usize]) -> impl Iterator<Item = Range<usize>> {
        let is_cut = |dim: &usize| self.0[*dim].len() != whole[*dim];
        let last_cut = (0..whole.len()).rfind(is_cut).unwrap_or(0);
        let inner: usize = whole[last_cut + 1..].iter().product();
        let count = self.0[..last_cut].iter().map(Range::len).product();
        (0..count).map(move |mut index: usize| {
            let mut start = self.0[last_cut].start * inner;
            let mut stride = whole[last_cut] * inner;
            for (range, len) in self.0[..last_cut].iter().zip(whole).rev() {
                start += (range.start + index % range.len()) * stride;
                index /= range.len();
                stride *= len;
            }
            start..start + self.0[last_cut].len() * inner
        })
    }

    /// The runs in which its elements go to an extent of the same size in another tensor. Each is the index
    /// of its first element here, and its indices there.
    pub fn runs_to(
        self,
        whole: &[usize],
        target: Self,
        whole_target: &[usize],
    ) -> impl Iterator<Item = (usize, Range<usize>)> {
        let mut sources = self.runs(whole);
        let mut targets = target.runs(whole_target);
        let mut from = 0..0;
        let mut to = 0..0;
        iter::from_fn(move || {
            if from.is_empty() {
                from = sources.next()?;
            }
            if to.is_empty() {
                to = targets.next()?;
            }
            let len = from.len().min(to.len());
            from.start += len;
            to.start += len;
            Some((from.start - len, to.start - len..to.start))
        })
    }
}

impl fmt::Display for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Whole => f.write_str("all"),
            Self::Slice(dim, range) => write!(f, "[{}{range:?}]", ".., ".repeat(*dim)),
            Self::Span(span) => write!(f, "tokens {:?}", span.tokens),
        }
    }
}

/// The indices of `wanted` that lie in `within`, counted from the start of `within`.
pub(crate) fn overlap(wanted: &Range<usize>, within: &Range<usize>) -> Option<Range<usize>> {
    let start = wanted.start.max(within.start);
    let end = wanted.end.min(within.end);
    (start < end).then(|| start - within.start..end - within.start)
}
