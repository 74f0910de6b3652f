//! What follows from CUDA's padding of rows.

use burn_cubecl::{CubeDevice, tensor::CubeTensor};

/// Whether an op on vectors would keep dense rows dense. Beside a dense input, a padded one is copied
/// once, so that its padding does not pass down a whole residual stream.
pub(super) fn prefers_flat(inputs: &[&CubeTensor]) -> bool {
    let is_by_row = |tensor: &&CubeTensor| {
        let strides = tensor.meta.strides();
        strides.last() == Some(&1) && strides.is_sorted_by(|outer, inner| outer >= inner)
    };
    let is_dense = |tensor: &&CubeTensor| tensor.is_contiguous();
    inputs.iter().any(is_dense)
        && matches!(inputs[0].device, CubeDevice::Cuda(_))
        && inputs
            .iter()
            .all(|tensor| is_dense(tensor) || is_by_row(tensor))
}

/// CUDA pads a matrix's rows. A reshape that adds a dimension of length 1 strides it as if there were
/// no padding, and a reduction along it believes that, and reads the padding. A member that holds one
/// row of a batch has such a dimension.
pub(super) fn cover_padding(mut tensor: CubeTensor) -> CubeTensor {
    let (shape, strides) = (tensor.meta.shape().clone(), tensor.meta.strides().clone());
    for unit in (0..shape.len()).filter(|dim| shape[*dim] == 1) {
        let inner = (0..shape.len()).filter(|dim| strides[*dim] < strides[unit]);
        let extents = inner.map(|dim| shape[dim] * strides[dim]);
        tensor.meta.strides[unit] = extents.fold(strides[unit], usize::max);
    }
    tensor
}
