//! The square of a gradient's norm.

mod cpu;
#[cfg(feature = "cube")]
mod cube;

use crate::{descriptor::prelude::*, floats::square};

/// A tensor to the sum of its squared elements, with shape `[1]`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SumSquares;

impl Descriptor for SumSquares {
    const RULE: Rule = Rule::Reduce(Combine::Sum);

    fn outputs(&self, inputs: &[TensorSpec]) -> Vec<TensorSpec> {
        vec![inputs[0].sums(&[1])]
    }

    fn plain<B: Backend>(&self, inputs: Vec<FloatTensor<B>>) -> Vec<FloatTensor<B>> {
        let [x] = fixed(inputs);
        vec![B::float_sum(square::<B>(x))]
    }

    #[cfg(test)]
    fn samples<B: Kernels>(make: &Maker<B>) -> Samples<Self, B> {
        make.for_shapes(|shape| [(Self, vec![make.transposed(shape, 1)])])
    }
}
