//! Sums in `f32` and in a fixed order. Burn's do not serve: `float_sum` takes atomics, whose order
//! would change the bits between runs, and `float_sum_dim` gives a whole vector to one unit.

use burn_backend::{DType, Shape, TensorMetadata, ops::FloatTensorOps};
use burn_cubecl::{CubeBackend, kernel::into_contiguous, tensor::CubeTensor};
use cubecl::prelude::*;

use super::{
    has_kernel,
    launch::{Grid, buffer, element, empty, launch},
    rows::{UNITS, lane_sum, over_cube, widen},
};
use crate::floats::cast;

/// Vectors that one unit adds up. Few enough for `f32`, and for the partial sums to cost little.
const VECTORS_PER_UNIT: usize = 32;

/// Each cube adds up a run of vectors. Neighbouring units read neighbours, so their loads coalesce.
#[cube(launch, create_dummy_kernel, address_type = "dynamic")]
fn partial_sums_kernel<E: Float, N: Size>(
    input: &[Vector<E, N>],
    partials: &mut [f32],
    vectors: usize,
    #[comptime] squares: bool,
    #[define(E)] _dtype: ElemType,
) {
    let first = CUBE_POS * comptime![UNITS * VECTORS_PER_UNIT];
    if first >= vectors {
        terminate!();
    }
    let mut sums = Vector::<f32, N>::new(0.0f32);
    let end = min(first + comptime![UNITS * VECTORS_PER_UNIT], vectors);
    let mut at = first + UNIT_POS as usize;
    while at < end {
        let value = widen(input[at]);
        if comptime![squares] {
            sums += value * value;
        } else {
            sums += value;
        }
        at += UNITS;
    }
    let sum = over_cube(lane_sum(sums), false);
    if UNIT_POS == 0 {
        partials[CUBE_POS] = sum;
    }
}

/// Adds up the elements or their squares. Each pass leaves one partial sum for each cube.
pub(crate) fn in_passes(tensor: CubeTensor, mut squares: bool) -> CubeTensor {
    let mut terms = into_contiguous(tensor);
    loop {
        let (Grid { vector_size, .. }, vectors) = Grid::elementwise(&terms);
        let cubes = vectors.div_ceil(UNITS * VECTORS_PER_UNIT);
        let partials = empty(&terms, Shape::new([cubes]), DType::F32);
        launch!(
            partial_sums_kernel,
            Grid::cubes(&terms, cubes, vector_size),
            buffer(&terms),
            buffer(&partials),
            vectors,
            squares,
            element(&terms),
        );
        if cubes == 1 {
            return partials;
        }
        (terms, squares) = (partials, false);
    }
}

pub(crate) fn sum(tensor: CubeTensor) -> CubeTensor {
    let len = tensor.shape().num_elements();
    let dtype = tensor.dtype;
    if has_kernel(&tensor) {
        cast::<CubeBackend>(in_passes(tensor, false), dtype)
    } else if len == 0 {
        CubeBackend::float_sum(tensor)
    } else {
        CubeBackend::float_sum_dim(CubeBackend::float_reshape(tensor, Shape::new([len])), 0)
    }
}

#[cube(launch, create_dummy_kernel, address_type = "dynamic")]
fn add_shard_kernel<S: Float, E: Float, O: Float, N: Size>(
    sum: &[Vector<S, N>],
    shard: &[Vector<E, N>],
    output: &mut [Vector<O, N>],
    vectors: usize,
    #[define(S, E, O)] _dtypes: [ElemType; 3],
) {
    let at = ABSOLUTE_POS;
    if at < vectors {
        output[at] = Vector::cast_from(widen(sum[at]) + widen(shard[at]));
    }
}

/// The running sum is `f32`, and only the last addition rounds to the shards' dtype.
pub(crate) fn sum_shards(shards: Vec<CubeTensor>) -> CubeTensor {
    let mut sum = shards[0].clone();
    for (index, shard) in shards.iter().enumerate().skip(1) {
        let is_last = index + 1 == shards.len();
        let dtype = if is_last { shard.dtype } else { DType::F32 };
        let (grid, vectors) = Grid::elementwise(shard);
        let output = empty(shard, shard.shape(), dtype);
        launch!(
            add_shard_kernel,
            grid,
            buffer(&sum),
            buffer(shard),
            buffer(&output),
            vectors,
            [&sum, shard, &output].map(element),
        );
        sum = output;
    }
    sum
}
