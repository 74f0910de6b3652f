use burn_flex::Flex;
use burn_shard_format::nf4;

use super::Nf4Product;
use crate::cpu::{matmul::matmul, prelude::*};

impl OnCpu for Nf4Product {
    fn on_cpu<T: Value>(&self, inputs: Vec<FlexTensor>) -> Vec<FlexTensor> {
        let [x, packed] = fixed(inputs);
        let shape = Shape::new(self.shape);
        let values = nf4::expand(packed.bytes(), shape.num_elements());
        let weight = cast(from_values(values, shape), T::dtype());
        vec![matmul(x, self.operand::<Flex>(weight))]
    }
}
