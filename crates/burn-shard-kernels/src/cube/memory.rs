//! Whole allocations, and their copies to and from the host.

use std::sync::Arc;

use burn_backend::{Bytes, TensorMetadata};
use burn_cubecl::{CubeDevice, tensor::CubeTensor};
use cubecl::{server::Handle, zspace::metadata::Metadata};

#[cfg(feature = "cuda")]
use super::cuda::offload;
use super::fault;
use crate::{Fault, Strided, lent::lent};

pub(crate) fn take_apart(tensor: CubeTensor) -> (Handle, Strided) {
    assert!(!tensor.meta.is_tiled(), "no op of a mesh tiles a tensor");
    let shape = tensor.shape();
    let mut handle = tensor.handle;
    let start = handle.offset_start.take().unwrap_or(0);
    let end = handle.size() - handle.offset_end.take().unwrap_or(0);
    let strided = Strided {
        shape,
        dtype: tensor.dtype,
        strides: tensor.meta.strides.iter().map(|s| *s as isize).collect(),
        window: start as usize..end as usize,
    };
    (handle, strided)
}

pub(crate) fn put_together(
    mut handle: Handle,
    strided: &Strided,
    device: &CubeDevice,
) -> CubeTensor {
    let offset = |bytes: u64| (bytes > 0).then_some(bytes);
    handle.offset_start = offset(strided.window.start as u64);
    handle.offset_end = offset(handle.size() - strided.window.end as u64);
    let strides: Vec<_> = strided.strides.iter().map(|s| *s as usize).collect();
    let metadata = Metadata::new(strided.shape.clone(), &strides[..]);
    let client = device.client();
    CubeTensor::new(client, handle, metadata, device.clone(), strided.dtype)
}

pub(crate) fn to_host(handle: Handle, device: &CubeDevice) -> Result<Arc<Bytes>, Fault> {
    let client = device.client();
    fault::check_handle(&client, &handle)?;
    #[cfg(feature = "cuda")]
    if offload::serves(device, handle.size() as usize) {
        return offload::to_host(&handle, &client).map(Arc::new);
    }
    let bytes = client.read_one(handle);
    let mut bytes = bytes.map_err(|error| fault::of(&client, &error))?;
    // A read pins only small buffers.
    client.staging([&mut bytes].into_iter(), false);
    Ok(Arc::new(bytes))
}

pub(crate) fn from_host(bytes: Arc<Bytes>, device: &CubeDevice) -> Result<Handle, Fault> {
    #[cfg(feature = "cuda")]
    if offload::serves(device, bytes.len()) {
        return offload::from_host(bytes, &device.client());
    }
    // The device reads pinned bytes where they are.
    Ok(device.client().create(lent(bytes)))
}
