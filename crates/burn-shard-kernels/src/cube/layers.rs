//! RMSNorm, rotary embedding and SwiGLU.

use burn_backend::{DType, Shape, TensorMetadata, ops::FloatTensorOps};
use burn_cubecl::{CubeBackend, tensor::CubeTensor};
use cubecl::prelude::*;

use super::{
    launch::{Grid, buffer, element, empty, empty_like, launch, vector_size},
    rows::{UNITS, lane_sum, over_cube, widen},
};
use crate::reference::cast;

/// The rows that one unit adds up for the weight's gradient.
const ROWS_PER_UNIT: usize = 32;

#[cube]
fn inverse_rms<E: Float, N: Size>(
    x: &[Vector<E, N>],
    start: usize,
    width: usize,
    epsilon: f32,
) -> f32 {
    let mut squares = Vector::<f32, N>::new(0.0f32);
    let mut at = UNIT_POS as usize;
    while at < width {
        let value = widen(x[start + at]);
        squares += value * value;
        at += UNITS;
    }
    let count = f32::cast_from(width * squares.vector_size());
    1.0f32 / (over_cube(lane_sum(squares), false) / count + epsilon).sqrt()
}

#[cube(launch, create_dummy_kernel, address_type = "dynamic")]
fn rms_norm_kernel<E: Float, W: Float, N: Size>(
    x: &[Vector<E, N>],
    weight: &[Vector<W, N>],
    y: &mut [Vector<E, N>],
    rows: usize,
    width: usize,
    epsilon: f32,
    #[define(E, W)] _dtypes: [ElemType; 2],
) {
    if CUBE_POS >= rows {
        terminate!();
    }
    let start = CUBE_POS * width;
    let inverse = Vector::<f32, N>::new(inverse_rms(x, start, width, epsilon));
    let mut at = UNIT_POS as usize;
    while at < width {
        y[start + at] = Vector::cast_from(widen(x[start + at]) * inverse * widen(weight[at]));
        at += UNITS;
    }
}

pub(super) fn rms_norm(epsilon: f64, [x, weight]: [CubeTensor; 2]) -> CubeTensor {
    let y = empty_like(&x);
    let (grid, rows, width) = Grid::rowwise(&x);
    launch!(
        rms_norm_kernel,
        grid,
        buffer(&x),
        buffer(&weight),
        buffer(&y),
        rows,
        width,
        epsilon as f32,
        [&x, &weight].map(element)
    );
    y
}

#[cube(launch, create_dummy_kernel, address_type = "dynamic")]
#[allow(clippy::too_many_arguments)]
fn rms_norm_input_gradient_kernel<E: Float, W: Float, N: Size>(
    x: &[Vector<E, N>],
    weight: &[Vector<W, N>],
    dy: &[Vector<E, N>],
    dx: &mut [Vector<E, N>],
    inverses: &mut [f32],
    rows: usize,
    width: usize,
    epsilon: f32,
    #[define(E, W)] _dtypes: [ElemType; 2],
) {
    if CUBE_POS >= rows {
        terminate!();
    }
    let start = CUBE_POS * width;
    let inverse = inverse_rms(x, start, width, epsilon);
    let mut products = Vector::<f32, N>::new(0.0f32);
    let mut at = UNIT_POS as usize;
    while at < width {
        products += widen(dy[start + at]) * widen(weight[at]) * widen(x[start + at]);
        at += UNITS;
    }
    let count = f32::cast_from(width * products.vector_size());
    let along = over_cube(lane_sum(products), false) * inverse * inverse / count;
    at = UNIT_POS as usize;
    while at < width {
        let grad =
            widen(dy[start + at]) * widen(weight[at]) - widen(x[start + at]) * Vector::new(along);
        dx[start + at] = Vector::cast_from(grad * Vector::new(inverse));
        at += UNITS;
    }
    if UNIT_POS == 0 {
        inverses[CUBE_POS] = inverse;
    }
}

/// Each unit adds up one vector of columns over a run of rows.
#[allow(clippy::needless_range_loop, reason = "kernels have no iterators")]
#[cube(launch, create_dummy_kernel, address_type = "dynamic")]
fn rms_norm_weight_gradient_kernel<E: Float, N: Size>(
    x: &[Vector<E, N>],
    dy: &[Vector<E, N>],
    inverses: &[f32],
    partials: &mut [Vector<f32, N>],
    rows: usize,
    width: usize,
    #[define(E)] _dtype: ElemType,
) {
    let first = ABSOLUTE_POS / width * ROWS_PER_UNIT;
    if first < rows {
        let mut sum = Vector::<f32, N>::new(0.0f32);
        for row in first..min(first + ROWS_PER_UNIT, rows) {
            let at = row * width + ABSOLUTE_POS % width;
            sum += widen(dy[at]) * widen(x[at]) * Vector::new(inverses[row]);
        }
        partials[ABSOLUTE_POS] = sum;
    }
}

