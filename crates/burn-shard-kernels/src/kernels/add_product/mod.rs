//! A product that is added as it is computed, as an adapter's is.

mod cpu;
#[cfg(feature = "cube")]
mod cube;

use crate::descriptor::prelude::*;

/// The matrices `[sum, lhs, rhs]` to `sum + lhs × rhs`, in place if `sum` is not shared.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct AddProduct;

impl Descriptor for AddProduct {
    const RULE: Rule = Rule::Contraction("mn m_ _n -> mn");
    const ACTIVATIONS: &[usize] = &[0, 1, 2];
    const HAS_PRODUCTS: bool = true;

    fn plain<B: Backend>(&self, inputs: Vec<FloatTensor<B>>) -> Vec<FloatTensor<B>> {
        let [sum, lhs, rhs] = fixed(inputs);
        vec![B::float_add(sum, B::float_matmul(lhs, rhs))]
    }

    #[cfg(test)]
    fn samples<B: Kernels>(make: &Maker<B>) -> Samples<Self, B> {
        make.for_shapes(|[rows, columns]| {
            let sum = make.transposed([rows, columns], 1);
            let rhs = make.transposed([3, columns], 3);
            [(Self, vec![sum, make.wave(&[rows, 3], 2), rhs])]
        })
    }
}
