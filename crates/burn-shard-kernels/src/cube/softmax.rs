//! The row-wise steps of attention and cross-entropy, between CubeCL's matrix products.

use burn_backend::{DType, Shape, TensorMetadata};
use burn_cubecl::{CubeBackend, kernel::into_contiguous, tensor::CubeTensor};
use cubecl::prelude::*;

use super::{
    launch::{Grid, buffer, element, empty, launch, vector_size, writable},
    matmul::{add_product, matmul, stacked_matmuls},
    rows::{UNITS, lane_sum, over_cube, widen},
};
use crate::{Causal, blocked::RowSteps};

/// Stands for minus infinity, which WGSL cannot spell.
const HIDDEN: f32 = -1.0e38;

/// The `at`th vector of a row, scaled, with its columns from `visible` on hidden.
#[cube]
fn masked<E: Float, N: Size>(
    raw: Vector<E, N>,
    at: usize,
    visible: usize,
    scale: f32,
) -> Vector<f32, N> {
    let mut scores = widen(raw) * Vector::new(scale);
    #[unroll]
    for lane in 0..scores.vector_size() {
        if at * scores.vector_size() + lane >= visible {
            scores.insert(lane, HIDDEN);
        }
    }
    scores
}

/// The log-sum-exp of a row's visible columns, as their maximum and the sum after it is taken off.
#[cube]
fn max_and_sum<E: Float, N: Size>(
    x: &[Vector<E, N>],
    start: usize,
    width: usize,
    visible: usize,
    scale: f32,
) -> (f32, f32) {
    let mut largest = f32::new(HIDDEN);
    let mut at = UNIT_POS as usize;
    while at < width {
        let scores = masked(x[start + at], at, visible, scale);
        #[unroll]
        for lane in 0..scores.vector_size() {
            largest = max(largest, scores.extract(lane));
        }
        at += UNITS;
    }
    largest = over_cube(largest, true);
    let mut sums = Vector::<f32, N>::new(0.0f32);
    at = UNIT_POS as usize;
    while at < width {
        sums += (masked(x[start + at], at, visible, scale) - Vector::new(largest)).exp();
        at += UNITS;
    }
    (largest, over_cube(lane_sum(sums), false))
}

#[cube(launch, create_dummy_kernel, address_type = "dynamic")]
#[allow(clippy::too_many_arguments)]
fn causal_softmax_kernel<E: Float, N: Size>(
    scores: &mut [Vector<E, N>],
    log_sums: &mut [f32],
    rows: usize,
    width: usize,
    matrix_rows: usize,
    group: usize,
    offset: usize,
    scale: f32,
    #[define(E)] _dtype: ElemType,
) {
    if CUBE_POS >= rows {
        terminate!();
    }
    let (start, visible) = (
        CUBE_POS * width,
        offset + CUBE_POS % matrix_rows / group + 1,
    );
    let (largest, sum) = max_and_sum(&*scores, start, width, visible, scale);
    if UNIT_POS == 0 {
        log_sums[CUBE_POS] = largest + sum.ln();
    }
    let mut at = UNIT_POS as usize;
    while at < width {
        let shifted = masked(scores[start + at], at, visible, scale) - Vector::new(largest);
        scores[start + at] = Vector::cast_from(shifted.exp() / Vector::new(sum));
        at += UNITS;
    }
}

#[cube(launch, create_dummy_kernel, address_type = "dynamic")]
fn softmax_backward_kernel<E: Float, N: Size>(
    probs: &[Vector<E, N>],
    grad: &mut [Vector<E, N>],
    rows: usize,
    width: usize,
    scale: f32,
    #[define(E)] _dtype: ElemType,
) {
    if CUBE_POS >= rows {
        terminate!();
    }
    let (start, end) = (CUBE_POS * width + UNIT_POS as usize, (CUBE_POS + 1) * width);
    let mut products = Vector::<f32, N>::new(0.0f32);
    let mut at = start;
    while at < end {
        products += widen(probs[at]) * widen(grad[at]);
        at += UNITS;
    }
    let mean = Vector::<f32, N>::new(over_cube(lane_sum(products), false));
    at = start;
    while at < end {
        grad[at] =
            Vector::cast_from(widen(probs[at]) * (widen(grad[at]) - mean) * Vector::new(scale));
        at += UNITS;
    }
}

