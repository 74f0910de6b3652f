//! The AdamW update.

mod cpu;
#[cfg(feature = "cube")]
mod cube;
#[cfg(test)]
mod tests;

use burn_backend::TensorData;

use crate::{
    descriptor::prelude::*,
    floats::{square, times},
    random::split_mix,
};

/// `[weight, gradient, moment_1, moment_2]` to the next `[weight, moment_1, moment_2]`, in place where a
/// tensor is not shared.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct AdamW {
    /// The learning rate.
    pub lr: f64,
    /// The decay rate of the first moment.
    pub beta_1: f64,
    /// The decay rate of the second moment.
    pub beta_2: f64,
    /// Added to the root of the second moment.
    pub epsilon: f64,
    /// Decoupled weight decay.
    pub weight_decay: f64,
    /// Multiplies the gradient first, which is how a clip is applied without another pass.
    pub grad_scale: f64,
    /// The number of this update, from 1.
    pub time: u64,
}

/// An [`AdamW`] as the factors of
///
/// ```text
/// m = beta_1 m + gain_1 g
/// v = beta_2 v + gain_2 g²            where g = grad_scale gradient
/// w = shrink w - rate m / (unbias √v + epsilon)
/// ```
#[derive(Clone, Copy)]
struct Factors<T> {
    grad_scale: T,
    beta_1: T,
    gain_1: T,
    beta_2: T,
    gain_2: T,
    shrink: T,
    rate: T,
    unbias: T,
    epsilon: T,
}

impl AdamW {
    /// Works in `f64` and rounds last: `1 - 0.999` in `f32` is off in the fifth digit.
    fn factors<T>(&self, round: impl Fn(f64) -> T) -> Factors<T> {
        let bias = |beta: f64| 1.0 - beta.powf(self.time as f64);
        Factors {
            grad_scale: round(self.grad_scale),
            beta_1: round(self.beta_1),
            gain_1: round(1.0 - self.beta_1),
            beta_2: round(self.beta_2),
            gain_2: round(1.0 - self.beta_2),
            shrink: round(1.0 - self.lr * self.weight_decay),
            rate: round(self.lr / bias(self.beta_1)),
            unbias: round(bias(self.beta_2).sqrt().recip()),
            epsilon: round(self.epsilon),
        }
    }
}

impl Descriptor for AdamW {
    const RULE: Rule = Rule::Update;

    fn outputs(&self, inputs: &[TensorSpec]) -> Vec<TensorSpec> {
        [0, 2, 3].map(|input| inputs[input].clone()).into()
    }

    /// Numbers of all sizes, which show approximate roots or quotients, and tiny numbers flushed to zero.
    fn rounding_probe() -> Option<(Self, Vec<TensorData>)> {
        const ELEMENTS: usize = 4096;
        let number = |seed: u64, index: usize| {
            let draw = split_mix(seed, index as u64) as i32 as f32 / i32::MAX as f32;
            draw * 0.5f32.powi((index % 80) as i32)
        };
        let input = |seed: u64, power: i32| {
            let values = (0..ELEMENTS).map(|index| number(seed, index).powi(power));
            TensorData::new(values.collect(), [ELEMENTS])
        };
        let step = Self {
            lr: 1e-3,
            beta_1: 0.9,
            beta_2: 0.999,
            epsilon: 1e-8,
            weight_decay: 0.1,
            grad_scale: 0.7,
            time: 3,
        };
        let inputs = vec![input(0, 1), input(1, 1), input(2, 1), input(3, 2)];
        Some((step, inputs))
    }

    fn plain<B: Backend>(&self, inputs: Vec<FloatTensor<B>>) -> Vec<FloatTensor<B>> {
        let k = self.factors(|value| value);
        let [weight, grad, moment_1, moment_2] = fixed(inputs);
        let grad = times::<B>(grad, k.grad_scale);
        let square = square::<B>(grad.clone());
        let moment_1 = B::float_add(times::<B>(moment_1, k.beta_1), times::<B>(grad, k.gain_1));
        let moment_2 = B::float_add(times::<B>(moment_2, k.beta_2), times::<B>(square, k.gain_2));
        let root = times::<B>(B::float_sqrt(moment_2.clone()), k.unbias);
        let root = B::float_add_scalar(root, Scalar::Float(k.epsilon));
        let update = B::float_div(times::<B>(moment_1.clone(), k.rate), root);
        let weight = B::float_sub(times::<B>(weight, k.shrink), update);
        vec![weight, moment_1, moment_2]
    }

    #[cfg(test)]
    fn samples<B: Kernels>(make: &Maker<B>) -> Samples<Self, B> {
        make.for_shapes(|shape| [(tests::STEP, tests::inputs(make, shape))])
    }
}
