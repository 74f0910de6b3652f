use super::SumSquares;
use crate::cube::{prelude::*, sums::in_passes};

impl OnCube for SumSquares {
    fn on_cube(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let [x] = fixed(inputs);
        vec![in_passes(x, true)]
    }
}
