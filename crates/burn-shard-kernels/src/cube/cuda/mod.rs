//! The fast paths that only CUDA has.

pub(super) mod cublas;
pub(super) mod flash;
mod guard;
pub(super) mod nccl;
mod stream;

use burn_backend::{Backend, DType};
use burn_cubecl::{CubeBackend, CubeDevice};

/// The width of most models' heads. Another is checked when it first comes, like another dtype.
const USUAL_WIDTH: usize = 64;

/// Asking whether a path serves a device checks it.
pub(super) fn prepare(devices: &[CubeDevice]) {
    for device in devices {
        cublas::serves(device, DType::F32);
        if CubeBackend::supports_dtype(device, DType::BF16) {
            cublas::serves(device, DType::BF16);
            flash::serves(device, DType::BF16, USUAL_WIDTH);
        }
        for other in devices.iter().filter(|other| *other != device) {
            nccl::copies::serves(device, other);
        }
    }
}
