//! What the CubeCL kernels share. They load `f32`, `f16` or `bf16`, and compute in `f32`.

pub(crate) mod compat;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
#[cfg(all(test, feature = "cuda-source"))]
pub(crate) mod cuda_source;
pub(crate) mod embedding;
pub(crate) mod fault;
pub(crate) mod launch;
pub(crate) mod matmul;
pub(crate) mod memory;
pub(crate) mod random;
pub(crate) mod rows;
pub(crate) mod strides;
pub(crate) mod sums;
pub(crate) mod transfer;

use burn_backend::{DType, TensorMetadata};
use burn_cubecl::{CubeBackend, tensor::CubeTensor};
use burn_ir::HandleKind;

use crate::descriptor::{Descriptor, run_plain, widened};

/// What a kernel's `cube.rs` needs.
pub(crate) mod prelude {
    pub(crate) use burn_backend::{DType, Shape, TensorMetadata, ops::FloatTensorOps};
    pub(crate) use burn_cubecl::{CubeBackend, kernel::into_contiguous, tensor::CubeTensor};
    pub(crate) use cubecl::prelude::*;

    pub(crate) use super::{OnCube, launch::*, rows::*};
    pub(crate) use crate::{descriptor::fixed, floats::cast};
}

/// A kernel's version in CubeCL. Calls in `f64` or without elements take the plain version.
pub(crate) trait OnCube: Descriptor {
    /// Whether it takes only `f32`, as the kernels that walk weights do. Other dtypes are then cast.
    const IN_F32: bool = false;

    /// Computes the outputs. The inputs may have any strides.
    fn on_cube(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        run_plain::<CubeBackend, _>(self, inputs)
    }
}

pub(crate) fn run<K: OnCube>(kernel: &K, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
    let fits = |input: &CubeTensor| {
        has_kernel(input) || matches!(input.dtype, DType::U32 | DType::Bool(_))
    };
    if !inputs.iter().all(fits) {
        run_plain::<CubeBackend, _>(kernel, inputs)
    } else if K::IN_F32 {
        widened::<CubeBackend>(kernel, inputs, |inputs| kernel.on_cube(inputs))
    } else {
        kernel.on_cube(inputs)
    }
}

pub(crate) fn inner(tensor: &HandleKind<CubeBackend>) -> &CubeTensor {
    let (HandleKind::Float(tensor)
    | HandleKind::Int(tensor)
    | HandleKind::Bool(tensor)
    | HandleKind::Quantized(tensor)) = tensor;
    tensor
}

pub(crate) fn has_kernel(tensor: &CubeTensor) -> bool {
    is_computed_in_f32(tensor.dtype) && tensor.shape().num_elements() > 0
}

pub(crate) fn is_computed_in_f32(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F16 | DType::BF16)
}

/// Returns the tensor, and the function that wraps a tensor of the same kind.
pub(crate) fn unwrap(
    tensor: HandleKind<CubeBackend>,
) -> (CubeTensor, fn(CubeTensor) -> HandleKind<CubeBackend>) {
    match tensor {
        HandleKind::Float(tensor) => (tensor, HandleKind::Float),
        HandleKind::Int(tensor) => (tensor, HandleKind::Int),
        HandleKind::Bool(tensor) => (tensor, HandleKind::Bool),
        HandleKind::Quantized(_) => unreachable!("a mesh holds no quantized tensors"),
    }
}
