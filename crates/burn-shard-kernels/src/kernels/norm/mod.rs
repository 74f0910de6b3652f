//! RMS norm and layer norm.

mod cpu;
#[cfg(feature = "cube")]
mod cube;

use crate::{descriptor::prelude::*, floats::square};

/// `[x, weight]` to `x` over its root mean square along the last dimension, times `weight`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RowNorm {
    /// Added to the mean square.
    pub epsilon: f64,
    /// Whether it is a layer norm, which first subtracts each row's mean, and last adds a third input.
    pub centered: bool,
}

/// `[x, weight, dy]` to `[dx, dweight]`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RowNormBackward {
    /// The forward pass.
    pub forward: RowNorm,
    /// Whether `dweight` is left out.
    pub frozen: bool,
}

impl Descriptor for RowNorm {
    const RULE: Rule = Rule::Factors(".._ _ _ -> .._");
    const ACTIVATIONS: &[usize] = &[0];

    fn plain<B: Backend>(&self, inputs: Vec<FloatTensor<B>>) -> Vec<FloatTensor<B>> {
        let ([x, weight], bias) = with_bias(inputs);
        let [unit, _] = self.normalize::<B>(x);
        let y = B::float_mul(unit.clone(), as_row::<B>(weight, &unit));
        match bias {
            Some(bias) => vec![B::float_add(y, as_row::<B>(bias, &unit))],
            None => vec![y],
        }
    }

    #[cfg(test)]
    fn samples<B: Kernels>(make: &Maker<B>) -> Samples<Self, B> {
        make.for_shapes(|shape| {
            [false, true].map(|centered| {
                let mut inputs = vec![make.transposed(shape, 1), make.wave(&shape[1..], 5)];
                inputs.extend(centered.then(|| make.wave(&shape[1..], 7)));
                (
                    Self {
                        epsilon: 0.01,
                        centered,
                    },
                    inputs,
                )
            })
        })
    }
}

impl Descriptor for RowNormBackward {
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
        let [unit, inverse] = self.forward.normalize::<B>(x);
        let dunit = B::float_mul(dy.clone(), as_row::<B>(weight, &unit));
        let along = B::float_mean_dim(B::float_mul(dunit.clone(), unit.clone()), unit.rank() - 1);
        let across = B::float_sub(
            self.forward.center::<B>(dunit),
            B::float_mul(unit.clone(), along),
        );
        let terms = B::float_reshape(B::float_mul(dy, unit), Shape::new([rows, width]));
        let dweight = B::float_reshape(B::float_sum_dim(terms, 0), Shape::new([width]));
        vec![B::float_mul(across, inverse), dweight]
    }

    #[cfg(test)]
    fn samples<B: Kernels>(make: &Maker<B>) -> Samples<Self, B> {
        make.for_shapes(|shape| {
            let call = |centered, frozen, dy| {
                let forward = RowNorm {
                    epsilon: 0.01,
                    centered,
                };
                let inputs = vec![make.wave(&shape, 0), make.wave(&shape[1..], 5), dy];
                (Self { forward, frozen }, inputs)
            };
            [
                call(false, false, make.transposed(shape, 1)),
                call(false, true, make.wave(&shape, 1)),
                call(true, false, make.wave(&shape, 1)),
            ]
        })
    }
}

impl RowNorm {
    /// Subtracts each row's mean, if it is a layer norm.
    fn center<B: Backend>(&self, x: FloatTensor<B>) -> FloatTensor<B> {
        if !self.centered {
            return x;
        }
        B::float_sub(x.clone(), B::float_mean_dim(x.clone(), x.rank() - 1))
    }

    /// Returns the normalised rows, and the reciprocal root mean square by which each was multiplied.
    fn normalize<B: Backend>(&self, x: FloatTensor<B>) -> [FloatTensor<B>; 2] {
        let x = self.center::<B>(x);
        let mean = B::float_mean_dim(square::<B>(x.clone()), x.rank() - 1);
        let root = B::float_sqrt(B::float_add_scalar(mean, Scalar::Float(self.epsilon)));
        let inverse = B::float_recip(root);
        [B::float_mul(x, inverse.clone()), inverse]
    }
}

/// Returns a vector in a shape that broadcasts over the rows of `x`.
fn as_row<B: Backend>(vector: FloatTensor<B>, x: &FloatTensor<B>) -> FloatTensor<B> {
    let mut shape = vec![1; x.rank() - 1];
    shape.push(vector.shape()[0]);
    B::float_reshape(vector, shape.into())
}

/// Splits the inputs into the usual ones and a layer norm's bias.
fn with_bias<T>(mut inputs: Vec<T>) -> ([T; 2], Option<T>) {
    let bias = (inputs.len() > 2).then(|| inputs.remove(2));
    (fixed(inputs), bias)
}
