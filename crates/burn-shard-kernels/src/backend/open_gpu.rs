//! Finds out whether a GPU can work at all. CubeCL panics when it first touches a device that is not
//! there. Where it cannot compile, it skips every kernel, and reads give whatever was in memory.

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn_backend::{Backend, DType, FloatDType, TensorData, ops::FloatTensorOps};
use burn_cubecl::{CubeBackend, CubeDevice};

use crate::cube::fault;

/// Sets a GPU up for meshes, and tries it and its usual fast paths out.
///
/// # Errors
///
/// Why the GPU cannot be a member, in words that follow the member's name.
pub fn open_gpu(device: &CubeDevice) -> Result<(), String> {
    let attempt = || {
        #[cfg(feature = "cuda")]
        if let CubeDevice::Cuda(_) = device {
            return open_cuda(device);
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

/// Starts a device, and checks the commonly used fast paths on it.
#[cfg(feature = "cuda")]
fn open_cuda(device: &CubeDevice) -> Result<(), String> {
    use crate::{
        cube::cuda::{configure_cubecl, cublas, guard, pool, stream, switch, versions, watchdog},
        kernels::attention::flash,
    };

    /// The width of most models' heads. Other widths and dtypes are checked on first use.
    const USUAL_WIDTH: usize = 64;

    let cannot_start = |problem| format!("cannot start: {problem}");
    switch::validate().map_err(cannot_start)?;
    configure_cubecl();
    watchdog::watch(device).map_err(cannot_start)?;
    // This starts the driver, which can hang as well.
    stream::check_exists(device).map_err(cannot_start)?;
    // cudarc would panic at the first kernel.
    versions::nvrtc().ok_or_else(|| cannot_start(versions::advice()))?;
    run_kernels(device, || format!(" ({})", versions::advice()))?;

    // Asking whether a path serves a device checks it.
    pool::serves(device);
    cublas::serves(device, DType::F32);
    if CubeBackend::supports_dtype(device, DType::BF16) {
        cublas::serves(device, DType::BF16);
        flash::serves(device, DType::BF16, USUAL_WIDTH);
    }
    if let Some(crash) = guard::crash(device) {
        return Err(cannot_start(crash));
    }
    // CubeCL would keep the pages in which the kernels were tried.
    let cleanup = device.client().memory_cleanup();
    cleanup.map_err(|error| cannot_start(error.to_string()))
}
