//! Sums in a fixed order. Flex adds a large tensor's parts in the order in which threads took them.

use burn_backend::Shape;
use burn_flex::FlexTensor;
use rayon::prelude::*;

use super::{
    CHUNK, from_values,
    lanes::{total, vectorised},
};

pub(crate) fn sum(tensor: FlexTensor) -> FlexTensor {
    by_chunk(&tensor, |chunk| vectorised!({ total(chunk) }))
}

/// Adds up what `partial` returns for each chunk of a dense tensor.
pub(crate) fn by_chunk(tensor: &FlexTensor, partial: fn(&[f32]) -> f32) -> FlexTensor {
    let partials: Vec<f32> = tensor.storage().par_chunks(CHUNK).map(partial).collect();
    let sum: f64 = partials.into_iter().map(f64::from).sum();
    from_values(vec![sum as f32], Shape::new([1]))
}

/// Adds each of the parts to `sums`, element by element.
pub(crate) fn add_in_order(mut sums: Vec<f32>, parts: Vec<Vec<f32>>) -> Vec<f32> {
    for part in parts {
        for (sum, value) in sums.iter_mut().zip(part) {
            *sum += value;
        }
    }
    sums
}
