//! The CubeCL kernels, for `f32`. Other dtypes take the reference path.

mod adamw;
mod sum_squares;

use burn_backend::{DType, TensorMetadata, cubecl::dtype_to_storage_type};
use burn_cubecl::{CubeBackend, kernel::into_contiguous, tensor::CubeTensor};
use burn_ir::HandleKind;
use cubecl::prelude::VectorSize;

use crate::{AdamWStep, Buffer, Kernels, MemberBackend, reference};

impl Kernels for CubeBackend {
    fn adamw(step: &AdamWStep, tensors: [CubeTensor; 4]) -> [CubeTensor; 3] {
        if tensors.iter().all(has_kernel) {
            adamw::adamw(step, tensors)
        } else {
            reference::adamw::<Self>(step, tensors)
        }
    }

    fn sum_squares(tensor: CubeTensor) -> CubeTensor {
        if has_kernel(&tensor) {
            sum_squares::sum_squares(tensor)
        } else {
            reference::sum_squares::<Self>(tensor)
        }
    }
}

impl MemberBackend for CubeBackend {
    const SYNCHRONOUS: bool = false;

    fn buffer(tensor: &HandleKind<Self>) -> Buffer {
        let (HandleKind::Float(tensor)
        | HandleKind::Int(tensor)
        | HandleKind::Bool(tensor)
        | HandleKind::Quantized(tensor)) = tensor;
        Buffer {
            id: tensor.handle.memory.descriptor().id.value,
            bytes: tensor.handle.size(),
        }
    }

    fn copy(tensor: HandleKind<Self>) -> HandleKind<Self> {
        match tensor {
            HandleKind::Float(tensor) => HandleKind::Float(dense_copy(tensor)),
            HandleKind::Int(tensor) => HandleKind::Int(dense_copy(tensor)),
            HandleKind::Bool(tensor) => HandleKind::Bool(dense_copy(tensor)),
            HandleKind::Quantized(_) => unreachable!("a mesh holds no quantized tensors"),
        }
    }
}

fn has_kernel(tensor: &CubeTensor) -> bool {
    tensor.dtype == DType::F32 && tensor.shape().num_elements() > 0
}

fn dense_copy(tensor: CubeTensor) -> CubeTensor {
    let (client, device, dtype) = (tensor.client.clone(), tensor.device.clone(), tensor.dtype);
    let element = dtype_to_storage_type(dtype);
    let copy = cubecl::std::tensor::into_contiguous(&client, tensor.binding(), element);
    CubeTensor::new(client, copy.handle, *copy.metadata, device, dtype)
}

/// The tensor in a dense buffer that nothing else reads.
fn writable(tensor: CubeTensor) -> CubeTensor {
    if tensor.can_mut() {
        into_contiguous(tensor)
    } else {
        dense_copy(tensor)
    }
}

/// The widest vector that the device loads at once and that divides a dense tensor.
fn vector_size(tensor: &CubeTensor) -> VectorSize {
    let len = tensor.shape().num_elements();
    let sizes = tensor.client.io_optimized_vector_sizes(size_of::<f32>());
    sizes
        .filter(|size| len.is_multiple_of(*size))
        .max()
        .unwrap_or(1)
}
