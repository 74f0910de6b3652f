//! Why a tensor has no value. CubeCL queues its work, so it marks the buffers that a failure leaves
//! unwritten, and all that is computed from them.

use std::fmt::Display;

use burn_backend::{TensorData, ops::FloatTensorOps};
use burn_cubecl::{CubeBackend, tensor::CubeTensor};
use cubecl::{
    client::Client,
    future::block_on,
    server::{Handle, IoError, ServerError},
};

use crate::{Fault, fetched};

/// This waits for the device's thread, not for the GPU.
pub(crate) fn check(tensor: &CubeTensor) -> Result<(), Fault> {
    check_handle(&tensor.client, &tensor.handle)
}

pub(crate) fn check_handle(client: &Client, handle: &Handle) -> Result<(), Fault> {
    client.check([handle]).map_err(|error| of(client, &error))
}

/// A float tensor's values, or why it has none.
pub(crate) fn read(tensor: CubeTensor) -> Result<TensorData, String> {
    let data = block_on(CubeBackend::float_into_data(tensor)).and_then(fetched);
    data.map_err(|error| without_source(&error))
}

pub(crate) fn of(client: &Client, error: &ServerError) -> Fault {
    match allocation_error(error) {
        Some(&IoError::BufferTooBig { size, .. }) => Fault::TooLarge {
            wanted: size,
            limit: client.properties().memory.max_page_size,
        },
        Some(
            &(IoError::OutOfMemory { size, .. }
            | IoError::PageSizesExhausted { size, .. }
            | IoError::StorageMappingFailed { size, .. }),
        ) => Fault::OutOfMemory { wanted: size },
        _ if error.is_device_poisoned() => Fault::Other(format!(
            "{}:{} crashed, and is lost until the process ends. BURN_SHARD_DISABLE=all shows whether a \
             fast path is the cause: {error}",
            client.name(),
            client.service_id().device.index_id
        )),
        _ => Fault::Other(without_source(error)),
    }
}

/// An error's text. A compiler's complaint ends with the kernel's whole source, which this leaves out.
fn without_source(error: &impl Display) -> String {
    let text = error.to_string();
    let complaint = text.split("[Source]").next().unwrap_or_default();
    complaint.trim().to_owned()
}

fn allocation_error(error: &ServerError) -> Option<&IoError> {
    match error {
        ServerError::Io(error) => Some(error),
        ServerError::Unwritten { root, .. } => allocation_error(root),
        ServerError::Several { errors, .. } => errors.iter().find_map(allocation_error),
        _ => None,
    }
}
