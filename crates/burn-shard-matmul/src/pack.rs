//! Copies blocks of the operands into the order in which a tile reads them.

use std::{array, ops::Range, ptr};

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

impl<T: Element> Operand<'_, T> {
    /// For lines that run inward: a row of words for each outer index, [`ROW_STRIDE`] apart.
    #[inline(always)]
    pub fn pack_rows<S: Simd>(self, outer: &Range<usize>, inner: &Range<usize>, to: &mut [Word]) {
        let lines = self.lines[outer.clone()].iter();
        for (line, row) in lines.zip(to.chunks_exact_mut(ROW_STRIDE)) {
            pack_run::<S, T>(&line[inner.clone()], row);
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
        let whole = outer.len() / width;
        let rest = outer.len() % width;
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
        to: &mut [Word],
    ) {
        if !self.runs_inward {
            return self.pack_panels::<S>(outer, inner, S::COLUMNS, to);
        }
        let span = 8 * terms::<S>();
        let whole = inner.len() / span;
        let rest = inner.len() % span;
        for first in (0..S::COLUMNS).step_by(8) {
            // Columns past the edge repeat the last. Their sums are dropped.
            let line = |row: usize| self.lines[(outer.end - 1).min(outer.start + first + row)];
            let lines: [_; 8] = array::from_fn(|row| &line(row)[inner.clone()]);
            let mut squares = to.chunks_exact_mut(8 * S::COLUMNS);
            for (index, to) in (0..whole).zip(&mut squares) {
                let mut square = [[0; 8]; 8];
                for (words, line) in square.iter_mut().zip(lines) {
                    pack_run::<S, T>(&line[index * span..][..span], words);
                }
                write_transposed(simd, square, &mut to[first..]);
            }
            if let (1.., Some(to)) = (rest, squares.next()) {
                let mut square = [[0; 8]; 8];
                for (words, line) in square.iter_mut().zip(lines) {
                    pack_run::<S, T>(&line[whole * span..], words);
                }
                write_transposed(simd, square, &mut to[first..]);
            }
        }
    }

    /// Lists an address in each cache line of a block.
    #[inline(always)]
    pub fn list_lines(self, outer: &Range<usize>, inner: &Range<usize>, to: &mut Vec<*const u8>) {
        let (lines, run) = match self.runs_inward {
            true => (outer, inner),
            false => (inner, outer),
        };
        to.clear();
        for line in &self.lines[lines.clone()] {
            // From the end, since the run before it has brought in the start.
            let values = line[run.clone()].iter().rev();
            let firsts = values.step_by(CACHE_LINE / size_of::<T>());
            to.extend(firsts.map(|value| ptr::from_ref(value).cast()));
        }
    }
}

/// The words of terms that follow each other.
#[inline(always)]
fn pack_run<S: Simd, T: Element>(run: &[T], to: &mut [Word]) {
    if S::PAIRS {
        let (pairs, odd) = run.as_chunks();
        for (word, [first, second]) in to.iter_mut().zip(pairs) {
            *word = pair(*first, *second);
        }
        if let [last] = odd {
            to[pairs.len()] = pair(*last, 0.0);
        }
    } else {
        for (word, value) in to.iter_mut().zip(run) {
            *word = value.widen().to_bits();
        }
    }
}

/// Writes eight steps of eight columns of a panel.
#[inline(always)]
fn write_transposed<S: Simd>(simd: S, square: [[Word; 8]; 8], to: &mut [Word]) {
    for (step, words) in simd.transpose(square).iter().enumerate() {
        to[step * S::COLUMNS..][..8].copy_from_slice(words);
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
