//! Whole tensors between the host and a device, of any size, on a mesh or not.

use burn::tensor::{DType, Device, Tensor, TensorData, kind::Autodiff};

use crate::{Error, bridge};

/// Makes a weight from host data, keeping the data's dtype.
///
/// On a mesh, each member keeps only its slice. Unlike `Tensor::from_data`, this does not send the
/// data through the mesh's connection, which is slower and carries at most 1 GiB at a time.
pub fn upload<const D: usize>(data: TensorData, device: &Device) -> Result<Tensor<D>, Error> {
    if !data.dtype().is_float() {
        let dtype = data.dtype();
        return Err(Error::InvalidArgument(format!(
            "a weight cannot be {dtype:?}"
        )));
    }
    upload_any(data, device)
}

/// Reads a tensor's whole value.
///
/// On a mesh, the slices are joined on the host and no member gathers them. Unlike
/// `Tensor::into_data`, this has no limit of 1 GiB, and returns an error where that panics.
pub fn download<const D: usize, K: Autodiff>(tensor: &Tensor<D, K>) -> Result<TensorData, Error> {
    let tensor = tensor.clone().without_autodiff();
    match bridge::find(&tensor.device()) {
        Some(link) => link.download(tensor.into_dispatch()),
        None => Ok(tensor.try_into_data()?),
    }
}

/// A copy of the tensor on another device, as a weight and without autodiff.
pub(crate) fn copy_to<const D: usize, K: Autodiff>(
    tensor: &Tensor<D, K>,
    device: &Device,
) -> Result<Tensor<D, K>, Error> {
    let mut data = download(tensor)?;
    if data.dtype().is_bool() {
        // Devices store booleans in different ways.
        data = data.convert_dtype(device.settings().bool_dtype.into());
    }
    upload_any(data, &device.clone().without_autodiff())
}

fn upload_any<const D: usize, K: Autodiff>(
    data: TensorData,
    device: &Device,
) -> Result<Tensor<D, K>, Error> {
    let (shape, dtype) = (data.shape().as_slice(), data.dtype());
    let invalid = |reason| Err(Error::InvalidArgument(reason));
    if shape.len() != D {
        return invalid(format!(
            "data of shape {shape:?} is not a tensor of rank {D}"
        ));
    }
    let link = bridge::find(device);
    if link.is_some() && matches!(dtype, DType::QFloat(_)) {
        return invalid("a mesh holds no quantized tensors".to_owned());
    }
    // Some devices compute wrong values, without an error, in a dtype that they lack.
    if !dtype.is_bool() && !device.supports_dtype(dtype) {
        return invalid(format!("the device does not support {dtype:?}"));
    }
    match link {
        Some(link) => Ok(in_context_of(
            Tensor::from_dispatch(link.upload(data)?),
            device,
        )),
        None => Ok(Tensor::from_data(data, (device, dtype))),
    }
}

/// Gives a tensor without autodiff the autodiff settings of `device`.
pub(crate) fn in_context_of<const D: usize, K: Autodiff>(
    tensor: Tensor<D, K>,
    device: &Device,
) -> Tensor<D, K> {
    match device.gradient_checkpointing_strategy() {
        Some(strategy) => tensor
            .autodiff()
            .with_gradient_checkpointing_strategy(strategy),
        None => tensor,
    }
}
