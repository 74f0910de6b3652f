use burn_backend::{DType, Shape, TensorMetadata, ops::FloatTensorOps};
use burn_cubecl::{
    CubeBackend, kernel::into_contiguous, ops::numeric::empty_device_dtype, tensor::CubeTensor,
};
use cubecl::{calculate_cube_count_elemwise, prelude::*};

use super::vector_size;

/// Vectors that one unit adds up. Few enough for `f32`, and for the partial sums to cost little.
const VECTORS_PER_UNIT: usize = 128;

/// Neighbouring units read neighbouring vectors, so that their loads coalesce.
#[cube(launch, address_type = "dynamic")]
fn sum_squares_kernel<N: Size>(
    input: &[Vector<f32, N>],
    partials: &mut [Vector<f32, N>],
    vectors: usize,
    units: usize,
) {
    if ABSOLUTE_POS < units {
        let mut sum = Vector::<f32, N>::new(0.0f32);
        let mut at = ABSOLUTE_POS;
        while at < vectors {
            sum += input[at] * input[at];
            at += units;
        }
        partials[ABSOLUTE_POS] = sum;
    }
}

pub(super) fn sum_squares(tensor: CubeTensor) -> CubeTensor {
    let tensor = into_contiguous(tensor);
    let client = tensor.client.clone();
    let vector_size = vector_size(&tensor);
    let vectors = tensor.shape().num_elements() / vector_size;
    let units = vectors.div_ceil(VECTORS_PER_UNIT);

    let shape = Shape::new([units * vector_size]);
    let partials = empty_device_dtype(client.clone(), tensor.device.clone(), shape, DType::F32);
    let cube_dim = CubeDim::new(&client, units);
    sum_squares_kernel::launch(
        &client,
        calculate_cube_count_elemwise(&client, units, cube_dim),
        cube_dim,
        tensor.required_address_type(),
        vector_size,
        tensor.into_buffer_arg(),
        partials.clone().into_buffer_arg(),
        vectors,
        units,
    );
    // Unlike `float_sum`, this takes no atomics, whose order would change the bits between runs.
    CubeBackend::float_sum_dim(partials, 0)
}
