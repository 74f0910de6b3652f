//! The fused operations in plain tensor operations: the fallback for any backend and dtype.

use burn_backend::{
    Backend, Shape, TensorMetadata,
    tensor::{FloatTensor, IntTensor},
};

pub use crate::floats::{accumulator, log_sum_exp};
use crate::{
    descriptor::run_plain,
    floats::widen,
    kernels::{Kernel, with_options},
};

/// Runs a kernel.
pub fn run<B: Backend>(kernel: &Kernel, inputs: Vec<FloatTensor<B>>) -> Vec<FloatTensor<B>> {
    with_options!(kernel, |options| run_plain::<B, _>(options, inputs))
}

/// Adds tensors of one shape, in order and in at least `f32`.
pub(crate) fn sum_shards<B: Backend>(shards: Vec<FloatTensor<B>>) -> FloatTensor<B> {
    let dtype = shards[0].dtype();
    let sum = shards.into_iter().map(widen::<B>).reduce(B::float_add);
    B::float_cast(sum.expect("there is a first shard"), dtype.into())
}

/// Burn's `embedding_backward` in at least `f32`.
pub(crate) fn embedding_gradient<B: Backend>(
    rows: usize,
    grad: FloatTensor<B>,
    ids: IntTensor<B>,
) -> FloatTensor<B> {
    let grad = widen::<B>(grad);
    // Only the table's shape and dtype are read.
    let zero = B::float_zeros(Shape::new([1, 1]), &grad.device(), grad.dtype().into());
    let table = B::float_expand(zero, Shape::new([rows, grad.shape()[2]]));
    B::embedding_backward(table, grad, ids)
}
