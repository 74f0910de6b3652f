//! Small operations on the float tensors of any backend.

use std::ops::Range;

use burn_backend::{
    Backend, BoolDType, DType, DeviceOps, FloatDType, Scalar, Shape, Slice, TensorData,
    TensorMetadata, tensor::FloatTensor,
};

/// The type in which values of `dtype` are summed, and optimizer state is kept.
pub fn accumulator(dtype: DType) -> FloatDType {
    match dtype {
        DType::F64 => FloatDType::F64,
        _ => FloatDType::F32,
    }
}

/// The logarithm of the sum of the exponentials along `dim`.
pub fn log_sum_exp<B: Backend>(x: FloatTensor<B>, dim: usize) -> FloatTensor<B> {
    let max = B::float_max_dim(x.clone(), dim);
    let sum = B::float_sum_dim(B::float_exp(B::float_sub(x, max.clone())), dim);
    B::float_add(B::float_log(sum), max)
}

pub(crate) fn widen<B: Backend>(tensor: FloatTensor<B>) -> FloatTensor<B> {
    let dtype = accumulator(tensor.dtype());
    cast::<B>(tensor, dtype.into())
}

pub(crate) fn cast<B: Backend>(tensor: FloatTensor<B>, dtype: DType) -> FloatTensor<B> {
    if tensor.dtype() == dtype {
        tensor
    } else {
        B::float_cast(tensor, dtype.into())
    }
}

/// Host values on the device and in the dtype of `like`.
pub(crate) fn constant<B: Backend>(
    values: Vec<f64>,
    shape: Shape,
    like: &FloatTensor<B>,
) -> FloatTensor<B> {
    let data = TensorData::new(values, shape).convert_dtype(like.dtype());
    B::float_from_data(data, &like.device())
}

pub(crate) fn bool_dtype(tensor: &impl TensorMetadata<Device: DeviceOps>) -> BoolDType {
    tensor.device().defaults().bool_dtype
}

pub(crate) fn square<B: Backend>(x: FloatTensor<B>) -> FloatTensor<B> {
    B::float_mul(x.clone(), x)
}

pub(crate) fn times<B: Backend>(x: FloatTensor<B>, factor: f64) -> FloatTensor<B> {
    B::float_mul_scalar(x, Scalar::Float(factor))
}

pub(crate) fn blocks(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len)
        .step_by(size)
        .map(move |start| start..len.min(start + size))
}

pub(crate) fn slices(tensor: &impl TensorMetadata, dim: usize, rows: Range<usize>) -> Vec<Slice> {
    let mut slices: Vec<Slice> = tensor.shape().iter().map(|len| (0..*len).into()).collect();
    slices[dim] = rows.into();
    slices
}

pub(crate) fn narrow<B: Backend>(
    tensor: &FloatTensor<B>,
    dim: usize,
    rows: Range<usize>,
) -> FloatTensor<B> {
    match rows.len() == tensor.shape()[dim] {
        true => tensor.clone(),
        false => B::float_slice(tensor.clone(), &slices(tensor, dim, rows)),
    }
}

pub(crate) fn join<B: Backend>(mut parts: Vec<FloatTensor<B>>, dim: usize) -> FloatTensor<B> {
    match parts.len() {
        1 => parts.remove(0),
        _ => B::float_cat(parts, dim),
    }
}
