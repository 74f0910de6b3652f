//! Workarounds for faults of Burn's CubeCL backend.

use burn_cubecl::tensor::CubeTensor;

/// CUDA pads a matrix's rows. A reshape that adds a dimension of length 1 strides it as if there were
/// no padding, and a reduction along it believes that, and reads the padding. A member that holds one
/// row of a batch has such a dimension.
///
/// Seen in Burn 0.22.1. It ends with the first version whose reshape keeps the padding in that stride.
pub(crate) fn cover_padding(mut tensor: CubeTensor) -> CubeTensor {
    let shape = tensor.meta.shape().clone();
    let strides = tensor.meta.strides().clone();
    for unit in (0..shape.len()).filter(|dim| shape[*dim] == 1) {
        let inner = (0..shape.len()).filter(|dim| strides[*dim] < strides[unit]);
        let extents = inner.map(|dim| shape[dim] * strides[dim]);
        tensor.meta.strides[unit] = extents.fold(strides[unit], usize::max);
    }
    tensor
}
