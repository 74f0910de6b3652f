//! Why a tensor has no value. CubeCL queues its work, so it marks the buffers that a failure leaves
//! unwritten, and all that is computed from them.

use burn_cubecl::tensor::CubeTensor;
use cubecl::{
    MemoryScope,
    client::Client,
    server::{Handle, IoError, ServerError},
};

use crate::Fault;

/// This waits for the device's thread, not for the GPU.
pub(super) fn check(tensor: &CubeTensor) -> Result<(), Fault> {
    check_handle(&tensor.client, &tensor.handle)
}

pub(super) fn check_handle(client: &Client, handle: &Handle) -> Result<(), Fault> {
    client
        .check([handle])
        .map_err(|error| match bytes_wanted(&error) {
            Some(wanted) => Fault::OutOfMemory {
                wanted,
                held: client
                    .memory_report(MemoryScope::Device)
                    .usage()
                    .bytes_reserved,
            },
            None => Fault::Other(error.to_string()),
        })
}

fn bytes_wanted(error: &ServerError) -> Option<u64> {
    match error {
        ServerError::Io(
            IoError::OutOfMemory { size, .. }
            | IoError::BufferTooBig { size, .. }
            | IoError::PageSizesExhausted { size, .. }
            | IoError::StorageMappingFailed { size, .. },
        ) => Some(*size),
        ServerError::Unwritten { root, .. } => bytes_wanted(root),
        ServerError::Several { errors, .. } => errors.iter().find_map(bytes_wanted),
        _ => None,
    }
}
