use super::{RmsNorm, RmsNormBackward};
use crate::cube::prelude::*;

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

impl OnCube for RmsNorm {
    fn on_cube(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let [x, weight] = dense(inputs);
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
            self.epsilon as f32,
            [&x, &weight].map(element)
        );
        vec![y]
    }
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

impl OnCube for RmsNormBackward {
    fn on_cube(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let [x, weight, dy] = dense(inputs);
        let shape = weight.shape();
        let dx = empty_like(&x);
        let (grid, rows, width) = Grid::rowwise(&x);
        let size = grid.vector_size;
        let runs = rows.div_ceil(ROWS_PER_UNIT);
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
            self.epsilon as f32,
            [&x, &weight].map(element),
        );
        if self.frozen {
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
        vec![dx, cast::<CubeBackend>(dweight, weight.dtype)]
    }
}
