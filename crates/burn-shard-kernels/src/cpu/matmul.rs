//! The matrix product of a member.
//!
//! Flex spreads each product over the whole thread pool, with a barrier for every block of the
//! inner dimension. Members already share that pool, so here the output is cut into independent
//! parts, which idle threads can take over.

use std::cell::Cell;

use burn_backend::{DType, Shape, TensorMetadata, bf16, ops::FloatTensorOps};
use burn_flex::{Flex, FlexTensor};
use burn_shard_matmul::{Matrix, Write};
use rayon::prelude::*;

use super::{
    CHUNK, Value,
    casts::cast,
    dense, from_values,
    lanes::{dot, vectorised},
};

/// The multiply-adds for which another thread is worth waking.
const LEAST_TASK: usize = 1 << 20;
/// Flex is faster on a batch of products that have fewer each.
const LEAST_IN_BATCH: usize = 1 << 13;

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

/// The product in at least `f32`.
pub(crate) fn matmul(lhs: FlexTensor, rhs: FlexTensor) -> FlexTensor {
    let has_elements = [&lhs, &rhs].iter().all(|x| x.layout().num_elements() > 0);
    let is_ours = has_elements && (lhs.rank() == 2 || multiply_adds(&lhs, &rhs) >= LEAST_IN_BATCH);
    match (lhs.dtype(), rhs.dtype(), is_ours) {
        (DType::F32, DType::F32, true) => batched::<f32>(lhs, rhs),
        (DType::BF16, DType::BF16, true) => batched::<bf16>(lhs, rhs),
        (DType::BF16, DType::BF16, _) | (DType::F16, DType::F16, _) => {
            matmul(cast(lhs, DType::F32), cast(rhs, DType::F32))
        }
        _ => Flex::float_matmul(lhs, rhs),
    }
}

/// Counts those of one product in a batch.
fn multiply_adds(lhs: &FlexTensor, rhs: &FlexTensor) -> usize {
    let last = lhs.rank() - 1;
    lhs.shape()[last - 1] * lhs.shape()[last] * rhs.shape()[last]
}

/// Multiplies matrices along leading dimensions, which broadcast.
fn batched<T: Value>(lhs: FlexTensor, rhs: FlexTensor) -> FlexTensor {
    let leading = lhs.rank() - 2;
    if leading == 0 {
        return product::<T>(lhs, rhs);
    }
    let [lhs, rhs] = [lhs, rhs].map(|x| if has_runs(&x) { x } else { dense(x) });
    let mut shape = lhs.shape();
    for dim in 0..leading {
        shape[dim] = shape[dim].max(rhs.shape()[dim]);
    }
    shape[leading + 1] = rhs.shape()[leading + 1];
    let nth = |x: &FlexTensor, mut index: usize| {
        let layout = x.layout();
        let mut offset = layout.start_offset();
        for dim in (0..leading).rev() {
            let position = index % shape[dim] % layout.shape()[dim];
            offset += position * layout.strides()[dim].unsigned_abs();
            index /= shape[dim];
        }
        offset
    };
    let operands = |index| [&lhs, &rhs].map(|x| matrix_at::<T>(x, nth(x, index)));
    let count: usize = shape[..leading].iter().product();
    let mut values = vec![0.0f32; shape.num_elements()];
    let parts = values
        .par_chunks_mut(shape.num_elements() / count)
        .enumerate();
    let parts = parts.with_min_len(LEAST_TASK.div_ceil(multiply_adds(&lhs, &rhs)));
    let threads_each = threads() / count;
    parts.for_each(|(index, part)| match operands(index) {
        [lhs, rhs] if threads_each > 1 => part.copy_from_slice(&lhs.product(&rhs, threads_each)),
        [lhs, rhs] => lhs.multiply(&rhs, 1.0, Write::Replace, part),
    });
    from_values(values, shape)
}

