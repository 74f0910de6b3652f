//! Finds out whether a GPU can work at all. CubeCL panics when it first touches a device that is not
//! there. Where it cannot compile, it skips every kernel, and reads give whatever was in memory.

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::{
    Tensor,
    backend::{ir::HandleKind, ops::FloatTensorOps},
    tensor::{DType, Device},
};
use burn_cubecl::{CubeBackend, CubeDevice};
use burn_shard_kernels::MemberBackend;

const NEEDS: &str =
    "CUDA needs NVRTC on the library path, and its headers under /usr/local/cuda or CUDA_PATH";

/// Takes a device in both its forms. The error goes on from the member's name.
pub(super) fn probe(device: &Device, cube: &CubeDevice) -> Result<(), String> {
    let attempt = || {
        let room = CubeBackend::float_empty([2].into(), cube, DType::F32.into());
        CubeBackend::check(&HandleKind::Float(room)).map_err(|fault| fault.to_string())?;
        run_kernels(device)
    };
    catch_unwind(AssertUnwindSafe(attempt))
        .unwrap_or_else(|_| Err(format!("({device:?}) is not available")))
}

fn run_kernels(device: &Device) -> Result<(), String> {
    let mut values = Tensor::<1>::from_data([1.5, -2.0], device);
    // A kernel that uses bf16 includes a header of its own.
    if device.supports_dtype(DType::BF16) {
        values = values.cast(DType::BF16).cast(DType::F32);
    }
    match (values * 2).try_into_data() {
        Ok(data) if data.iter::<f32>().eq([3.0, -4.0]) => Ok(()),
        Ok(_) => Err(format!("({device:?}) runs no kernels: {NEEDS}")),
        Err(error) => {
            // A compiler's complaint ends with the whole source.
            let error = error.to_string();
            let complaint = error.split("[Source]").next().unwrap_or_default().trim();
            Err(format!(
                "({device:?}) runs no kernels ({NEEDS}): {complaint}"
            ))
        }
    }
}
