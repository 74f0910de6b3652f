//! Copies between GPUs that have no collectives, through the host.

use burn_backend::TensorMetadata;
use burn_cubecl::{CubeDevice, ops::numeric::empty_device_contiguous_dtype, tensor::CubeTensor};

use super::{fault, launch::dense_copy};
use crate::Fault;

pub(crate) fn send(tensor: CubeTensor, to: &CubeDevice) -> Result<CubeTensor, Fault> {
    if tensor.device == *to {
        return Ok(tensor);
    }
    if tensor.shape().num_elements() == 0 {
        let shape = tensor.shape();
        let empty = empty_device_contiguous_dtype(to.client(), to.clone(), shape, tensor.dtype);
        return Ok(empty);
    }
    // A view would be sent with all that lies between its rows.
    let source = dense_copy(tensor);
    // Not `to_device`, which would take CubeCL's own way to NCCL.
    let bytes = source.client.read_one(source.handle.clone());
    let bytes = bytes.map_err(|error| fault::of(&source.client, &error))?;
    let mut copy = source;
    copy.client = to.client();
    copy.device = to.clone();
    copy.handle = copy.client.create(bytes);
    Ok(copy)
}