pub(super) fn rms_norm_backward(
    epsilon: f64,
    frozen: bool,
    [x, weight, dy]: [CubeTensor; 3],
) -> Vec<CubeTensor> {
    let (shape, dtype) = (weight.shape(), weight.dtype);
    let dx = empty_like(&x);
    let (grid, rows, width) = Grid::rowwise(&x);
    let (size, runs) = (grid.vector_size, rows.div_ceil(ROWS_PER_UNIT));
    let inverses = empty(&x, Shape::new([rows]), DType::F32);
    launch!(
        rms_norm_input_gradient_kernel,
        grid,
        buffer(&x),
        buffer(&weight),
        buffer(&dy),
        buffer(&dx),
        buffer(&inverses),
        rows,
        width,
        epsilon as f32,
        [&x, &weight].map(element),
    );
    if frozen {
        return vec![dx];
    }
    let partials = empty(&x, Shape::new([runs, shape[0]]), DType::F32);
    launch!(
        rms_norm_weight_gradient_kernel,
        Grid::units(&x, runs * width, size),
        buffer(&x),
        buffer(&dy),
        buffer(&inverses),
        buffer(&partials),
        rows,
        width,
        element(&x),
    );
    let dweight = CubeBackend::float_reshape(CubeBackend::float_sum_dim(partials, 0), shape);
    vec![dx, cast::<CubeBackend>(dweight, dtype)]
}

/// Each unit turns one vector of pairs. `half` counts vectors.
#[cube(launch, create_dummy_kernel, address_type = "dynamic")]
#[allow(clippy::too_many_arguments)]
fn rotary_kernel<E: Float, N: Size>(
    x: &[Vector<E, N>],
    cos: &[Vector<f32, N>],
    sin: &[Vector<f32, N>],
    y: &mut [Vector<E, N>],
    pairs: usize,
    tokens: usize,
    heads: usize,
    half: usize,
    sign: f32,
    #[define(E)] _dtype: ElemType,
) {
    if ABSOLUTE_POS < pairs {
        let (head, pair) = (ABSOLUTE_POS / half, ABSOLUTE_POS % half);
        let (at, angle) = (2 * head * half + pair, head / heads % tokens * half + pair);
        let (a, b) = (widen(x[at]), widen(x[at + half]));
        let (cosine, sine) = (cos[angle], sin[angle] * Vector::new(sign));
        y[at] = Vector::cast_from(a * cosine - b * sine);
        y[at + half] = Vector::cast_from(b * cosine + a * sine);
    }
}

pub(super) fn rotary(inverse: bool, [x, tables @ ..]: [CubeTensor; 3]) -> CubeTensor {
    let [cos, sin] = tables.map(|table| cast::<CubeBackend>(table, DType::F32));
    let [rows, tokens, heads, width] = x.shape().dims();
    let (size, y) = (vector_size(&x, width / 2), empty_like(&x));
    let half = width / 2 / size;
    let (pairs, sign) = (
        rows * tokens * heads * half,
        if inverse { -1.0 } else { 1.0 },
    );
    launch!(
        rotary_kernel,
        Grid::units(&x, pairs, size),
        buffer(&x),
        buffer(&cos),
        buffer(&sin),
        buffer(&y),
        pairs,
        tokens,
        heads,
        half,
        sign,
        element(&x),
    );
    y
}

#[cube]
fn sigmoid<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    let one = Vector::<f32, N>::new(1.0f32);
    one / (one + (-x).exp())
}

#[cube(launch, create_dummy_kernel, address_type = "dynamic")]
fn swiglu_kernel<E: Float, N: Size>(
    gate: &[Vector<E, N>],
    up: &[Vector<E, N>],
    y: &mut [Vector<E, N>],
    vectors: usize,
    #[define(E)] _dtype: ElemType,
) {
    let at = ABSOLUTE_POS;
    if at < vectors {
        let value = widen(gate[at]);
        y[at] = Vector::cast_from(value * sigmoid(value) * widen(up[at]));
    }
}

pub(super) fn swiglu([gate, up]: [CubeTensor; 2]) -> CubeTensor {
    let ((grid, vectors), y) = (Grid::elementwise(&gate), empty_like(&gate));
    launch!(
        swiglu_kernel,
        grid,
        buffer(&gate),
        buffer(&up),
        buffer(&y),
        vectors,
        element(&y)
    );
    y
}

#[cube(launch, create_dummy_kernel, address_type = "dynamic")]
fn swiglu_backward_kernel<E: Float, N: Size>(
    gate: &[Vector<E, N>],
    up: &[Vector<E, N>],
    dy: &[Vector<E, N>],
    dgate: &mut [Vector<E, N>],
    dup: &mut [Vector<E, N>],
    vectors: usize,
    #[define(E)] _dtype: ElemType,
) {
    let at = ABSOLUTE_POS;
    if at < vectors {
        let (value, grad) = (widen(gate[at]), widen(dy[at]));
        let open = sigmoid(value);
        let silu = value * open;
        dgate[at] = Vector::cast_from(grad * widen(up[at]) * (open + silu - silu * open));
        dup[at] = Vector::cast_from(grad * silu);
    }
}

pub(super) fn swiglu_backward([gate, up, dy]: [CubeTensor; 3]) -> [CubeTensor; 2] {
    let ((grid, vectors), dgate, dup) =
        (Grid::elementwise(&gate), empty_like(&gate), empty_like(&up));
    launch!(
        swiglu_backward_kernel,
        grid,
        buffer(&gate),
        buffer(&up),
        buffer(&dy),
        buffer(&dgate),
        buffer(&dup),
        vectors,
        element(&gate),
    );
    [dgate, dup]
}
