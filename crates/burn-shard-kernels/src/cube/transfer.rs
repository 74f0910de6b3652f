//! Copies between GPUs.

use burn_backend::TensorMetadata;
use burn_cubecl::{CubeDevice, ops::numeric::empty_device_contiguous_dtype, tensor::CubeTensor};

use super::{fault, launch::dense_copy};
use crate::{Fault, SendFault};

pub(super) fn send(tensor: CubeTensor, to: &CubeDevice) -> Result<CubeTensor, SendFault> {
    if tensor.device == *to {
        return Ok(tensor);
    }
    if tensor.shape().num_elements() == 0 {
        let (shape, dtype) = (tensor.shape(), tensor.dtype);
        return Ok(empty_device_contiguous_dtype(
            to.client(),
            to.clone(),
            shape,
            dtype,
        ));
    }
    // One stream waits for another only for a buffer that is new to it, and a weight is updated in
    // place. A view would also be sent with all that lies between its rows.
    let source = dense_copy(tensor);
    #[cfg(feature = "cuda")]
    if super::cuda::nccl::copies::serves(&source.device, to) {
        return super::cuda::nccl::copies::send(source, to);
    }
    fault::check(&source).map_err(SendFault::Sender)?;
    // Not `to_device`, which would take CubeCL's own way to NCCL.
    let bytes = source.client.read_one(source.handle.clone());
    let bytes = bytes.map_err(|error| SendFault::Sender(Fault::Other(error.to_string())))?;
    let mut copy = source;
    copy.client = to.client();
    copy.device = to.clone();
    copy.handle = copy.client.create(bytes);
    Ok(copy)
}
