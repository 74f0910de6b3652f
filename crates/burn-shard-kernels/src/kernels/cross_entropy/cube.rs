use super::{
    CrossEntropy, CrossEntropyBackward,
    blocked::{self, Steps},
};
use crate::cube::{
    matmul::{add_product, matmul, stacked_matmuls},
    prelude::*,
};

impl OnCube for CrossEntropy {
    fn on_cube(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        blocked::forward::<CubeBackend, Fused>(self, fixed(inputs))
    }
}

impl OnCube for CrossEntropyBackward {
    fn on_cube(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        blocked::backward::<CubeBackend, Fused>(self, fixed(inputs))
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
            let column = usize::cast_from(column);
            let size = columns / width;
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

struct Fused;

impl Steps<CubeBackend> for Fused {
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
        let vectors = rows * columns / size;
        let width = columns / size;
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
