use std::f64::consts::TAU;

use burn::prelude::*;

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
}

/// Rotary position embedding that pairs the two halves of a head, as Hugging Face weights expect.
pub(super) struct Rotary {
    /// Both are `[1, tokens, 1, 2, head_dim / 2]`, and the sines of the first half are negated.
    cos: Tensor<5>,
    sin: Tensor<5>,
}

impl Rotary {
    pub fn new(config: &RotaryConfig, tokens: usize, head_dim: usize, device: &Device) -> Self {
        let half = head_dim / 2;
        let frequencies: Vec<_> = (0..half)
            .map(|pair| config.frequency(pair, head_dim))
            .collect();
        let table = |value: fn(f32) -> f32, first_sign: f32| {
            let mut values = Vec::with_capacity(tokens * head_dim);
            for position in 0..tokens {
                for sign in [first_sign, 1.0] {
                    // In `f32`, like the angles that the models were trained with.
                    let angles = frequencies.iter().map(|f| position as f32 * *f as f32);
                    values.extend(angles.map(|angle| sign * value(angle)));
                }
            }
            Tensor::from_data(TensorData::new(values, [1, tokens, 1, 2, half]), device)
        };
        Self {
            cos: table(f32::cos, 1.0),
            sin: table(f32::sin, -1.0),
        }
    }

    /// Takes and returns `[rows × tokens, heads × head_dim]`.
    pub fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        let ([count, width], [_, tokens, _, _, half]) = (x.dims(), self.cos.dims());
        let x = x.reshape([count / tokens, tokens, width / (2 * half), 2, half]);
        let turned = x.clone() * self.cos.clone() + x.flip([3]) * self.sin.clone();
        turned.reshape([count, width])
    }
}
