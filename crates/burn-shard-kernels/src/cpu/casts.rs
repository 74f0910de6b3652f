//! Between `f32` and `bf16`. Flex converts one element at a time.

use std::cmp::Reverse;

use burn_backend::{DType, TensorMetadata, bf16, ops::FloatTensorOps};
use burn_flex::{Flex, FlexTensor};

use super::{Value, dense, from_values, lanes::vectorised};
use crate::floats;

/// Keeps the order in which the dimensions lie in memory, as Burn's cast does on a GPU. A weight is often
/// cast as a transposed view, and reordering it would take several times as long as the cast.
pub(crate) fn cast(tensor: FlexTensor, dtype: DType) -> FlexTensor {
    let strides = tensor.layout().strides();
    let is_permuted = !tensor.is_contiguous() && strides.iter().all(|stride| *stride > 0);
    if tensor.dtype() == dtype || !is_permuted {
        return cast_by_rows(tensor, dtype);
    }
    let mut order = Vec::from_iter(0..strides.len());
    let mut inverse = order.clone();
    order.sort_by_key(|dim| Reverse(strides[*dim]));
    inverse.sort_by_key(|place| order[*place]);
    let result = cast_by_rows(Flex::float_permute(tensor, &order), dtype);
    Flex::float_permute(result, &inverse)
}

fn cast_by_rows(tensor: FlexTensor, dtype: DType) -> FlexTensor {
    match (tensor.dtype(), dtype) {
        (DType::F32, DType::BF16) => convert::<f32, bf16>(tensor),
        (DType::BF16, DType::F32) => convert::<bf16, f32>(tensor),
        _ => floats::cast::<Flex>(tensor, dtype),
    }
}

fn convert<From: Value, To: Value>(tensor: FlexTensor) -> FlexTensor {
    let shape = tensor.shape();
    let tensor = match tensor.is_contiguous() {
        true => tensor,
        false => dense(tensor),
    };
    let from = &tensor.storage::<From>()[tensor.layout().start_offset()..][..shape.num_elements()];
    let mut values = Vec::with_capacity(from.len());
    vectorised!({ append::<From, To>(from, &mut values) });
    from_values(values, shape)
}

/// `Vec::extend` would be compiled apart from its caller, without the wider vectors.
#[inline(always)]
fn append<From: Value, To: Value>(from: &[From], to: &mut Vec<To>) {
    let mut block = [To::round(0.0); 1024];
    for from in from.chunks(block.len()) {
        write(from, &mut block);
        to.extend_from_slice(&block[..from.len()]);
    }
}

#[inline(always)]
pub(crate) fn write<From: Value, To: Value>(from: &[From], to: &mut [To]) {
    for (to, from) in to.iter_mut().zip(from) {
        *to = To::round(from.widen());
    }
}
