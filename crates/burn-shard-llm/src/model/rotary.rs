use std::{f64::consts::TAU, ops::Range};

use burn::{prelude::*, tensor::DType};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct RotaryConfig {
    pub theta: f64,
    pub scaling: RotaryScaling,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RotaryScaling {
    None,
    Linear {
        factor: f64,
    },
    /// Slows the pairs that turn fewer than `low` times in the original context by `factor`, leaves
    /// those that turn more than `high` times, and blends in between.
    Llama3 {
        factor: f64,
        low: f64,
        high: f64,
        original_context: f64,
    },
}

impl RotaryConfig {
    /// Radians per position for one pair of a head's elements.
    fn frequency(&self, pair: usize, head_dim: usize) -> f64 {
        let base = self.theta.powf(-2.0 * pair as f64 / head_dim as f64);
        match self.scaling {
            RotaryScaling::None => base,
            RotaryScaling::Linear { factor } => base / factor,
            RotaryScaling::Llama3 {
                factor,
                low,
                high,
                original_context,
            } => {
                let turns = original_context * base / TAU;
                let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                base * (kept + (1.0 - kept) / factor)
            }
        }
    }

    /// The cosines and the sines at these positions, as `[positions, head_dim / 2]`. They are `f32` in
    /// any precision, like the angles that the models were trained with.
    pub fn tables(
        &self,
        positions: Range<usize>,
        head_dim: usize,
        device: &Device,
    ) -> [Tensor<2>; 2] {
        let frequencies: Vec<_> = (0..head_dim / 2)
            .map(|pair| self.frequency(pair, head_dim) as f32)
            .collect();
        [f32::cos, f32::sin].map(|function| {
            let row = |position: usize| {
                frequencies
                    .iter()
                    .map(move |f| function(position as f32 * f))
            };
            let values = positions.clone().flat_map(row).collect();
            Tensor::from_data(
                TensorData::new(values, [positions.len(), head_dim / 2]),
                (device, DType::F32),
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// huggingface/transformers#29496: positions were rounded to bf16, so 256 and 257 were the same.
    #[test]
    fn angles_are_computed_in_f32_under_bf16() {
        let (config, device) = (
            RotaryConfig {
                theta: 1e4,
                scaling: RotaryScaling::None,
            },
            Device::flex(),
        );
        let [cos, sin] = config.tables(0..4096, 2, &device);
        let units = Tensor::<1>::from_floats([1.0, 0.0], &device)
            .expand([1, 4096, 1, 2])
            .cast(DType::BF16);
        let turned: Vec<f64> = burn_shard::ops::rotary(units, cos, sin)
            .into_data()
            .iter()
            .collect();
        for position in [256, 257, 4095] {
            let (sin, cos) = (position as f64).sin_cos();
            assert!(
                (turned[2 * position] - cos).hypot(turned[2 * position + 1] - sin) < 1.0 / 256.0
            );
        }
    }
}
