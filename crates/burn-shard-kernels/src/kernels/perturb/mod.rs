//! A move of a weight along a direction.

mod cpu;
#[cfg(feature = "cube")]
mod cube;

use crate::{
    descriptor::prelude::*,
    floats::{square, times},
};

/// `[base, direction]` to `base + scale × direction`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Perturb {
    /// The length of the move.
    pub scale: f64,
    /// If set, each element's move is also multiplied by `(|base| + floor)²`.
    pub floor: Option<f64>,
}

impl Descriptor for Perturb {
    const RULE: Rule = Rule::Along;

    fn returns_weight(&self) -> bool {
        true
    }

    fn plain<B: Backend>(&self, inputs: Vec<FloatTensor<B>>) -> Vec<FloatTensor<B>> {
        let [base, mut direction] = fixed(inputs);
        if let Some(floor) = self.floor {
            let size = B::float_add_scalar(B::float_abs(base.clone()), Scalar::Float(floor));
            direction = B::float_mul(direction, square::<B>(size));
        }
        vec![B::float_add(base, times::<B>(direction, self.scale))]
    }

    #[cfg(test)]
    fn samples<B: Kernels>(make: &Maker<B>) -> Samples<Self, B> {
        let call = |scale, floor, inputs| (Self { scale, floor }, inputs);
        make.for_shapes(|shape| {
            let base = || make.wave(&shape, 0);
            [
                call(0.3, None, vec![base(), make.transposed(shape, 1)]),
                call(-2.0, Some(0.01), vec![base(), make.wave(&shape, 1)]),
            ]
        })
    }
}
