//! Whole products, and their division among threads.

use std::mem::MaybeUninit;

use rayon::prelude::*;

use crate::{
    Matrix,
    instructions::Instructions,
    matrix::ranges,
    portion::{Portion, Write},
};

/// The most rows and columns in a portion, so that idle threads find some to take over.
const PORTION: [usize; 2] = [528, 768];
/// Below this, packing the operands once more costs more than another thread gains.
const SHORTEST_SIDE: usize = 128;
/// Every kernel's tile divides this.
const WHOLE_TILES: [usize; 2] = [12, 32];

impl Matrix<'_> {
    /// `self × rhs` in row-major order, cut into enough portions for this many of rayon's threads.
    pub fn product(&self, rhs: &Matrix<'_>, threads: usize) -> Vec<f32> {
        self.product_with(Instructions::best(), rhs, threads)
    }

    pub(crate) fn product_with(
        &self,
        instructions: Instructions,
        rhs: &Matrix<'_>,
        threads: usize,
    ) -> Vec<f32> {
        let [rows, columns] = self.shape_of_product(rhs);
        let [height, width] = portion_size([rows, columns], threads);
        let mut values = Vec::with_capacity(rows * columns);
        let bands = values.spare_capacity_mut()[..rows * columns].chunks_mut(height * columns);

        let mut portions = Vec::new();
        for (rows, band) in ranges(0..rows, height).zip(bands) {
            let first = portions.len();
            portions.extend(ranges(0..columns, width).map(|columns| Portion {
                lhs: self,
                rhs,
                scale: 1.0,
                write: Write::Replace,
                out: Vec::with_capacity(rows.len()),
                rows: rows.clone(),
                columns,
            }));
            for row in band.chunks_mut(columns) {
                for (portion, run) in portions[first..].iter_mut().zip(row.chunks_mut(width)) {
                    portion.out.push(run);
                }
            }
        }
        portions
            .into_par_iter()
            .for_each(|portion| instructions.multiply(portion));
        // SAFETY: the portions cover these elements, and each has written all of its own.
        #[allow(unsafe_code)]
        unsafe {
            values.set_len(rows * columns);
        }
        values
    }

    /// Writes `scale × self × rhs` to the first rows of `out`, on the calling thread.
    pub fn multiply(&self, rhs: &Matrix<'_>, scale: f32, write: Write, out: &mut [f32]) {
        let [rows, columns] = self.shape_of_product(rhs);
        let out: *mut [f32] = &mut out[..rows * columns];
        // SAFETY: the layout is the same, and a portion writes only initialised values.
        #[allow(unsafe_code)]
        let out = unsafe { &mut *(out as *mut [MaybeUninit<f32>]) };
        Instructions::best().multiply(Portion {
            lhs: self,
            rhs,
            scale,
            write,
            rows: 0..rows,
            columns: 0..columns,
            out: out.chunks_mut(columns).collect(),
        });
    }

    fn shape_of_product(&self, rhs: &Matrix<'_>) -> [usize; 2] {
        let [rows, inner] = self.shape();
        let [rhs_inner, columns] = rhs.shape();
        assert_eq!(inner, rhs_inner, "matmul: inner dimensions must match");
        [rows, columns]
    }
}

/// The size of the portions of an output, which keep `threads` equally busy where it is large enough.
fn portion_size(shape: [usize; 2], threads: usize) -> [usize; 2] {
    let mut cuts = [0, 1].map(|dim| shape[dim].div_ceil(PORTION[dim]));
    loop {
        let sides = [0, 1].map(|dim| shape[dim].div_ceil(cuts[dim]));
        let portions = cuts[0] * cuts[1];
        let longer = if sides[1] > sides[0] { 1 } else { 0 };
        let is_balanced = portions.is_multiple_of(threads) || portions >= 4 * threads;
        if is_balanced || shape[longer] / (cuts[longer] + 1) < SHORTEST_SIDE {
            return [0, 1].map(|dim| sides[dim].next_multiple_of(WHOLE_TILES[dim]));
        }
        cuts[longer] += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::portion_size;

    #[test]
    fn every_thread_gets_a_portion_unless_they_would_be_tiny() {
        assert_eq!(portion_size([504, 576], 1), [504, 576]);
        assert_eq!(portion_size([504, 576], 2), [504, 288]);
        assert_eq!(portion_size([504, 576], 4), [252, 288]);
        assert_eq!(portion_size([200, 7], 16), [204, 32]);
    }
}
