use super::SumSquares;
use crate::cpu::{prelude::*, sums::by_chunk};

impl OnCpu for SumSquares {
    fn on_cpu<T: Value>(&self, inputs: Vec<FlexTensor>) -> Vec<FlexTensor> {
        let [x] = fixed(inputs);
        vec![by_chunk(&x, |chunk| vectorised!({ dot(chunk, chunk) }))]
    }
}
