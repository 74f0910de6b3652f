//! The rotary position embedding.

mod cpu;
#[cfg(feature = "cube")]
mod cube;

use crate::{descriptor::prelude::*, floats::narrow};

/// Turns pairs from the two halves of each head. The inputs are `[rows, tokens, heads, width]`, and the
/// cosines and the sines as `[tokens, width / 2]`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rotary {
    /// Whether to turn the other way, which is also the backward pass.
    pub inverse: bool,
}

impl Rotary {
    fn sign(self) -> f32 {
        if self.inverse { -1.0 } else { 1.0 }
    }
}

impl Descriptor for Rotary {
    const RULE: Rule = Rule::Factors("bsh_ s_ s_ -> bsh_");
    const ACTIVATIONS: &[usize] = &[0];

    fn plain<B: Backend>(&self, inputs: Vec<FloatTensor<B>>) -> Vec<FloatTensor<B>> {
        let [x, cos, sin] = fixed(inputs);
        let [tokens, half] = cos.shape().dims();
        let sin = if self.inverse { B::float_neg(sin) } else { sin };
        let [cos, sin] = [cos, sin].map(|t| B::float_reshape(t, Shape::new([1, tokens, 1, half])));
        let [a, b] = [0, half].map(|start| narrow::<B>(&x, 3, start..start + half));
        let product = |x: &FloatTensor<B>, y: &FloatTensor<B>| B::float_mul(x.clone(), y.clone());
        let first = B::float_sub(product(&a, &cos), product(&b, &sin));
        let second = B::float_add(product(&b, &cos), product(&a, &sin));
        vec![B::float_cat(vec![first, second], 3)]
    }

    #[cfg(test)]
    fn samples<B: Kernels>(make: &Maker<B>) -> Samples<Self, B> {
        let calls = |shape @ [_, tokens, _, width]: [usize; 4]| {
            let table = |phase| make.wide(&[tokens, width / 2], phase);
            let inputs = || vec![make.wave(&shape, 0), table(1), table(2)];
            [false, true].map(|inverse| (Self { inverse }, inputs()))
        };
        let shapes = [[1, 1, 1, 2], [2, 37, 6, 8], [3, 5, 3, 6]];
        shapes.into_iter().flat_map(calls).collect()
    }
}
