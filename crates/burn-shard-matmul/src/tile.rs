//! The innermost loop: a few rows by two vectors of sums, which stay in registers.
#![allow(unsafe_code, reason = "bounds checks would take the loop's registers")]

use std::{array, mem::MaybeUninit};

use crate::portion::Write;

/// The most columns in a tile.
pub(crate) const MOST_COLUMNS: usize = 32;

/// One `f32`, or with [`Simd::PAIRS`] two `bf16` that follow each other in a sum.
pub(crate) type Word = u32;

/// A processor's vectors. A value of such a type proves that the processor has their instructions.
pub(crate) trait Simd: Copy {
    type Vector: Copy;

    const LANES: usize;
    /// The rows of a tile, which are as many as the registers hold.
    const ROWS: usize;
    const COLUMNS: usize = 2 * Self::LANES;
    const PAIRS: bool = false;

    fn splat(self, word: Word) -> Self::Vector;

    /// # Safety
    ///
    /// `from` must point to a vector's initialised words.
    #[inline(always)]
    unsafe fn load(self, from: *const Word) -> Self::Vector {
        // SAFETY: the caller's.
        unsafe { from.cast::<Self::Vector>().read_unaligned() }
    }

    /// `a × b + c`, of lanes of `f32`.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;

    /// The same for lanes of words.
    #[inline(always)]
    fn add_products(self, a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector {
        self.mul_add(a, b, sum)
    }

    #[inline(always)]
    fn transpose(self, rows: [[Word; 8]; 8]) -> [[Word; 8]; 8] {
        array::from_fn(|column| rows.map(|row| row[column]))
    }

    /// Asks for a cache line that will soon be needed.
    #[inline(always)]
    fn prefetch<T>(self, _address: *const T) {}
}

/// Packed operands, and the place for their product.
pub(crate) struct Tile<'a, 'b> {
    pub lhs: &'a [Word],
    /// The distances in `lhs` between two rows, and between two steps of a sum.
    pub lhs_strides: [usize; 2],
    /// [`Simd::COLUMNS`] words for each step.
    pub rhs: &'a [Word],
    /// Cache lines to ask for meanwhile. All at once, they would hold up the loop.
    pub ahead: &'a [*const u8],
    pub scale: f32,
    pub write: Write,
    /// At most [`Simd::ROWS`] rows, which are initialised if the product is added.
    pub out: &'a mut [&'b mut [MaybeUninit<f32>]],
    /// The tile's first column in those.
    pub left: usize,
}

impl Tile<'_, '_> {
    #[inline(always)]
    pub fn multiply<S: Simd>(self, simd: S) {
        match self.out.len() {
            ..=2 => self.in_rows::<S, 2>(simd),
            3..=4 => self.in_rows::<S, 4>(simd),
            _ if S::ROWS == 6 => self.in_rows::<S, 6>(simd),
            5..=8 => self.in_rows::<S, 8>(simd),
            _ => self.in_rows::<S, 12>(simd),
        }
    }

    #[inline(always)]
    fn in_rows<S: Simd, const ROWS: usize>(self, simd: S) {
        let [down, along] = self.lhs_strides;
        let steps = self.rhs.len() / S::COLUMNS;
        assert!(steps > 0 && (ROWS - 1) * down + (steps - 1) * along < self.lhs.len());

        let mut sums = [[simd.splat(0); 2]; ROWS];
        let mut lhs = self.lhs.as_ptr();
        let mut rhs = self.rhs.as_ptr();
        // No closure, which would be compiled without the caller's instructions.
        macro_rules! step {
            () => {
                // SAFETY: it runs `steps` times, for which both lengths were checked above.
                unsafe {
                    let columns = [simd.load(rhs), simd.load(rhs.add(S::LANES))];
                    for (row, sums) in sums.iter_mut().enumerate() {
                        let factor = simd.splat(*lhs.add(row * down));
                        sums[0] = simd.add_products(factor, columns[0], sums[0]);
                        sums[1] = simd.add_products(factor, columns[1], sums[1]);
                    }
                }
                (lhs, rhs) = (lhs.wrapping_add(along), rhs.wrapping_add(S::COLUMNS));
            };
        }
        let mut out = self.out.iter();
        let mut ahead = self.ahead.iter();
        for _ in 0..steps / 4 {
            if let Some(row) = out.next() {
                let first = row.as_ptr().wrapping_add(self.left);
                simd.prefetch(first);
                simd.prefetch(first.wrapping_add(S::COLUMNS - 1));
            } else if let Some(line) = ahead.next() {
                simd.prefetch(*line);
            }
            step!();
            step!();
            step!();
            step!();
        }
        for _ in 0..steps % 4 {
            step!();
        }

        for (row, sums) in self.out.iter_mut().zip(sums) {
            let row = &mut row[self.left..];
            if row.len() >= S::COLUMNS {
                store(simd, sums, self.scale, self.write, row);
            } else {
                let mut whole = [MaybeUninit::new(0.0); MOST_COLUMNS];
                whole[..row.len()].copy_from_slice(row);
                store(simd, sums, self.scale, self.write, &mut whole);
                row.copy_from_slice(&whole[..row.len()]);
            }
        }
    }
}

#[inline(always)]
fn store<S: Simd>(
    simd: S,
    sums: [S::Vector; 2],
    scale: f32,
    write: Write,
    row: &mut [MaybeUninit<f32>],
) {
    let row = row[..S::COLUMNS].as_mut_ptr().cast::<S::Vector>();
    for (index, sum) in sums.into_iter().enumerate() {
        // SAFETY: the row has two vectors, which are initialised if the product is added.
        unsafe {
            let before = match write {
                Write::Replace => simd.splat(0),
                Write::Add => row.add(index).read_unaligned(),
            };
            let after = simd.mul_add(sum, simd.splat(scale.to_bits()), before);
            row.add(index).write_unaligned(after);
        }
    }
}
