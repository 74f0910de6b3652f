//! Between `f32` and `bf16`. Flex converts one element at a time.

use burn_backend::{DType, TensorMetadata, bf16};
use burn_flex::{Flex, FlexTensor};

use super::{Value, dense, from_values, lanes::vectorised};
use crate::floats;

pub(crate) fn cast(tensor: FlexTensor, dtype: DType) -> FlexTensor {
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
