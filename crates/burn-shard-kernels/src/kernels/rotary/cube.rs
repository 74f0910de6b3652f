use super::Rotary;
use crate::cube::prelude::*;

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
        let head = ABSOLUTE_POS / half;
        let pair = ABSOLUTE_POS % half;
        let at = 2 * head * half + pair;
        let angle = head / heads % tokens * half + pair;
        let a = widen(x[at]);
        let b = widen(x[at + half]);
        let cosine = cos[angle];
        let sine = sin[angle] * Vector::new(sign);
        y[at] = Vector::cast_from(a * cosine - b * sine);
        y[at + half] = Vector::cast_from(b * cosine + a * sine);
    }
}

impl OnCube for Rotary {
    fn on_cube(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let [x, tables @ ..] = dense::<3>(inputs);
        let [cos, sin] = tables.map(|table| cast::<CubeBackend>(table, DType::F32));
        let [rows, tokens, heads, width] = x.shape().dims();
        let y = empty_like(&x);
        let size = vector_size(&x, width / 2);
        let half = width / 2 / size;
        let pairs = rows * tokens * heads * half;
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
            self.sign(),
            element(&x),
        );
        vec![y]
    }
}
