//! What the launchers share. Their tensors are dense.

use burn_backend::{DType, Shape, TensorMetadata, cubecl::dtype_to_storage_type};
use burn_cubecl::{
    kernel::into_contiguous, ops::numeric::empty_device_contiguous_dtype, tensor::CubeTensor,
};
use cubecl::{calculate_cube_count_elemwise, prelude::*, server::CubeCountSelection};

use super::rows::UNITS;
use crate::descriptor::fixed;

/// Launches a kernel module on a [`Grid`]. In tests, it also compiles that very call to CUDA.
macro_rules! launch {
    ($kernel:ident, $grid:expr, $($argument:expr),+ $(,)?) => {{
        let grid = $grid;
        #[cfg(all(test, feature = "cuda-source"))]
        $crate::cube::cuda_source::record(stringify!($kernel), $kernel::create_dummy_kernel(
            grid.client.properties_shared(),
            grid.client.target_properties_shared(),
            grid.count.clone(),
            grid.dim,
            grid.address,
            grid.vector_size,
            $($argument),+
        ));
        $kernel::launch(
            &grid.client,
            grid.count,
            grid.dim,
            grid.address,
            grid.vector_size,
            $($argument),+
        );
    }};
}
pub(crate) use launch;

/// How a kernel is spread over a device.
pub(crate) struct Grid {
    pub client: Client,
    pub count: CubeCount,
    pub dim: CubeDim,
    pub address: AddressType,
    pub vector_size: VectorSize,
}

impl Grid {
    /// At least this many units, each of which loads vectors of the given size.
    pub fn units(largest: &CubeTensor, units: usize, vector_size: VectorSize) -> Self {
        let dim = CubeDim::new(&largest.client, units);
        Self {
            client: largest.client.clone(),
            count: calculate_cube_count_elemwise(&largest.client, units, dim),
            dim,
            address: largest.required_address_type(),
            vector_size,
        }
    }

    /// A unit for each vector of the tensor, and their number.
    pub fn elementwise(tensor: &CubeTensor) -> (Self, usize) {
        let len = tensor.shape().num_elements();
        let size = vector_size(tensor, len);
        (Self::units(tensor, len / size, size), len / size)
    }

    /// A cube for each row of the tensor, with the number of rows and of vectors in one.
    pub fn rowwise(tensor: &CubeTensor) -> (Self, usize, usize) {
        let width = tensor.shape()[tensor.rank() - 1];
        let rows = tensor.shape().num_elements() / width;
        let size = vector_size(tensor, width);
        (Self::cubes(tensor, rows, size), rows, width / size)
    }

    /// At least this many cubes of [`UNITS`] units.
    pub fn cubes(largest: &CubeTensor, cubes: usize, vector_size: VectorSize) -> Self {
        Self {
            count: CubeCountSelection::new(&largest.client, cubes as u32).cube_count(),
            dim: CubeDim::new_1d(UNITS as u32),
            ..Self::units(largest, cubes, vector_size)
        }
    }
}

/// The widest vector that the device loads at once and that divides `len`.
pub(crate) fn vector_size(tensor: &CubeTensor, len: usize) -> VectorSize {
    let sizes = tensor.client.io_optimized_vector_sizes(tensor.dtype.size());
    sizes
        .filter(|size| len.is_multiple_of(*size))
        .max()
        .unwrap_or(1)
}

/// Returns a kernel's inputs, each in row-major order without padding.
pub(crate) fn dense<const N: usize>(inputs: Vec<CubeTensor>) -> [CubeTensor; N] {
    fixed(inputs).map(into_contiguous)
}

pub(crate) fn buffer(tensor: &CubeTensor) -> BufferArg {
    tensor.clone().into_buffer_arg()
}

pub(crate) fn element(tensor: &CubeTensor) -> ElemType {
    dtype_to_storage_type(tensor.dtype)
}

pub(crate) fn empty(beside: &CubeTensor, shape: Shape, dtype: DType) -> CubeTensor {
    empty_device_contiguous_dtype(beside.client.clone(), beside.device.clone(), shape, dtype)
}

pub(crate) fn empty_like(tensor: &CubeTensor) -> CubeTensor {
    empty(tensor, tensor.shape(), tensor.dtype)
}

pub(crate) fn dense_copy(tensor: CubeTensor) -> CubeTensor {
    let client = tensor.client.clone();
    let device = tensor.device.clone();
    let dtype = tensor.dtype;
    let shape = tensor.shape();
    let len = tensor.shape().num_elements();
    if tensor.is_contiguous() && len > 0 {
        // The units of CubeCL's copy read far apart, so it reaches a quarter of the bandwidth.
        let dense = |shape, handle| {
            CubeTensor::new_contiguous(client.clone(), device.clone(), shape, handle, dtype)
        };
        let flat = dense(Shape::new([len]), tensor.handle.clone());
        return dense(shape, flat.copy().handle);
    }
    let element = element(&tensor);
    let copy = cubecl::std::tensor::into_contiguous(&client, tensor.binding(), element);
    CubeTensor::new(client, copy.handle, *copy.metadata, device, dtype)
}

/// The tensor in a buffer that nothing else reads.
pub(crate) fn writable(tensor: CubeTensor) -> CubeTensor {
    if tensor.can_mut() {
        tensor
    } else {
        dense_copy(tensor)
    }
}
