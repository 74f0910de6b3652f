//! The ops on a weight in [four bits](nf4). It arrives as its `U32` [words](crate::Kernels::words), which a
//! mesh shards and gathers like any weight.

mod cpu;
#[cfg(feature = "cube")]
mod cube;

use burn_backend::{DType, TensorData, read_sync};
use burn_shard_format::nf4;

use crate::{descriptor::prelude::*, floats::cast};

/// `[words]` to the vector of their first values, in `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Nf4Expansion {
    /// The number of values.
    pub len: usize,
}

impl Descriptor for Nf4Expansion {
    const RULE: Rule = Rule::Factors("__ -> _");

    fn outputs(&self, _: &[TensorSpec]) -> Vec<TensorSpec> {
        vec![TensorSpec {
            shape: Shape::new([self.len]),
            dtype: DType::F32,
        }]
    }

    fn plain<B: Backend>(&self, inputs: Vec<FloatTensor<B>>) -> Vec<FloatTensor<B>> {
        let [words] = fixed(inputs);
        vec![expand::<B>(words, Shape::new([self.len]))]
    }

    #[cfg(test)]
    fn samples<B: Kernels>(make: &Maker<B>) -> Samples<Self, B> {
        let call = |len| (Self { len }, vec![make.nf4(&crate::tests::wave(len, 1))]);
        [1, 91, 640].map(call).into()
    }
}

/// Expands a weight on the host, since no tensor operation makes a float of its bits.
fn expand<B: Backend>(words: FloatTensor<B>, shape: Shape) -> FloatTensor<B> {
    let device = words.device();
    let words = read_sync(B::float_into_data(words)).expect("the weight can be read");
    let values = nf4::expand(words.as_bytes(), shape.num_elements());
    B::float_from_data(TensorData::new(values, shape), &device)
}

/// `[x, words]` to the product of the matrix `x` and the weight, which is expanded for it.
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

    fn plain<B: Backend>(&self, inputs: Vec<FloatTensor<B>>) -> Vec<FloatTensor<B>> {
        let [x, words] = fixed(inputs);
        let weight = cast::<B>(expand::<B>(words, Shape::new(self.shape)), x.dtype());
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
