//! Copies blocks of the operands into the order in which a tile reads them.

use std::ops::Range;

use crate::{
    Element,
    tile::{MOST_COLUMNS, Simd, Word},
};

/// The most steps of a sum that are packed at once. A panel of that depth stays in the first cache.
pub(crate) const DEPTH: usize = 256;
/// The distance between packed rows. At a power of two they would compete for the same cache sets.
pub(crate) const ROW_STRIDE: usize = DEPTH + 16;

const CACHE_LINE: usize = 64;

/// An operand by its *outer* index, which is the row of the left and the column of the right one,
/// and its *inner* index, over which the product sums.
#[derive(Clone, Copy)]
pub(crate) struct Operand<'a, T> {
    pub lines: &'a [&'a [T]],
    /// Whether a line has one outer index, and runs along the inner one.
    pub runs_inward: bool,
}

/// The terms of a sum that one word holds.
pub(crate) const fn terms<S: Simd>() -> usize {
    if S::PAIRS { 2 } else { 1 }
}

/// Two values that `bf16` holds exactly.
#[inline(always)]
fn pair(first: impl Element, second: impl Element) -> Word {
    first.widen().to_bits() >> 16 | second.widen().to_bits()
}

impl<'a, T: Element> Operand<'a, T> {
    /// For lines that run inward: a row of words for each outer index, [`ROW_STRIDE`] apart.
    #[inline(always)]
    pub fn pack_rows<S: Simd>(self, outer: &Range<usize>, inner: &Range<usize>, to: &mut [Word]) {
        let lines = self.lines[outer.clone()].iter();
        for (line, row) in lines.zip(to.chunks_exact_mut(ROW_STRIDE)) {
            let line = &line[inner.clone()];
            if S::PAIRS {
                let (pairs, odd) = line.as_chunks();
                for (word, [first, second]) in row.iter_mut().zip(pairs) {
                    *word = pair(*first, *second);
                }
                if let [last] = odd {
                    row[pairs.len()] = pair(*last, 0.0);
                }
            } else {
                for (word, value) in row.iter_mut().zip(line) {
                    *word = value.widen().to_bits();
                }
            }
        }
    }

    /// For the other lines: panels of `width` outer indices, each with `width` words for every step.
    /// Zeros fill the last.
    #[inline(always)]
    pub fn pack_panels<S: Simd>(
        self,
        outer: &Range<usize>,
        inner: &Range<usize>,
        width: usize,
        to: &mut [Word],
    ) {
        let size = inner.len().div_ceil(terms::<S>()) * width;
        let (whole, rest) = (outer.len() / width, outer.len() % width);
        for (step, lines) in self.lines[inner.clone()].chunks(terms::<S>()).enumerate() {
            for panel in 0..whole {
                let words = &mut to[panel * size + step * width..][..width];
                pack_step::<S, T>(lines, outer.start + panel * width, words);
            }
            if rest > 0 {
                let words = &mut to[whole * size + step * width..][..width];
                words.fill(0);
                pack_step::<S, T>(lines, outer.end - rest, &mut words[..rest]);
            }
        }
    }

    /// One panel of [`Simd::COLUMNS`] outer indices, from lines of either kind.
    #[inline(always)]
    pub fn pack_panel<S: Simd>(
        self,
        simd: S,
        outer: &Range<usize>,
        inner: &Range<usize>,
        rows: &mut [Word],
        to: &mut [Word],
    ) {
        if !self.runs_inward {
            return self.pack_panels::<S>(outer, inner, S::COLUMNS, to);
        }
        let steps = inner.len().div_ceil(terms::<S>());
        for first in (0..S::COLUMNS).step_by(8) {
            let eight = outer.end.min(outer.start + first)..outer.end.min(outer.start + first + 8);
            let rows = &mut rows[..8 * ROW_STRIDE];
            self.pack_rows::<S>(&eight, inner, rows);
            for row in rows.chunks_exact_mut(ROW_STRIDE).skip(eight.len()) {
                row[..steps].fill(0);
            }
            let squares = to.chunks_exact_mut(8 * S::COLUMNS);
            for (step, to) in (0..steps.min(DEPTH)).step_by(8).zip(squares) {
                let mut square = [[0; 8]; 8];
                for (row, words) in square.iter_mut().enumerate() {
                    words.copy_from_slice(&rows[row * ROW_STRIDE + step..][..8]);
                }
                for (step, words) in simd.transpose(square).iter().enumerate() {
                    to[step * S::COLUMNS + first..][..8].copy_from_slice(words);
                }
            }
        }
    }

    /// A block that is to be prefetched, a few lines at a time.
    #[inline(always)]
    pub fn lookahead(self, outer: &Range<usize>, inner: &Range<usize>) -> Lookahead<'a, T> {
        let (lines, run) = match self.runs_inward {
            true => (outer, inner),
            false => (inner, outer),
        };
        Lookahead {
            lines: &self.lines[lines.clone()],
            run: run.clone(),
        }
    }
}

/// What is yet to be prefetched of a block: this run of each of these lines.
pub(crate) struct Lookahead<'a, T> {
    pub lines: &'a [&'a [T]],
    run: Range<usize>,
}

impl<T> Lookahead<'_, T> {
    #[inline(always)]
    pub fn prefetch(&mut self, simd: impl Simd, lines: usize) {
        let (now, later) = self.lines.split_at(lines.min(self.lines.len()));
        self.lines = later;
        for line in now {
            // From the end, since the run before it has brought in the start.
            for index in self.run.clone().rev().step_by(CACHE_LINE / size_of::<T>()) {
                simd.prefetch(line.as_ptr().wrapping_add(index));
            }
        }
    }
}

/// The words of one step, from its one or two lines.
#[inline(always)]
fn pack_step<S: Simd, T: Element>(lines: &[&[T]], start: usize, to: &mut [Word]) {
    // The compiler knows that these overlap no line, so it moves whole vectors.
    let (mut words, run) = ([0; MOST_COLUMNS], start..start + to.len());
    let first = words.iter_mut().zip(&lines[0][run.clone()]);
    match lines {
        [_, second] if S::PAIRS => {
            for ((word, first), second) in first.zip(&second[run]) {
                *word = pair(*first, *second);
            }
        }
        _ if S::PAIRS => first.for_each(|(word, value)| *word = pair(*value, 0.0)),
        _ => first.for_each(|(word, value)| *word = value.widen().to_bits()),
    }
    to.copy_from_slice(&words[..to.len()]);
}
