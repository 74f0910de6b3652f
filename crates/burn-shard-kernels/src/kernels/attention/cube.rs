use super::{
    FusedAttention, FusedAttentionBackward,
    blocked::{self, Steps},
};
use crate::cube::{matmul::matmul, prelude::*};

impl OnCube for FusedAttention {
    fn on_cube(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        #[cfg(feature = "cuda")]
        if super::flash::takes(&inputs[0]) {
            return super::flash::attention(*self, inputs).into();
        }
        blocked::forward::<CubeBackend, Fused>(*self, inputs)
    }
}

impl OnCube for FusedAttentionBackward {
    fn on_cube(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        #[cfg(feature = "cuda")]
        if super::flash::takes(&inputs[0]) {
            return super::flash::attention_backward(self.0, inputs).into();
        }
        blocked::backward::<CubeBackend, Fused>(self.0, inputs)
    }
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
    let start = CUBE_POS * width;
    let visible = offset + CUBE_POS % matrix_rows / group + 1;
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
    let start = CUBE_POS * width + UNIT_POS as usize;
    let end = (CUBE_POS + 1) * width;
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

struct Fused;

impl Steps<CubeBackend> for Fused {
    fn matmul(lhs: CubeTensor, rhs: CubeTensor) -> CubeTensor {
        let dtype = lhs.dtype;
        matmul(lhs, rhs, dtype)
    }

    fn causal_softmax(scores: CubeTensor, causal: FusedAttention, group: usize) -> [CubeTensor; 2] {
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
        let probs = into_contiguous(probs);
        let grad = writable(into_contiguous(grad));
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
}
