//! Finds out whether a GPU can work at all. CubeCL panics when it first touches a device that is not
//! there. Where it cannot compile, it skips every kernel, and reads give whatever was in memory.

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn_backend::{Backend, DType, FloatDType, TensorData, ops::FloatTensorOps};
use burn_cubecl::{CubeBackend, CubeDevice};

#[cfg(feature = "cuda")]
use super::cuda;
use super::fault;

/// Sets a GPU up for meshes, and tries it and its usual fast paths out.
///
/// # Errors
///
/// Why the GPU cannot be a member, in words that follow the member's name.
pub fn open_gpu(device: &CubeDevice) -> Result<(), String> {
    let attempt = || {
        #[cfg(feature = "cuda")]
        if let CubeDevice::Cuda(_) = device {
            return cuda::open(device, run_kernels);
        }
        run_kernels(device, String::new)
    };
    catch_unwind(AssertUnwindSafe(attempt))
        .unwrap_or_else(|_| Err(format!("({device:?}) is not available")))
}

/// `advice` is added to the error if no kernel runs.
fn run_kernels(device: &CubeDevice, advice: fn() -> String) -> Result<(), String> {
    let mut values = CubeBackend::float_from_data(TensorData::from([1.5f32, -2.0]), device);
    fault::check(&values).map_err(|fault| fault.to_string())?;
    // A kernel that uses bf16 includes a header of its own.
    if CubeBackend::supports_dtype(device, DType::BF16) {
        values = CubeBackend::float_cast(values, FloatDType::BF16);
        values = CubeBackend::float_cast(values, FloatDType::F32);
    }
    let doubled = CubeBackend::float_add(values.clone(), values);
    let problem = || format!("({device:?}) runs no kernels{}", advice());
    match fault::read(doubled) {
        Ok(data) if data.iter::<f32>().eq([3.0, -4.0]) => Ok(()),
        Ok(_) => Err(problem()),
        Err(error) => Err(format!("{}: {error}", problem())),
    }
}
