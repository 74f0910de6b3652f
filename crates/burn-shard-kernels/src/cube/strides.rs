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
