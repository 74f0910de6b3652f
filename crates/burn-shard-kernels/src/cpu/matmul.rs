//! The matrix product of a member.
//!
//! Flex spreads each product over the whole thread pool, with a barrier for every block of the
//! inner dimension. Members already share that pool, so here the output is cut into independent
//! parts, which idle threads can take over.

use std::cell::Cell;

use burn_backend::{DType, Shape, TensorMetadata, bf16, ops::FloatTensorOps};
use burn_flex::{Flex, FlexTensor};
use burn_shard_matmul::Matrix;
use rayon::prelude::*;

use super::{
    CHUNK, Value,
    casts::cast,
    dense, from_values,
    lanes::{dot, vectorised},
};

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
    let has_kernel = |x: &FlexTensor| x.rank() == 2 && x.layout().num_elements() > 0;
    let are_matrices = has_kernel(&lhs) && has_kernel(&rhs);
    match (lhs.dtype(), rhs.dtype(), are_matrices) {
        (DType::F32, DType::F32, true) => product::<f32>(lhs, rhs),
        (DType::BF16, DType::BF16, true) => product::<bf16>(lhs, rhs),
        (DType::BF16, DType::BF16, _) | (DType::F16, DType::F16, _) => {
            matmul(widen(lhs), widen(rhs))
        }
        _ => Flex::float_matmul(lhs, rhs),
    }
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
    let sharers = 1 + usize::from(HAS_NEIGHBOURS.get());
    let threads = rayon::current_num_threads().div_ceil(sharers);
    let shape = Shape::new([lhs.shape()[0], rhs.shape()[1]]);
    from_values(lhs.product(rhs, threads), shape)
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

/// Whether it has elements, and its rows or its columns are contiguous.
fn is_matrix(tensor: &FlexTensor) -> bool {
    let has_runs = matches!(*tensor.layout().strides(), [stride, 1] | [1, stride] if stride >= 0);
    has_runs && tensor.layout().num_elements() > 0
}

fn matrix<T: Value>(tensor: &FlexTensor) -> Option<Matrix<'_>> {
    if !is_matrix(tensor) || tensor.dtype() != T::dtype() {
        return None;
    }
    let layout = tensor.layout();
    let [rows, columns] = tensor.shape().dims();
    let values = &tensor.storage::<T>()[layout.start_offset()..];
    Some(match *layout.strides() {
        [1, stride @ (0 | 2..)] => {
            Matrix::strided(values, [columns, rows], stride as usize).transposed()
        }
        ref strides => Matrix::strided(values, [rows, columns], strides[0].unsigned_abs()),
    })
}

/// Casts a transposed matrix in its memory order, which spares a transposition.
fn widen(tensor: FlexTensor) -> FlexTensor {
    if tensor.rank() == 2 && !tensor.is_contiguous() {
        cast(tensor.transpose(0, 1), DType::F32).transpose(0, 1)
    } else {
        cast(tensor, DType::F32)
    }
}
