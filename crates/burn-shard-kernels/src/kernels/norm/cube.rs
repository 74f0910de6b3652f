use super::{RowNorm, RowNormBackward, with_bias};
use crate::cube::prelude::*;

/// The rows that one unit adds up for the weight's gradient.
const ROWS_PER_UNIT: usize = 32;

#[cube]
fn row_mean<E: Float, N: Size>(x: &[Vector<E, N>], start: usize, width: usize) -> f32 {
    let mut sum = Vector::<f32, N>::new(0.0f32);
    let mut at = UNIT_POS as usize;
    while at < width {
        sum += widen(x[start + at]);
        at += UNITS;
    }
    over_cube(lane_sum(sum), false) / f32::cast_from(width * sum.vector_size())
}

/// An RMS norm passes a constant 0 for the `mean`, which the compiler folds away.
#[cube]
fn inverse_rms<E: Float, N: Size>(
    x: &[Vector<E, N>],
    start: usize,
    width: usize,
    mean: f32,
    epsilon: f32,
) -> f32 {
    let mut squares = Vector::<f32, N>::new(0.0f32);
    let mut at = UNIT_POS as usize;
    while at < width {
        let value = widen(x[start + at]) - Vector::new(mean);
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
    let inverse = Vector::<f32, N>::new(inverse_rms(x, start, width, 0.0f32, epsilon));
    let mut at = UNIT_POS as usize;
    while at < width {
        y[start + at] = Vector::cast_from(widen(x[start + at]) * inverse * widen(weight[at]));
        at += UNITS;
    }
}

#[cube(launch, create_dummy_kernel, address_type = "dynamic")]
#[allow(clippy::too_many_arguments)]
fn layer_norm_kernel<E: Float, W: Float, N: Size>(
    x: &[Vector<E, N>],
    weight: &[Vector<W, N>],
    bias: &[Vector<W, N>],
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
    let mean = row_mean(x, start, width);
    let inverse = Vector::<f32, N>::new(inverse_rms(x, start, width, mean, epsilon));
    let mut at = UNIT_POS as usize;
    while at < width {
        let unit = (widen(x[start + at]) - Vector::new(mean)) * inverse;
        y[start + at] = Vector::cast_from(unit * widen(weight[at]) + widen(bias[at]));
        at += UNITS;
    }
}

impl OnCube for RowNorm {
    fn on_cube(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let (inputs, bias) = with_bias(inputs);
        let [x, weight] = dense(inputs.into());
        let y = empty_like(&x);
        let (grid, rows, width) = Grid::rowwise(&x);
        if let Some(bias) = bias {
            let [bias] = dense(vec![cast::<CubeBackend>(bias, weight.dtype)]);
            launch!(
                layer_norm_kernel,
                grid,
                buffer(&x),
                buffer(&weight),
                buffer(&bias),
                buffer(&y),
                rows,
                width,
                self.epsilon as f32,
                [&x, &weight].map(element)
            );
            return vec![y];
        }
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
fn norm_input_gradient_kernel<E: Float, W: Float, N: Size>(
    x: &[Vector<E, N>],
    weight: &[Vector<W, N>],
    dy: &[Vector<E, N>],
    dx: &mut [Vector<E, N>],
    statistics: &mut [f32],
    rows: usize,
    width: usize,
    epsilon: f32,
    #[comptime] centered: bool,
    #[define(E, W)] _dtypes: [ElemType; 2],
) {
    if CUBE_POS >= rows {
        terminate!();
    }
    let start = CUBE_POS * width;
    let mut mean = 0.0f32;
    if comptime![centered] {
        mean = row_mean(x, start, width);
    }
    let inverse = inverse_rms(x, start, width, mean, epsilon);
    let mut products = Vector::<f32, N>::new(0.0f32);
    let mut dunits = Vector::<f32, N>::new(0.0f32);
    let mut at = UNIT_POS as usize;
    while at < width {
        let dunit = widen(dy[start + at]) * widen(weight[at]);
        products += dunit * (widen(x[start + at]) - Vector::new(mean));
        dunits += dunit;
        at += UNITS;
    }
    let count = f32::cast_from(width * products.vector_size());
    let along = over_cube(lane_sum(products), false) * inverse * inverse / count;
    let mut mean_dunit = 0.0f32;
    if comptime![centered] {
        mean_dunit = over_cube(lane_sum(dunits), false) / count;
    }
    at = UNIT_POS as usize;
    while at < width {
        let dunit = widen(dy[start + at]) * widen(weight[at]) - Vector::new(mean_dunit);
        let grad = dunit - (widen(x[start + at]) - Vector::new(mean)) * Vector::new(along);
        dx[start + at] = Vector::cast_from(grad * Vector::new(inverse));
        at += UNITS;
    }
    if UNIT_POS == 0 {
        statistics[2 * CUBE_POS] = mean;
        statistics[2 * CUBE_POS + 1] = inverse;
    }
}

/// Each unit adds up one vector of columns over a run of rows.
#[cube(launch, create_dummy_kernel, address_type = "dynamic")]
fn norm_weight_gradient_kernel<E: Float, N: Size>(
    x: &[Vector<E, N>],
    dy: &[Vector<E, N>],
    statistics: &[f32],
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
            let centered = widen(x[at]) - Vector::new(statistics[2 * row]);
            sum += widen(dy[at]) * centered * Vector::new(statistics[2 * row + 1]);
        }
        partials[ABSOLUTE_POS] = sum;
    }
}

impl OnCube for RowNormBackward {
    fn on_cube(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let [x, weight, dy] = dense(inputs);
        let shape = weight.shape();
        let dx = empty_like(&x);
        let (grid, rows, width) = Grid::rowwise(&x);
        let size = grid.vector_size;
        let runs = rows.div_ceil(ROWS_PER_UNIT);
        // Each row's mean and reciprocal root mean square.
        let statistics = empty(&x, Shape::new([2 * rows]), DType::F32);
        launch!(
            norm_input_gradient_kernel,
            grid,
            buffer(&x),
            buffer(&weight),
            buffer(&dy),
            buffer(&dx),
            buffer(&statistics),
            rows,
            width,
            self.forward.epsilon as f32,
            self.forward.centered,
            [&x, &weight].map(element),
        );
        if self.frozen {
            return vec![dx];
        }
        let partials = empty(&x, Shape::new([runs, shape[0]]), DType::F32);
        launch!(
            norm_weight_gradient_kernel,
            Grid::units(&x, runs * width, size),
            buffer(&x),
            buffer(&dy),
            buffer(&statistics),
            buffer(&partials),
            rows,
            width,
            element(&x),
        );
        let dweight = CubeBackend::float_reshape(CubeBackend::float_sum_dim(partials, 0), shape);
        vec![dx, cast::<CubeBackend>(dweight, weight.dtype)]
    }
}
