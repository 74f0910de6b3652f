use super::{SwiGlu, SwiGluBackward};
use crate::cube::prelude::*;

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

impl OnCube for SwiGlu {
    fn on_cube(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let [gate, up] = dense(inputs);
        let (grid, vectors) = Grid::elementwise(&gate);
        let y = empty_like(&gate);
        launch!(
            swiglu_kernel,
            grid,
            buffer(&gate),
            buffer(&up),
            buffer(&y),
            vectors,
            element(&y)
        );
        vec![y]
    }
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
        let value = widen(gate[at]);
        let grad = widen(dy[at]);
        let open = sigmoid(value);
        let silu = value * open;
        dgate[at] = Vector::cast_from(grad * widen(up[at]) * (open + silu - silu * open));
        dup[at] = Vector::cast_from(grad * silu);
    }
}

impl OnCube for SwiGluBackward {
    fn on_cube(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let [gate, up, dy] = dense(inputs);
        let (grid, vectors) = Grid::elementwise(&gate);
        let [dgate, dup] = [&gate, &up].map(empty_like);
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
        vec![dgate, dup]
    }
}
