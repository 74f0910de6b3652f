//! The kernels for Flex: `f32` loops, spread by rayon and compiled by `pulp` for the vector
//! instructions found at run time. Other dtypes take the reference path.

mod adamw;
mod matmul;
mod shards;
mod sum_squares;

use burn_backend::{Bytes, DType, Shape};
use burn_flex::{Flex, FlexTensor, Layout};
use burn_ir::HandleKind;

use crate::{AdamWStep, Buffer, Kernels, MemberBackend, reference};

/// Elements in one rayon task. Fixed, so that sums do not depend on the number of threads.
const CHUNK: usize = 1 << 15;

impl Kernels for Flex {
    fn adamw(step: &AdamWStep, tensors: [FlexTensor; 4]) -> [FlexTensor; 3] {
        if tensors.iter().all(is_f32) {
            adamw::adamw(step, tensors)
        } else {
            reference::adamw::<Self>(step, tensors)
        }
    }

    fn sum_squares(tensor: FlexTensor) -> FlexTensor {
        if is_f32(&tensor) {
            sum_squares::sum_squares(tensor)
        } else {
            reference::sum_squares::<Self>(tensor)
        }
    }
}

impl MemberBackend for Flex {
    const SYNCHRONOUS: bool = true;

    fn buffer(tensor: &HandleKind<Self>) -> Buffer {
        let bytes = match tensor {
            HandleKind::Float(tensor) | HandleKind::Int(tensor) | HandleKind::Bool(tensor) => {
                tensor.bytes()
            }
            HandleKind::Quantized(_) => unreachable!("a mesh holds no quantized tensors"),
        };
        Buffer {
            id: bytes.as_ptr().addr(),
            bytes: bytes.len() as u64,
        }
    }

    fn copy(tensor: HandleKind<Self>) -> HandleKind<Self> {
        // `into_data` copies when the buffer is shared, which the clone ensures.
        let copy = |tensor: FlexTensor| FlexTensor::from_data(tensor.clone().into_data());
        match tensor {
            HandleKind::Float(tensor) => HandleKind::Float(copy(tensor)),
            HandleKind::Int(tensor) => HandleKind::Int(copy(tensor)),
            HandleKind::Bool(tensor) => HandleKind::Bool(copy(tensor)),
            HandleKind::Quantized(_) => unreachable!("a mesh holds no quantized tensors"),
        }
    }

    fn sum_shards(shards: Vec<FlexTensor>) -> FlexTensor {
        if shards.iter().all(is_f32) {
            shards::sum(shards)
        } else {
            reference::sum_shards::<Self>(shards)
        }
    }

    fn join_shards(shards: Vec<FlexTensor>, dim: usize) -> FlexTensor {
        shards::join(shards, dim)
    }

    fn member_matmul(lhs: FlexTensor, rhs: FlexTensor) -> FlexTensor {
        matmul::matmul(lhs, rhs)
    }
}

fn is_f32(tensor: &FlexTensor) -> bool {
    tensor.dtype() == DType::F32
}

/// The tensor with a buffer that holds exactly its elements, in row-major order.
fn dense(tensor: FlexTensor) -> FlexTensor {
    // Consumes the tensor, so that the buffer is left unshared if it was.
    tensor.to_contiguous()
}

fn from_values(values: Vec<f32>, shape: Shape) -> FlexTensor {
    FlexTensor::new(
        Bytes::from_elems(values),
        Layout::contiguous(shape),
        DType::F32,
    )
}
