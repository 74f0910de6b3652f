//! An embedding's gradient. Burn's kernel has only a unit for each column, which takes every token.

use burn_backend::{DType, Shape, TensorMetadata, ops::FloatTensorOps};
use burn_cubecl::{CubeBackend, kernel::into_contiguous, tensor::CubeTensor};
use cubecl::prelude::*;

use super::{
    launch::{Grid, buffer, element, launch, vector_size},
    rows::widen,
};

/// The rows are dealt out to this many groups of units: enough to fill a GPU at the usual widths.
const GROUPS: usize = 128;

/// Each unit adds up one vector of its group's rows, in the order of the tokens, as Burn's would.
#[allow(clippy::needless_range_loop, reason = "kernels have no iterators")]
#[cube(launch, create_dummy_kernel, address_type = "dynamic")]
fn embedding_gradient_kernel<E: Float, I: Int, N: Size>(
    grad: &[Vector<E, N>],
    ids: &[I],
    sums: &mut [Vector<f32, N>],
    tokens: usize,
    rows: usize,
    width: usize,
    #[define(E, I)] _dtypes: [ElemType; 2],
) {
    let group = ABSOLUTE_POS / width;
    let column = ABSOLUTE_POS % width;
    if group >= min(GROUPS, rows) {
        terminate!();
    }
    for token in 0..tokens {
        let row = usize::cast_from(ids[token]);
        if row % GROUPS == group && row < rows {
            sums[row * width + column] += widen(grad[token * width + column]);
        }
    }
}

pub(crate) fn gradient(rows: usize, grad: CubeTensor, ids: CubeTensor) -> CubeTensor {
    let [grad, ids] = [grad, ids].map(into_contiguous);
    let width = grad.shape()[2];
    // CUDA would pad the rows of a matrix.
    let sums =
        CubeBackend::float_zeros(Shape::new([rows * width]), &grad.device, DType::F32.into());
    let size = vector_size(&sums, width);
    let mut grid = Grid::units(&sums, GROUPS.min(rows) * width / size, size);
    grid.address = grid.address.max(grad.required_address_type());
    launch!(
        embedding_gradient_kernel,
        grid,
        buffer(&grad),
        buffer(&ids),
        buffer(&sums),
        ids.shape().num_elements(),
        rows,
        width / size,
        [&grad, &ids].map(element),
    );
    CubeBackend::float_reshape(sums, Shape::new([rows, width]))
}
