use super::AdamW;
use crate::cube::prelude::*;

/// The formula is at [`Factors`](super::Factors).
///
/// The CPU updates offloaded state, and must get the same bits. It rounds each product, where a GPU's
/// compiler would fuse the product with the next sum. `fma(a, b, -0.0)` is the rounded product, and
/// stays so as long as the compiler does not know the zero.
#[cube(launch, create_dummy_kernel, address_type = "dynamic")]
#[allow(clippy::too_many_arguments)]
fn adamw_kernel<N: Size>(
    weight: &mut [Vector<f32, N>],
    grad: &[Vector<f32, N>],
    moment_1: &mut [Vector<f32, N>],
    moment_2: &mut [Vector<f32, N>],
    vectors: usize,
    grad_scale: f32,
    beta_1: f32,
    gain_1: f32,
    beta_2: f32,
    gain_2: f32,
    shrink: f32,
    rate: f32,
    unbias: f32,
    epsilon: f32,
    minus_zero: f32,
) {
    let at = ABSOLUTE_POS;
    if at < vectors {
        let zero = Vector::new(minus_zero);
        let g = grad[at] * Vector::new(grad_scale);
        let m = fma(moment_1[at], Vector::new(beta_1), zero) + fma(g, Vector::new(gain_1), zero);
        let v =
            fma(moment_2[at], Vector::new(beta_2), zero) + fma(g * g, Vector::new(gain_2), zero);
        let root = fma(v.sqrt(), Vector::new(unbias), zero) + Vector::new(epsilon);
        weight[at] = fma(weight[at], Vector::new(shrink), zero) - m * Vector::new(rate) / root;
        moment_1[at] = m;
        moment_2[at] = v;
    }
}

impl OnCube for AdamW {
    const IN_F32: bool = true;

    fn on_cube(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let k = self.factors(|value| value as f32);
        let [weight, grad, moment_1, moment_2] = dense(inputs);
        let [weight, moment_1, moment_2] = [weight, moment_1, moment_2].map(writable);
        let (grid, vectors) = Grid::elementwise(&weight);
        launch!(
            adamw_kernel,
            grid,
            buffer(&weight),
            buffer(&grad),
            buffer(&moment_1),
            buffer(&moment_2),
            vectors,
            k.grad_scale,
            k.beta_1,
            k.gain_1,
            k.beta_2,
            k.gain_2,
            k.shrink,
            k.rate,
            k.unbias,
            k.epsilon,
            -0.0,
        );
        vec![weight, moment_1, moment_2]
    }
}
