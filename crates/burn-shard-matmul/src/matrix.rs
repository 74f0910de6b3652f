//! An operand, as a list of rows that may lie anywhere.

use std::ops::Range;

use half::bf16;

/// What a [`Matrix`] can hold.
pub trait Element: Copy + Send + Sync {
    /// The same value.
    fn widen(self) -> f32;

    /// The nearest value, or the even one of two.
    fn round(value: f32) -> Self;

    /// A matrix with these rows, which must have one length.
    fn matrix(rows: Vec<&[Self]>) -> Matrix<'_>;
}

impl Element for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn round(value: f32) -> Self {
        value
    }

    fn matrix(rows: Vec<&[Self]>) -> Matrix<'_> {
        Matrix::new(shape_of(&rows), Lines::F32(rows))
    }
}

// The conversions of `half` branch, which keeps a loop from being vectorised.
impl Element for bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn round(value: f32) -> Self {
        let bits = value.to_bits();
        let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
        let quiet = bits | 0x40_0000;
        Self::from_bits((if value.is_nan() { quiet } else { rounded } >> 16) as u16)
    }

    fn matrix(rows: Vec<&[Self]>) -> Matrix<'_> {
        Matrix::new(shape_of(&rows), Lines::Bf16(rows))
    }
}

fn shape_of<T>(rows: &[&[T]]) -> [usize; 2] {
    let columns = rows.first().map_or(0, |row| row.len());
    assert!(
        columns > 0 && rows.iter().all(|row| row.len() == columns),
        "a matrix has rows of one length, and is not empty"
    );
    [rows.len(), columns]
}

/// A view of a matrix. Its rows need not share a buffer, so the shards of a weight make one.
#[derive(Clone)]
pub struct Matrix<'a> {
    pub(crate) lines: Lines<'a>,
    /// Whether the lines are the columns.
    pub(crate) is_transposed: bool,
    shape: [usize; 2],
}

/// The runs of a matrix that are contiguous in memory.
#[derive(Clone)]
pub(crate) enum Lines<'a> {
    F32(Vec<&'a [f32]>),
    Bf16(Vec<&'a [bf16]>),
}

impl<'a> Matrix<'a> {
    fn new(shape: [usize; 2], lines: Lines<'a>) -> Self {
        Self {
            lines,
            is_transposed: false,
            shape,
        }
    }

    /// Rows that start `stride` apart.
    pub fn strided<T: Element>(
        values: &'a [T],
        [rows, columns]: [usize; 2],
        stride: usize,
    ) -> Self {
        let row = |row| &values[row * stride..][..columns];
        T::matrix((0..rows).map(row).collect())
    }

    /// All of `values`, in rows of this length.
    pub fn dense<T: Element>(values: &'a [T], columns: usize) -> Self {
        T::matrix(values.chunks(columns).collect())
    }

    /// Joins views of one dtype and layout along `dim`, unless that would cut the contiguous runs.
    pub fn join(parts: Vec<Self>, dim: usize) -> Option<Self> {
        let mut parts = parts.into_iter();
        let first = parts.next()?;
        parts.try_fold(first, |mut whole, part| {
            let keeps_lines = |x: &Self| usize::from(x.is_transposed) == dim;
            if !keeps_lines(&whole) || !keeps_lines(&part) {
                return None;
            }
            assert_eq!(
                whole.shape[1 - dim],
                part.shape[1 - dim],
                "join: the parts must fit"
            );
            match (&mut whole.lines, part.lines) {
                (Lines::F32(lines), Lines::F32(more)) => lines.extend(more),
                (Lines::Bf16(lines), Lines::Bf16(more)) => lines.extend(more),
                _ => return None,
            }
            whole.shape[dim] += part.shape[dim];
            Some(whole)
        })
    }

    /// The numbers of rows and of columns.
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// A view with rows and columns swapped.
    #[must_use]
    pub fn transposed(mut self) -> Self {
        self.shape.reverse();
        self.is_transposed = !self.is_transposed;
        self
    }
}

pub(crate) fn ranges(all: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let end = all.end;
    all.step_by(size)
        .map(move |start| start..end.min(start + size))
}
