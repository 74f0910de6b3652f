//! The matrix product of a member.
//!
//! Flex spreads each product over the whole thread pool, with a barrier for every block of the
//! inner dimension. Members already share that pool, so here the output is cut into independent
//! tiles, which idle threads can take over.

use std::cell::Cell;

use burn_backend::{DType, FloatDType, Shape, TensorMetadata, ops::FloatTensorOps};
use burn_flex::{Flex, FlexTensor};
use rayon::prelude::*;

use super::{from_values, is_f32};

/// The most rows and columns in a tile. The inner dimension is never cut, so that a result does not
/// depend on the number of threads.
const TILE: [usize; 2] = [512, 768];
/// Below this, packing the operands once more costs more than another thread gains.
const SHORTEST_SIDE: usize = 128;

thread_local! {
    static HAS_NEIGHBOURS: Cell<bool> = const { Cell::new(false) };
}

/// Runs one member's work while at least one other runs its own, so that a product counts on only half
/// of the threads. No result depends on it.
pub fn side_by_side<R>(work: impl FnOnce() -> R) -> R {
    let before = HAS_NEIGHBOURS.replace(true);
    let result = work();
    HAS_NEIGHBOURS.set(before);
    result
}

pub(super) fn matmul(lhs: FlexTensor, rhs: FlexTensor) -> FlexTensor {
    let dtype = lhs.dtype();
    if matches!(dtype, DType::BF16 | DType::F16) && rhs.dtype() == dtype {
        return Flex::float_cast(matmul(widen(lhs), widen(rhs)), dtype.into());
    }
    let suits = |tensor: &FlexTensor| {
        is_f32(tensor) && tensor.rank() == 2 && tensor.layout().num_elements() > 0
    };
    if !suits(&lhs) || !suits(&rhs) {
        return Flex::float_matmul(lhs, rhs);
    }
    let ([rows, inner], [rhs_inner, columns]) = (lhs.shape().dims(), rhs.shape().dims());
    assert_eq!(inner, rhs_inner, "matmul: inner dimensions must match");

    let sharers = 1 + usize::from(HAS_NEIGHBOURS.get());
    let threads = rayon::current_num_threads().div_ceil(sharers);
    let [height, width] = tile([rows, columns], threads);
    let across = columns.div_ceil(width);
    let mut values = vec![0.0f32; rows * columns];
    let out = Output(values.as_mut_ptr());

    (0..rows.div_ceil(height) * across)
        .into_par_iter()
        .for_each(|tile| {
            let (top, left) = (tile / across * height, tile % across * width);
            let lhs = lhs.narrow(0, top, height.min(rows - top));
            let rhs = rhs.narrow(1, left, width.min(columns - left));
            // SAFETY: the tile lies within `values`, and no two tiles overlap.
            #[allow(unsafe_code)]
            unsafe {
                multiply(&lhs, &rhs, out.at(top * columns + left), columns);
            }
        });
    from_values(values, Shape::new([rows, columns]))
}

/// The size of the tiles of an output, which keep `threads` equally busy where it is large enough.
fn tile(shape: [usize; 2], threads: usize) -> [usize; 2] {
    let mut cuts = [0, 1].map(|dim| shape[dim].div_ceil(TILE[dim]));
    loop {
        let sides = [0, 1].map(|dim| shape[dim].div_ceil(cuts[dim]));
        let (tiles, longer) = (cuts[0] * cuts[1], usize::from(sides[1] > sides[0]));
        let is_balanced = tiles.is_multiple_of(threads) || tiles >= 4 * threads;
        if is_balanced || shape[longer] / (cuts[longer] + 1) < SHORTEST_SIDE {
            return sides;
        }
        cuts[longer] += 1;
    }
}

/// Casts a transposed matrix in its memory order, which spares a transposition.
fn widen(tensor: FlexTensor) -> FlexTensor {
    let cast = |tensor| Flex::float_cast(tensor, FloatDType::F32);
    if tensor.rank() == 2 && !tensor.is_contiguous() {
        cast(tensor.transpose(0, 1)).transpose(0, 1)
    } else {
        cast(tensor)
    }
}

struct Output(*mut f32);

// SAFETY: threads write to disjoint tiles, and nothing reads until they have all finished.
#[allow(unsafe_code)]
unsafe impl Sync for Output {}

impl Output {
    fn at(&self, offset: usize) -> *mut f32 {
        self.0.wrapping_add(offset)
    }
}

/// Writes `lhs × rhs` to rows that start at `out`, `stride` elements apart.
///
/// # Safety
///
/// The inner dimensions must agree, and those rows must be valid and the caller's alone.
#[allow(unsafe_code)]
unsafe fn multiply(lhs: &FlexTensor, rhs: &FlexTensor, out: *mut f32, stride: usize) {
    let ([rows, inner], [_, columns]) = (lhs.shape().dims(), rhs.shape().dims());
    let (lhs_strides, rhs_strides) = (lhs.layout().strides(), rhs.layout().strides());
    let first = |tensor: &FlexTensor| {
        let storage = tensor.storage::<f32>().as_ptr();
        storage.wrapping_add(tensor.layout().start_offset())
    };
    // SAFETY: a layout addresses only its tensor's storage, and the caller vouches for `out`.
    unsafe {
        gemm::gemm(
            rows,
            columns,
            inner,
            out,
            1,
            stride as isize,
            false,
            first(lhs),
            lhs_strides[1],
            lhs_strides[0],
            first(rhs),
            rhs_strides[1],
            rhs_strides[0],
            0.0,
            1.0,
            false,
            false,
            false,
            gemm::Parallelism::None,
        );
    }
}

#[cfg(test)]
mod tests {
    use super::tile;

    #[test]
    fn every_thread_gets_a_tile_unless_they_would_be_tiny() {
        assert_eq!(tile([512, 576], 1), [512, 576]);
        assert_eq!(tile([512, 576], 2), [512, 288]);
        assert_eq!(tile([512, 576], 4), [256, 288]);
        assert_eq!(tile([200, 7], 16), [200, 7]);
    }
}
