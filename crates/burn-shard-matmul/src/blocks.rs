//! The loops around a tile, after Goto and van de Geijn (2008).
//!
//! A block of the left operand stays in the second cache. The right one, usually a weight, is packed a
//! panel at a time, just before its use. The next panel is fetched from memory meanwhile.

use std::cell::RefCell;

use crate::{
    Element,
    matrix::{Lines, ranges},
    pack::{DEPTH, Operand, ROW_STRIDE, terms},
    portion::{Portion, Write},
    tile::{MOST_COLUMNS, Simd, Tile, Word},
};

/// The most rows in a block.
const HEIGHT: usize = 264;

/// Aligned, so that no vector straddles two cache lines.
#[repr(C, align(64))]
pub(crate) struct Scratch {
    block: [Word; HEIGHT * ROW_STRIDE],
    panel: [Word; MOST_COLUMNS * DEPTH],
}

impl Scratch {
    pub fn with(work: impl FnOnce(&mut Self)) {
        thread_local! {
            static SCRATCH: RefCell<Box<Scratch>> = RefCell::new(
                // SAFETY: it is all integers. `Box::new` would build it on the stack first.
                #[allow(unsafe_code)]
                unsafe { Box::new_zeroed().assume_init() },
            );
        }
        SCRATCH.with_borrow_mut(|scratch| work(scratch));
    }
}

/// The size of equal blocks of at most `most`, as a multiple of `unit`, which divides `most`.
fn even(len: usize, most: usize, unit: usize) -> usize {
    len.div_ceil(len.div_ceil(most)).next_multiple_of(unit)
}

/// All of it is inlined, so that it is compiled for the caller's instructions.
#[inline(always)]
pub(crate) fn multiply<S: Simd>(simd: S, portion: Portion<'_>, scratch: &mut Scratch) {
    match (&portion.lhs.lines, &portion.rhs.lines) {
        (Lines::F32(lhs), Lines::F32(rhs)) if !S::PAIRS => {
            by_block(simd, lhs, rhs, portion, scratch)
        }
        (Lines::Bf16(lhs), Lines::Bf16(rhs)) => by_block(simd, lhs, rhs, portion, scratch),
        _ => panic!("matmul: the dtypes must match"),
    }
}

#[inline(always)]
fn by_block<S: Simd, T: Element>(
    simd: S,
    lhs: &[&[T]],
    rhs: &[&[T]],
    mut portion: Portion<'_>,
    Scratch { block, panel }: &mut Scratch,
) {
    let lhs = Operand {
        lines: lhs,
        runs_inward: !portion.lhs.is_transposed,
    };
    let rhs = Operand {
        lines: rhs,
        runs_inward: portion.rhs.is_transposed,
    };
    let len = portion.lhs.shape()[1];
    let height = even(portion.rows.len(), HEIGHT, S::ROWS);
    let depth = even(len, DEPTH * terms::<S>(), 16);
    let mut ahead = Vec::new();

    for (outer, out) in ranges(portion.rows.clone(), height).zip(portion.out.chunks_mut(height)) {
        for inner in ranges(0..len, depth) {
            let steps = inner.len().div_ceil(terms::<S>());
            let write = match inner.start {
                0 => portion.write,
                _ => Write::Add,
            };
            match lhs.runs_inward {
                true => lhs.pack_rows::<S>(&outer, &inner, block),
                false => lhs.pack_panels::<S>(&outer, &inner, S::ROWS, block),
            }
            for columns in ranges(portion.columns.clone(), S::COLUMNS) {
                rhs.pack_panel(simd, &columns, &inner, panel);
                let (left, top) = match columns.end < portion.columns.end {
                    true => (columns.end, inner.start),
                    false => (portion.columns.start, inner.end),
                };
                let next = left..portion.columns.end.min(left + S::COLUMNS);
                rhs.list_lines(&next, &(top..len.min(top + depth)), &mut ahead);
                let share = ahead.len().div_ceil(out.len().div_ceil(S::ROWS));
                let mut shares = ahead.chunks(share.max(1));
                for (strip, out) in out.chunks_mut(S::ROWS).enumerate() {
                    let ahead = shares.next().unwrap_or_default();
                    let tile = |start: usize, lhs_strides, out| Tile {
                        lhs: &block[strip * S::ROWS * start..],
                        lhs_strides,
                        rhs: &panel[..steps * S::COLUMNS],
                        ahead,
                        scale: portion.scale,
                        write,
                        out,
                        left: columns.start - portion.columns.start,
                    };
                    // Two copies of the loop, each with constant strides.
                    match lhs.runs_inward {
                        true => tile(ROW_STRIDE, [ROW_STRIDE, 1], out).multiply(simd),
                        false => tile(steps, [1, S::ROWS], out).multiply(simd),
                    }
                }
            }
        }
    }
}