/// Like [`matmul`], for a right operand in slices along `dim`, if they can be read where they lie.
pub(crate) fn matmul_in_place(
    lhs: &FlexTensor,
    slices: &[FlexTensor],
    dim: usize,
) -> Option<FlexTensor> {
    fn product<T: Value>(
        lhs: &FlexTensor,
        slices: &[FlexTensor],
        dim: usize,
    ) -> Option<FlexTensor> {
        let slices = slices.iter().map(matrix::<T>).collect::<Option<_>>()?;
        Some(multiply(&matrix::<T>(lhs)?, &Matrix::join(slices, dim)?))
    }
    match lhs.dtype() {
        // One row may take another path, whose bits it must have here too.
        _ if lhs.shape()[0] == 1 => None,
        DType::F32 => product::<f32>(lhs, slices, dim),
        DType::BF16 => product::<bf16>(lhs, slices, dim),
        _ => None,
    }
}

fn product<T: Value>(lhs: FlexTensor, rhs: FlexTensor) -> FlexTensor {
    let [lhs, rhs] = [lhs, rhs].map(|x| if is_matrix(&x) { x } else { dense(x) });
    if lhs.shape()[0] == 1 && rhs.layout().strides()[0] == 1 {
        let shape = Shape::new([1, rhs.shape()[1]]);
        return from_values(row_by_columns::<T>(&dense(lhs), &rhs), shape);
    }
    let [lhs, rhs] = [&lhs, &rhs].map(|x| matrix::<T>(x).expect("it is dense"));
    multiply(&lhs, &rhs)
}

fn multiply(lhs: &Matrix<'_>, rhs: &Matrix<'_>) -> FlexTensor {
    let shape = Shape::new([lhs.shape()[0], rhs.shape()[1]]);
    from_values(lhs.product(rhs, threads()), shape)
}

/// Returns the threads that this member can count on.
fn threads() -> usize {
    let sharers = 1 + usize::from(HAS_NEIGHBOURS.get());
    rayon::current_num_threads().div_ceil(sharers)
}

/// Multiplies one row, as in generation. Memory limits that, so each column is read once, in order.
fn row_by_columns<T: Value>(row: &FlexTensor, columns: &FlexTensor) -> Vec<f32> {
    let row = row.storage::<T>();
    let layout = columns.layout();
    let values = &columns.storage::<T>()[layout.start_offset()..];
    let stride = layout.strides()[1].unsigned_abs();
    let indices = (0..columns.shape()[1]).into_par_iter();
    indices
        .with_min_len(CHUNK.div_ceil(row.len()))
        .map(|index| vectorised!({ dot(row, &values[index * stride..][..row.len()]) }))
        .collect()
}

/// Whether the rows or the columns of its last two dimensions are contiguous, and nothing runs backwards.
fn has_runs(tensor: &FlexTensor) -> bool {
    let strides = tensor.layout().strides();
    matches!(strides, [.., _, 1] | [.., 1, _]) && strides.iter().all(|stride| *stride >= 0)
}

fn is_matrix(tensor: &FlexTensor) -> bool {
    tensor.rank() == 2 && has_runs(tensor) && tensor.layout().num_elements() > 0
}

fn matrix<T: Value>(tensor: &FlexTensor) -> Option<Matrix<'_>> {
    let fits = is_matrix(tensor) && tensor.dtype() == T::dtype();
    fits.then(|| matrix_at::<T>(tensor, tensor.layout().start_offset()))
}

/// Views the last two dimensions of a tensor that [has runs](has_runs), from an element of its storage on.
fn matrix_at<T: Value>(tensor: &FlexTensor, offset: usize) -> Matrix<'_> {
    let layout = tensor.layout();
    let leading = tensor.rank() - 2;
    let rows = layout.shape()[leading];
    let columns = layout.shape()[leading + 1];
    let values = &tensor.storage::<T>()[offset..];
    match layout.strides()[leading..] {
        [1, stride @ (0 | 2..)] => {
            Matrix::strided(values, [columns, rows], stride as usize).transposed()
        }
        ref strides => Matrix::strided(values, [rows, columns], strides[0].unsigned_abs()),
    }
}
