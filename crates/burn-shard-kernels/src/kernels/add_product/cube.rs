use super::AddProduct;
use crate::cube::{matmul::add_product, prelude::*};

impl OnCube for AddProduct {
    fn on_cube(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        vec![add_product(fixed(inputs))]
    }
}
