use burn_backend::TensorMetadata;
use burn_cubecl::{kernel::into_contiguous, tensor::CubeTensor};
use cubecl::{calculate_cube_count_elemwise, prelude::*};

use super::{vector_size, writable};
use crate::AdamWStep;

/// The formula is at [`AdamWFactors`](crate::kernel::AdamWFactors).
#[cube(launch, address_type = "dynamic")]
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
) {
    let at = ABSOLUTE_POS;
    if at < vectors {
        let g = grad[at] * Vector::new(grad_scale);
        let m = moment_1[at] * Vector::new(beta_1) + g * Vector::new(gain_1);
        let v = moment_2[at] * Vector::new(beta_2) + g * g * Vector::new(gain_2);
        let root = v.sqrt() * Vector::new(unbias) + Vector::new(epsilon);
        weight[at] = weight[at] * Vector::new(shrink) - m * Vector::new(rate) / root;
        moment_1[at] = m;
        moment_2[at] = v;
    }
}

pub(super) fn adamw(step: &AdamWStep, tensors: [CubeTensor; 4]) -> [CubeTensor; 3] {
    let factors = step.factors(|value| value as f32);
    let [weight, grad, moment_1, moment_2] = tensors;
    let [weight, moment_1, moment_2] = [weight, moment_1, moment_2].map(writable);

    let vector_size = vector_size(&weight);
    let vectors = weight.shape().num_elements() / vector_size;
    let cube_dim = CubeDim::new(&weight.client, vectors);
    adamw_kernel::launch(
        &weight.client,
        calculate_cube_count_elemwise(&weight.client, vectors, cube_dim),
        cube_dim,
        weight.required_address_type(),
        vector_size,
        weight.clone().into_buffer_arg(),
        into_contiguous(grad).into_buffer_arg(),
        moment_1.clone().into_buffer_arg(),
        moment_2.clone().into_buffer_arg(),
        vectors,
        factors.grad_scale,
        factors.beta_1,
        factors.gain_1,
        factors.beta_2,
        factors.gain_2,
        factors.shrink,
        factors.rate,
        factors.unbias,
        factors.epsilon,
    );
    [weight, moment_1, moment_2]
}
