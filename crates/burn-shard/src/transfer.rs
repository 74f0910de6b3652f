//! Whole tensors between the host and a device, of any size, on a mesh or not.

use burn::tensor::{Device, Tensor, TensorData, kind::Basic};

use crate::{Error, tensor::AnyTensor};

/// Makes a weight from host data, keeping the data's dtype.
///
/// On a mesh, each member keeps only its slice. Unlike `Tensor::from_data`, this does not send the
/// data through the mesh's connection, which is slower.
///
/// ```
/// # use burn::prelude::*;
/// use burn_shard::{Mesh, download, upload};
///
/// let mesh = Mesh::cpu(3)?;
/// let data = TensorData::from([[1.0f32, 2.0], [3.0, 4.0], [5.0, 6.0]]);
/// let weight: Tensor<2> = upload(data.clone(), &mesh.device())?;
/// assert_eq!(download(&weight)?, data);
/// # Ok::<(), burn_shard::Error>(())
/// ```
pub fn upload<const D: usize>(data: TensorData, device: &Device) -> Result<Tensor<D>, Error> {
    if !data.dtype().is_float() {
        let dtype = data.dtype();
        return Err(Error::invalid(format!("a weight cannot be {dtype:?}")));
    }
    let shape = data.shape().as_slice();
    if shape.len() != D {
        let reason = format!("data of shape {shape:?} is not a tensor of rank {D}");
        return Err(Error::invalid(reason));
    }
    let tensor = AnyTensor::upload(data, device)?;
    Ok(tensor.in_context_of(device).typed())
}

/// Reads a tensor's whole value.
///
/// On a mesh, the slices are joined on the host and no member gathers them. Unlike
/// `Tensor::into_data`, this has no limit of 1 GiB, and returns an error where that panics.
///
/// [`upload`] has an example.
pub fn download<const D: usize, K: Basic>(tensor: &Tensor<D, K>) -> Result<TensorData, Error> {
    AnyTensor::from(tensor.clone()).download()
}
