//! A product with a quantized weight.

mod cpu;
#[cfg(feature = "cube")]
mod cube;

use burn_backend::{TensorData, read_sync};
use burn_shard_format::nf4;

use crate::{descriptor::prelude::*, floats::cast};

/// `[x, packed]` to the product of the matrix `x` and a weight in [four bits](nf4), which is expanded for it.
///
/// The weight's words arrive as a tensor of `f32`, which a mesh shards and gathers like any weight. They
/// are not numbers: only copying keeps their bits.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Nf4Product {
    /// The weight's rows and columns.
    pub shape: [usize; 2],
    /// Whether the product is `x × weightᵀ`, and not `x × weight`.
    pub transposed: bool,
}

impl Nf4Product {
    /// Returns the right operand, from the expanded weight.
    fn operand<B: Backend>(self, weight: FloatTensor<B>) -> FloatTensor<B> {
        match self.transposed {
            true => B::float_transpose(weight),
            false => weight,
        }
    }
}

impl Descriptor for Nf4Product {
    const RULE: Rule = Rule::Contraction("m_ __ -> m_");
    const ACTIVATIONS: &[usize] = &[0];
    const HAS_PRODUCTS: bool = true;

    fn outputs(&self, inputs: &[TensorSpec]) -> Vec<TensorSpec> {
        let [rows, columns] = self.shape;
        let mut product = inputs[0].clone();
        product.shape[1] = if self.transposed { rows } else { columns };
        vec![product]
    }

    fn scratch(&self) -> Option<Shape> {
        Some(Shape::new(self.shape))
    }

    /// Expands the weight on the host, since no tensor operation reads the bits of a float.
    fn plain<B: Backend>(&self, inputs: Vec<FloatTensor<B>>) -> Vec<FloatTensor<B>> {
        let [x, packed] = fixed(inputs);
        let packed = read_sync(B::float_into_data(packed)).expect("the weight can be read");
        let values = nf4::expand(packed.as_bytes(), self.shape[0] * self.shape[1]);
        let weight = B::float_from_data(TensorData::new(values, self.shape), &x.device());
        let weight = cast::<B>(weight, x.dtype());
        vec![B::float_matmul(x, self.operand::<B>(weight))]
    }

    #[cfg(test)]
    fn samples<B: Kernels>(make: &Maker<B>) -> Samples<Self, B> {
        let mut calls = Vec::new();
        for shape @ [rows, columns] in [[1, 1], [7, 13], [16, 40]] {
            for (transposed, inner) in [(false, rows), (true, columns)] {
                let packed = make.nf4(&crate::tests::wave(rows * columns, 1));
                let inputs = vec![make.wave(&[5, inner], 0), packed];
                calls.push((Self { shape, transposed }, inputs));
            }
        }
        calls
    }
}
