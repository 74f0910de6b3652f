use burn_backend::Shape;
use burn_flex::FlexTensor;
use rayon::prelude::*;

use super::{CHUNK, dense, from_values};

/// Independent sums, enough to fill several vector registers.
const LANES: usize = 32;

pub(super) fn sum_squares(tensor: FlexTensor) -> FlexTensor {
    let tensor = dense(tensor);
    let arch = pulp::Arch::new();
    let partials: Vec<f64> = tensor
        .storage()
        .par_chunks(CHUNK)
        .map(|chunk| {
            arch.dispatch(
                #[inline(always)]
                || sum_chunk(chunk),
            )
        })
        .collect();
    let sum: f64 = partials.iter().sum();
    from_values(vec![sum as f32], Shape::new([1]))
}

#[inline(always)]
fn sum_chunk(values: &[f32]) -> f64 {
    let (rows, rest) = values.as_chunks::<LANES>();
    let mut lanes = [0.0f32; LANES];
    for row in rows {
        for (lane, value) in lanes.iter_mut().zip(row) {
            *lane += value * value;
        }
    }
    let rest = rest.iter().map(|value| value * value);
    lanes.into_iter().chain(rest).map(f64::from).sum()
}
