//! The gate of a Llama's feed-forward layer.

mod cpu;
#[cfg(feature = "cube")]
mod cube;

use crate::descriptor::prelude::*;

/// `[gate, up]` to `silu(gate) × up`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SwiGlu;

/// `[gate, up, dy]` to `[dgate, dup]`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SwiGluBackward;

impl Descriptor for SwiGlu {
    const RULE: Rule = Rule::Along;
    const ACTIVATIONS: &[usize] = &[0, 1];

    fn plain<B: Backend>(&self, inputs: Vec<FloatTensor<B>>) -> Vec<FloatTensor<B>> {
        let [gate, up] = fixed(inputs);
        let silu = B::float_mul(B::sigmoid(gate.clone()), gate);
        vec![B::float_mul(silu, up)]
    }

    #[cfg(test)]
    fn samples<B: Kernels>(make: &Maker<B>) -> Samples<Self, B> {
        make.for_shapes(|shape| {
            let gate = B::float_mul_scalar(make.wave(&shape, 0), 16.0.into());
            [(Self, vec![gate, make.transposed(shape, 1)])]
        })
    }
}

impl Descriptor for SwiGluBackward {
    const RULE: Rule = Rule::Along;
    const ACTIVATIONS: &[usize] = &[0, 1, 2];

    fn outputs(&self, inputs: &[TensorSpec]) -> Vec<TensorSpec> {
        inputs[..2].to_vec()
    }

    fn plain<B: Backend>(&self, inputs: Vec<FloatTensor<B>>) -> Vec<FloatTensor<B>> {
        let [gate, up, dy] = fixed(inputs);
        let sigmoid = B::sigmoid(gate.clone());
        let silu = B::float_mul(gate, sigmoid.clone());
        let rest = B::float_sub(silu.clone(), B::float_mul(silu.clone(), sigmoid.clone()));
        let dgate = B::float_mul(B::float_mul(dy.clone(), up), B::float_add(sigmoid, rest));
        vec![dgate, B::float_mul(dy, silu)]
    }

    #[cfg(test)]
    fn samples<B: Kernels>(make: &Maker<B>) -> Samples<Self, B> {
        make.for_shapes(|shape| {
            let gate = B::float_mul_scalar(make.wave(&shape, 0), 4.0.into());
            [(Self, vec![gate, make.wave(&shape, 1), make.wave(&shape, 2)])]
        })
    }
}
