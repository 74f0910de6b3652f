//! Passes over whole weights: the update and perturbations.

use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::launch::{Grid, buffer, empty_like, launch, writable};
use crate::{AdamWStep, Noise};

/// The formula is at [`AdamWFactors`](crate::adamw::AdamWFactors).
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

pub(super) fn adamw(step: &AdamWStep, tensors: [CubeTensor; 4]) -> [CubeTensor; 3] {
    let k = step.factors(|value| value as f32);
    let [weight, grad, moment_1, moment_2] = tensors;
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
    [weight, moment_1, moment_2]
}

#[cube(launch, create_dummy_kernel, address_type = "dynamic")]
fn perturb_kernel<N: Size>(
    base: &[Vector<f32, N>],
    direction: &[Vector<f32, N>],
    moved: &mut [Vector<f32, N>],
    vectors: usize,
    scale: f32,
    floor: f32,
    #[comptime] adaptive: bool,
) {
    let at = ABSOLUTE_POS;
    if at < vectors {
        let mut step = direction[at];
        if comptime![adaptive] {
            let size = base[at].abs() + Vector::new(floor);
            step *= size * size;
        }
        moved[at] = base[at] + step * Vector::new(scale);
    }
}

pub(super) fn perturb(
    scale: f64,
    floor: Option<f64>,
    [base, direction]: [CubeTensor; 2],
) -> CubeTensor {
    let ((grid, vectors), moved) = (Grid::elementwise(&base), empty_like(&base));
    launch!(
        perturb_kernel,
        grid,
        buffer(&base),
        buffer(&direction),
        buffer(&moved),
        vectors,
        scale as f32,
        floor.unwrap_or(0.0) as f32,
        floor.is_some(),
    );
    moved
}

#[cube]
fn mix(bits: u32) -> u32 {
    let bits = (bits ^ (bits >> 16)) * 0x7feb_352du32;
    let bits = (bits ^ (bits >> 15)) * 0x846c_a68bu32;
    bits ^ (bits >> 16)
}

/// The same numbers as [`Noise::uniforms`] gives.
#[cube(launch, create_dummy_kernel, address_type = "dynamic")]
#[allow(clippy::too_many_arguments)]
fn add_noise_kernel<N: Size>(
    input: &[Vector<f32, N>],
    output: &mut [Vector<f32, N>],
    vectors: usize,
    run: usize,
    stride: u32,
    start: u32,
    low: u32,
    high: u32,
    scale: f32,
    shrink: f32,
) {
    let at = ABSOLUTE_POS;
    if at < vectors {
        let mut z = Vector::<f32, N>::new(0.0f32);
        #[unroll]
        for lane in 0..z.vector_size() {
            let local = at * z.vector_size() + lane;
            let index = start + (local / run) as u32 * stride + (local % run) as u32;
            let first = mix(mix(index ^ low) + high);
            let second = mix(first ^ low ^ 0x9e37_79b9u32);
            let u = 1.0f32 - f32::cast_from(first >> 9) / 8_388_608.0f32;
            let v = f32::cast_from(second >> 9) / 8_388_608.0f32 - 0.499_999_94f32;
            // A GPU's logarithm may be slightly positive just below 1.
            let radius = max(-2.0f32 * u.ln(), 0.0f32).sqrt();
            z.insert(lane, radius * (v * comptime![std::f32::consts::PI]).sin());
        }
        output[at] = input[at] * Vector::new(shrink) + z * Vector::new(scale);
    }
}

pub(super) fn add_noise(noise: &Noise, [input]: [CubeTensor; 1]) -> CubeTensor {
    let ((grid, vectors), output) = (Grid::elementwise(&input), empty_like(&input));
    launch!(
        add_noise_kernel,
        grid,
        buffer(&input),
        buffer(&output),
        vectors,
        noise.run,
        noise.stride as u32,
        noise.start as u32,
        noise.key as u32,
        (noise.key >> 32) as u32,
        noise.scale as f32,
        noise.shrink as f32,
    );
    output
}
