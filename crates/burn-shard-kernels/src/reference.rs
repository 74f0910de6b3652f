//! The fused operations in plain tensor operations: the fallback for any backend and dtype.

use burn_backend::{Backend, DType, FloatDType, Scalar, TensorMetadata, tensor::FloatTensor};

use crate::AdamWStep;

/// The type in which values of `dtype` are summed, and optimizer state is kept.
pub fn accumulator(dtype: DType) -> FloatDType {
    match dtype {
        DType::F64 => FloatDType::F64,
        _ => FloatDType::F32,
    }
}

/// See [`Kernels::adamw`](crate::Kernels::adamw).
pub fn adamw<B: Backend>(step: &AdamWStep, tensors: [FloatTensor<B>; 4]) -> [FloatTensor<B>; 3] {
    let factors = step.factors(Scalar::Float);
    let dtype = tensors[0].dtype();
    let [weight, grad, moment_1, moment_2] = tensors.map(widen::<B>);
    let scale = B::float_mul_scalar;

    let grad = scale(grad, factors.grad_scale);
    let square = B::float_mul(grad.clone(), grad.clone());
    let moment_1 = B::float_add(scale(moment_1, factors.beta_1), scale(grad, factors.gain_1));
    let moment_2 = B::float_add(
        scale(moment_2, factors.beta_2),
        scale(square, factors.gain_2),
    );
    let root = scale(B::float_sqrt(moment_2.clone()), factors.unbias);
    let update = B::float_div(
        scale(moment_1.clone(), factors.rate),
        B::float_add_scalar(root, factors.epsilon),
    );
    let weight = B::float_sub(scale(weight, factors.shrink), update);
    [B::float_cast(weight, dtype.into()), moment_1, moment_2]
}

/// See [`Kernels::sum_squares`](crate::Kernels::sum_squares).
pub fn sum_squares<B: Backend>(tensor: FloatTensor<B>) -> FloatTensor<B> {
    let tensor = widen::<B>(tensor);
    B::float_sum(B::float_mul(tensor.clone(), tensor))
}

/// See [`MemberBackend::sum_shards`](crate::MemberBackend::sum_shards).
pub fn sum_shards<B: Backend>(shards: Vec<FloatTensor<B>>) -> FloatTensor<B> {
    let dtype = shards[0].dtype();
    let sum = shards.into_iter().map(widen::<B>).reduce(B::float_add);
    B::float_cast(sum.expect("there is a first shard"), dtype.into())
}

fn widen<B: Backend>(tensor: FloatTensor<B>) -> FloatTensor<B> {
    let dtype = accumulator(tensor.dtype());
    B::float_cast(tensor, dtype)
}
