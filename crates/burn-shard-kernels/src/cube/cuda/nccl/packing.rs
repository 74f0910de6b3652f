//! Several tensors in one buffer, as a collective takes and gives them.

use burn_backend::{DType, Shape, TensorMetadata};
use burn_cubecl::{CubeDevice, tensor::CubeTensor};
use cubecl::std::tensor::copy_into;

use crate::cube::launch::element;

/// A kernel's buffer must start where its widest vector may.
const ALIGNMENT: usize = 256;

/// The bytes that a tensor takes in a buffer.
pub(super) fn room_for(tensor: &CubeTensor) -> usize {
    (tensor.shape().num_elements() * tensor.dtype.size()).next_multiple_of(ALIGNMENT)
}

/// Memory on the current stream, which is not written yet.
pub(super) fn buffer(device: &CubeDevice, bytes: usize) -> CubeTensor {
    let client = device.client();
    let handle = client.empty(bytes);
    CubeTensor::new_contiguous(
        client,
        device.clone(),
        Shape::new([bytes]),
        handle,
        DType::U8,
    )
}

/// A dense view of a buffer from the byte `start`, with the shape and the dtype of `like`.
pub(super) fn view(buffer: &CubeTensor, start: usize, like: &CubeTensor) -> CubeTensor {
    let end = start + like.shape().num_elements() * like.dtype.size();
    let handle = buffer.handle.clone().offset_start(start as u64);
    CubeTensor::new_contiguous(
        buffer.client.clone(),
        buffer.device.clone(),
        like.shape(),
        handle.offset_end(buffer.handle.size_in_used() - end as u64),
        like.dtype,
    )
}

/// Copies a tensor into a buffer of its device, from the byte `start`.
pub(super) fn write(buffer: &CubeTensor, start: usize, tensor: &CubeTensor) {
    let place = view(buffer, start, tensor).binding();
    copy_into(
        &buffer.client,
        tensor.clone().binding(),
        place,
        element(tensor),
    );
}

/// Each tensor with the byte at which it starts, if they lie one after another from `start`.
pub(super) fn in_a_row(
    tensors: &[CubeTensor],
    mut start: usize,
) -> impl Iterator<Item = (usize, &CubeTensor)> {
    tensors.iter().map(move |tensor| {
        start += room_for(tensor);
        (start - room_for(tensor), tensor)
    })
}
