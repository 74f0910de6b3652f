use super::AddProduct;
use crate::cpu::{matmul::matmul, prelude::*, shards::add};

impl OnCpu for AddProduct {
    /// A product reads transposed operands where they lie.
    fn prepare(index: usize, input: FlexTensor, dtype: DType) -> FlexTensor {
        let input = cast(input, dtype);
        if index == 0 { dense(input) } else { input }
    }

    fn on_cpu<T: Value>(&self, inputs: Vec<FlexTensor>) -> Vec<FlexTensor> {
        let [sum, lhs, rhs] = fixed(inputs);
        vec![add(sum, cast(matmul(lhs, rhs), T::dtype()))]
    }
}
