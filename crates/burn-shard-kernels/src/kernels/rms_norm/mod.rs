//! Root mean square normalisation.

mod cpu;
#[cfg(feature = "cube")]
mod cube;

use crate::{descriptor::prelude::*, floats::square};

/// `[x, weight]` to `x` over its root mean square along the last dimension, times `weight`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RmsNorm {
    /// Added to the mean square.
    pub epsilon: f64,
}

/// `[x, weight, dy]` to `[dx, dweight]`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RmsNormBackward {
    /// Added to the mean square.
    pub epsilon: f64,
    /// Whether `dweight` is left out.
    pub frozen: bool,
}

impl Descriptor for RmsNorm {
    const RULE: Rule = Rule::Factors(".._ _ -> .._");
    const ACTIVATIONS: &[usize] = &[0];

    fn plain<B: Backend>(&self, inputs: Vec<FloatTensor<B>>) -> Vec<FloatTensor<B>> {
        let [x, weight] = fixed(inputs);
        let [inverse, weight] = rms_factors::<B>(self.epsilon, &x, weight);
        vec![B::float_mul(B::float_mul(x, inverse), weight)]
    }

    #[cfg(test)]
    fn samples<B: Kernels>(make: &Maker<B>) -> Samples<Self, B> {
        make.for_shapes(|shape| {
            let inputs = vec![make.transposed(shape, 1), make.wave(&shape[1..], 5)];
            [(Self { epsilon: 0.01 }, inputs)]
        })
    }
}

impl Descriptor for RmsNormBackward {
    const RULE: Rule = Rule::Factors(".._ _ .._ -> .._ _");
    const ACTIVATIONS: &[usize] = &[0, 2];

    fn outputs(&self, inputs: &[TensorSpec]) -> Vec<TensorSpec> {
        let count = if self.frozen { 1 } else { 2 };
        inputs[..count].to_vec()
    }

    fn plain<B: Backend>(&self, inputs: Vec<FloatTensor<B>>) -> Vec<FloatTensor<B>> {
        let [x, weight, dy] = fixed(inputs);
        let width = weight.shape()[0];
        let rows = x.shape().num_elements() / width;
        let [inverse, weight] = rms_factors::<B>(self.epsilon, &x, weight);
        let unit = B::float_mul(x, inverse.clone());
        let dunit = B::float_mul(dy.clone(), weight);
        let along = B::float_mean_dim(B::float_mul(dunit.clone(), unit.clone()), unit.rank() - 1);
        let across = B::float_sub(dunit, B::float_mul(unit.clone(), along));
        let terms = B::float_reshape(B::float_mul(dy, unit), Shape::new([rows, width]));
        let dweight = B::float_reshape(B::float_sum_dim(terms, 0), Shape::new([width]));
        vec![B::float_mul(across, inverse), dweight]
    }

    #[cfg(test)]
    fn samples<B: Kernels>(make: &Maker<B>) -> Samples<Self, B> {
        let epsilon = 0.01;
        make.for_shapes(|shape| {
            let call = |frozen, dy| {
                let inputs = vec![make.wave(&shape, 0), make.wave(&shape[1..], 5), dy];
                (Self { epsilon, frozen }, inputs)
            };
            [
                call(false, make.transposed(shape, 1)),
                call(true, make.wave(&shape, 1)),
            ]
        })
    }
}

/// Returns the reciprocal root mean square of each row of `x`, and `weight` in a shape that broadcasts.
fn rms_factors<B: Backend>(
    epsilon: f64,
    x: &FloatTensor<B>,
    weight: FloatTensor<B>,
) -> [FloatTensor<B>; 2] {
    let last = x.rank() - 1;
    let mean = B::float_mean_dim(square::<B>(x.clone()), last);
    let root = B::float_sqrt(B::float_add_scalar(mean, Scalar::Float(epsilon)));
    let mut shape = vec![1; last];
    shape.push(x.shape()[last]);
    [B::float_recip(root), B::float_reshape(weight, shape.into())]
}
