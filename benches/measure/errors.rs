//! Each kernel in bf16 on the first GPU, against plain tensor operations in `f32` on the CPU.

use burn::backend::{DType, Flex, FlexDevice, TensorData, ops::FloatTensorOps};
use burn_cubecl::{CubeBackend, cubecl::future::block_on};
use burn_shard_kernels::{Kernels, reference};
use serde_json::json;

use crate::{
    Outcome,
    calls::{self, Sizes},
    gpu,
};

pub fn print(sizes: Sizes) -> Outcome<()> {
    let device = gpu::with_fast_paths(sizes)?;
    for kernel in calls::kernels(sizes) {
        let inputs = calls::inputs::<CubeBackend>(kernel, sizes, DType::BF16, &device);
        let dtype = inputs[0].dtype;
        let mut on_host = Vec::new();
        for input in &inputs {
            let data = block_on(CubeBackend::float_into_data(input.clone()))?;
            on_host.push(Flex::float_from_data(
                data.convert_dtype(DType::F32),
                &FlexDevice,
            ));
        }
        let wanted = reference::run::<Flex>(&kernel, on_host);
        let mut errors = Vec::new();
        for (got, want) in CubeBackend::run_kernel(&kernel, inputs)
            .into_iter()
            .zip(wanted)
        {
            errors.push(error(
                &block_on(CubeBackend::float_into_data(got))?,
                &want.into_data(),
            ));
        }
        let limit = if dtype == DType::BF16 {
            1.0 / 64.0
        } else {
            1e-4
        };
        let passed = errors.iter().all(|error| *error <= limit);
        println!(
            "{}",
            json!({"kernel": kernel.name(), "errors": errors, "limit": limit, "passed": passed})
        );
    }
    Ok(())
}

/// The norm of the difference, over that of the wanted values.
fn error(got: &TensorData, want: &TensorData) -> f64 {
    let pairs = got.iter::<f64>().zip(want.iter::<f64>());
    let difference: f64 = pairs.map(|(got, want)| (got - want).powi(2)).sum();
    (difference / want.iter::<f64>().map(|want| want * want).sum::<f64>()).sqrt()
}
