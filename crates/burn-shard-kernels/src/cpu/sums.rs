//! Sums in a fixed order. Flex adds a large tensor's parts in the order in which threads took them.

use burn_backend::Shape;
use burn_flex::FlexTensor;
use rayon::prelude::*;

use super::{
    CHUNK, from_values,
    lanes::{dot, total, vectorised},
};

pub(super) fn sum(tensor: FlexTensor) -> FlexTensor {
    by_chunk(&tensor, |chunk| vectorised!({ total(chunk) }))
}

pub(super) fn sum_squares([tensor]: [FlexTensor; 1]) -> FlexTensor {
    by_chunk(&tensor, |chunk| vectorised!({ dot(chunk, chunk) }))
}

fn by_chunk(tensor: &FlexTensor, partial: fn(&[f32]) -> f32) -> FlexTensor {
    let partials: Vec<f32> = tensor.storage().par_chunks(CHUNK).map(partial).collect();
    let sum: f64 = partials.into_iter().map(f64::from).sum();
    from_values(vec![sum as f32], Shape::new([1]))
}
