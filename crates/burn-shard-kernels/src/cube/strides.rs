//! What follows from CUDA's padding of rows.

use burn_backend::DType;
use burn_cubecl::{CubeDevice, tensor::CubeTensor};
use cubecl_runtime::memory_management::optimal_align;

/// CUDA aligns an allocation to this, and wgpu to less.
const ALIGNMENT: usize = 512;

/// The size of a new tensor with padded rows.
pub(crate) fn padded_bytes(shape: &[usize], dtype: DType) -> u64 {
    let (&width, outer) = shape.split_last().unwrap_or((&1, &[]));
    let row_alignment = optimal_align(width, dtype.size(), ALIGNMENT);
    let pitch = (width * dtype.size()).next_multiple_of(row_alignment);
    (outer.iter().product::<usize>() * pitch).next_multiple_of(ALIGNMENT) as u64
}

/// Whether an op on vectors would keep dense rows dense. Beside a dense input, a padded one is copied
/// once, so that its padding does not pass down a whole residual stream.
pub(crate) fn prefers_flat(inputs: &[&CubeTensor]) -> bool {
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
