//! Counter-based random numbers. An element is a function of its tensor's key and its own index in
//! the whole tensor, so every mesh draws the same values however it slices them.

use std::f64::consts::TAU;

use burn_backend::{DType, Distribution, Element, ElementConversion, TensorData, bf16, f16};
use burn_shard_kernels::{Mask, split_mix};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::layout::Region;

/// A stream of keys, or of any other 64-bit values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Generator {
    /// Chooses the stream.
    pub seed: u64,
    /// How many values have been taken.
    pub drawn: u64,
}

impl Generator {
    pub(crate) fn new(seed: u64) -> Self {
        Self { seed, drawn: 0 }
    }

    pub(crate) fn next(&mut self) -> u64 {
        self.drawn += 1;
        split_mix(self.seed, self.drawn)
    }

    /// A number in `0..bound`.
    pub(crate) fn below(&mut self, bound: usize) -> usize {
        (self.next() % bound as u64) as usize
    }

    /// A number in `[0, 1)`.
    fn unit(&mut self) -> f64 {
        (self.next() >> 11) as f64 / (1u64 << 53) as f64
    }
}

/// The region of a Bernoulli tensor, in the form in which a device can draw the same values.
pub(crate) fn mask(key: u64, chance: f64, shape: &[usize], region: &Region) -> Mask {
    let mut runs = region.runs(shape);
    let first = runs.next().unwrap_or_default();
    Mask {
        key,
        chance,
        run: first.len(),
        stride: runs.next().map_or(0, |second| second.start - first.start),
        start: first.start,
    }
}

pub(crate) fn draw(
    key: u64,
    distribution: Distribution,
    shape: &[usize],
    dtype: DType,
    region: &Region,
) -> TensorData {
    let draw = match dtype {
        DType::F64 => draw_as::<f64>,
        DType::F16 => draw_as::<f16>,
        DType::BF16 => draw_as::<bf16>,
        dtype if dtype.is_float() => draw_as::<f32>,
        _ => draw_as::<i64>,
    };
    let distribution = match distribution {
        // For integers, Burn's default is the whole range of the type.
        Distribution::Default if !dtype.is_float() => {
            let half = 2f64.powi(8 * dtype.size() as i32 - 1);
            let low = if dtype.is_uint() { 0.0 } else { -half };
            Distribution::Uniform(low, (low + 2.0 * half).min(i64::MAX as f64))
        }
        other => other,
    };
    draw(key, distribution, shape, region).convert_dtype(dtype)
}

fn draw_as<E: Element>(
    key: u64,
    distribution: Distribution,
    shape: &[usize],
    region: &Region,
) -> TensorData {
    let element =
        |index: usize| sample::<E>(Generator::new(split_mix(key, index as u64)), distribution);
    let mut values = Vec::new();
    for run in region.runs(shape) {
        values.par_extend(run.into_par_iter().with_min_len(1 << 14).map(element));
    }
    values.shrink_to_fit();
    TensorData::new(values, region.shape(shape))
}

fn sample<E: Element>(mut generator: Generator, distribution: Distribution) -> E {
    let is_float = E::dtype().is_float();
    let (low, high) = match distribution {
        Distribution::Bernoulli(chance) => return u8::from(generator.unit() < chance).elem(),
        Distribution::Normal(mean, deviation) => {
            let radius = (-2.0 * (1.0 - generator.unit()).ln()).sqrt();
            return (mean + deviation * radius * (TAU * generator.unit()).cos()).elem();
        }
        Distribution::Uniform(low, high) => (low, high),
        Distribution::Default => (0.0, 1.0),
    };
    // Rounding to `E` can reach `high`, which the range excludes; such a draw is made again.
    let mut candidates = (0..8).map(|_| {
        let value = low + (high - low) * generator.unit();
        E::from_elem(if is_float { value } else { value.floor() })
    });
    let inside = candidates.find(|value| value.elem::<f64>() < high);
    inside.unwrap_or_else(|| low.elem())
}
