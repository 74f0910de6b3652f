use burn_flex::Flex;
use burn_shard_format::nf4;

use super::{Nf4Expansion, Nf4Product};
use crate::cpu::{matmul::matmul, prelude::*};

impl OnCpu for Nf4Expansion {
    fn on_cpu<T: Value>(&self, inputs: Vec<FlexTensor>) -> Vec<FlexTensor> {
        let [words] = fixed(inputs);
        vec![expand(&words, Shape::new([self.len]))]
    }
}

impl OnCpu for Nf4Product {
    fn on_cpu<T: Value>(&self, inputs: Vec<FlexTensor>) -> Vec<FlexTensor> {
        let [x, words] = fixed(inputs);
        let weight = cast(expand(&words, Shape::new(self.shape)), T::dtype());
        vec![matmul(x, self.operand::<Flex>(weight))]
    }
}

fn expand(words: &FlexTensor, shape: Shape) -> FlexTensor {
    from_values(nf4::expand(words.bytes(), shape.num_elements()), shape)
}