#[cube(launch, create_dummy_kernel, address_type = "dynamic")]
#[allow(clippy::too_many_arguments)]
fn logit_sums_kernel<E: Float, N: Size>(
    logits: &[Vector<E, N>],
    targets: &[f32],
    totals: &mut [f32],
    picked: &mut [f32],
    rows: usize,
    width: usize,
    columns: usize,
    first_class: f32,
    #[define(E)] _dtype: ElemType,
) {
    if CUBE_POS >= rows {
        terminate!();
    }
    let (largest, sum) = max_and_sum(logits, CUBE_POS * width, width, columns, 1.0f32);
    if UNIT_POS == 0 {
        totals[CUBE_POS] = largest + sum.ln();
        picked[CUBE_POS] = 0.0f32;
        let column = targets[CUBE_POS] - first_class;
        if column >= 0.0f32 && column < f32::cast_from(columns) {
            let (column, size) = (usize::cast_from(column), columns / width);
            let vector = widen(logits[CUBE_POS * width + column / size]);
            #[unroll]
            for lane in 0..vector.vector_size() {
                if column % size == lane {
                    picked[CUBE_POS] = vector.extract(lane);
                }
            }
        }
    }
}

#[cube(launch, create_dummy_kernel, address_type = "dynamic")]
#[allow(clippy::too_many_arguments)]
fn logit_gradients_kernel<E: Float, N: Size>(
    logits: &mut [Vector<E, N>],
    targets: &[f32],
    totals: &[f32],
    dloss: &[f32],
    vectors: usize,
    width: usize,
    first_class: usize,
    #[define(E)] _dtype: ElemType,
) {
    let at = ABSOLUTE_POS;
    if at < vectors {
        let row = at / width;
        let mut grad = (widen(logits[at]) - Vector::new(totals[row])).exp();
        let class = first_class + at % width * grad.vector_size();
        #[unroll]
        for lane in 0..grad.vector_size() {
            if f32::cast_from(class + lane) == targets[row] {
                grad.insert(lane, grad.extract(lane) - 1.0f32);
            }
        }
        logits[at] = Vector::cast_from(grad * Vector::new(dloss[row]));
    }
}

pub(super) struct Fused;

impl RowSteps<CubeBackend> for Fused {
    fn matmul(lhs: CubeTensor, rhs: CubeTensor) -> CubeTensor {
        let dtype = lhs.dtype;
        matmul(lhs, rhs, dtype)
    }

    fn add_matmul(sum: Option<CubeTensor>, lhs: CubeTensor, rhs: CubeTensor) -> CubeTensor {
        match sum {
            Some(sum) => add_product([sum, lhs, rhs]),
            None => matmul(lhs, rhs, DType::F32),
        }
    }

    fn stacked_matmuls(
        parts: impl Iterator<Item = CubeTensor>,
        rhs: &CubeTensor,
        rows: usize,
    ) -> CubeTensor {
        stacked_matmuls(parts, rhs, rows)
    }

    fn causal_softmax(scores: CubeTensor, causal: Causal, group: usize) -> [CubeTensor; 2] {
        let scores = writable(into_contiguous(scores));
        let (grid, rows, width) = Grid::rowwise(&scores);
        let mut column = scores.shape();
        column[3] = 1;
        let log_sums = empty(&scores, column, DType::F32);
        launch!(
            causal_softmax_kernel,
            grid,
            buffer(&scores),
            buffer(&log_sums),
            rows,
            width,
            scores.shape()[2],
            group,
            causal.offset,
            causal.scale as f32,
            element(&scores),
        );
        [scores, log_sums]
    }

    fn softmax_backward(probs: CubeTensor, grad: CubeTensor, scale: f64) -> CubeTensor {
        let (probs, grad) = (into_contiguous(probs), writable(into_contiguous(grad)));
        let (grid, rows, width) = Grid::rowwise(&probs);
        launch!(
            softmax_backward_kernel,
            grid,
            buffer(&probs),
            buffer(&grad),
            rows,
            width,
            scale as f32,
            element(&grad)
        );
        grad
    }

    fn logit_sums(logits: CubeTensor, targets: CubeTensor, first_class: usize) -> [CubeTensor; 2] {
        let [logits, targets] = [logits, targets].map(into_contiguous);
        let (grid, rows, width) = Grid::rowwise(&logits);
        let [totals, picked] = [(); 2].map(|()| empty(&logits, Shape::new([rows, 1]), DType::F32));
        launch!(
            logit_sums_kernel,
            grid,
            buffer(&logits),
            buffer(&targets),
            buffer(&totals),
            buffer(&picked),
            rows,
            width,
            logits.shape()[1],
            first_class as f32,
            element(&logits),
        );
        [totals, picked]
    }

    fn logit_gradients(
        logits: CubeTensor,
        rows: [CubeTensor; 3],
        first_class: usize,
    ) -> CubeTensor {
        let logits = writable(into_contiguous(logits));
        let [targets, totals, dloss] = rows.map(into_contiguous);
        let [rows, columns] = logits.shape().dims();
        let size = vector_size(&logits, columns);
        let (vectors, width) = (rows * columns / size, columns / size);
        launch!(
            logit_gradients_kernel,
            Grid::units(&logits, vectors, size),
            buffer(&logits),
            buffer(&targets),
            buffer(&totals),
            buffer(&dloss),
            vectors,
            width,
            first_class,
            element(&logits),
        );
        logits
    }
}
