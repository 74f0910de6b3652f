use burn_backend::{Backend, tensor::FloatTensor};
use burn_fusion::{Fusion, FusionBackend};
use burn_ir::{BackendIr, HandleKind};

use crate::{AdamWStep, reference};

/// The fused operations of a backend. The defaults are made of plain tensor operations.
pub trait Kernels: Backend {
    /// Turns `[weight, gradient, moment_1, moment_2]` into the next `[weight, moment_1, moment_2]`,
    /// in place where a tensor is not shared.
    fn adamw(step: &AdamWStep, tensors: [FloatTensor<Self>; 4]) -> [FloatTensor<Self>; 3] {
        reference::adamw::<Self>(step, tensors)
    }

    /// The sum of the squared elements, with shape `[1]`.
    fn sum_squares(tensor: FloatTensor<Self>) -> FloatTensor<Self> {
        reference::sum_squares::<Self>(tensor)
    }
}

// Burn's fusion makes its own kernels out of the plain operations.
impl<B: FusionBackend> Kernels for Fusion<B> {}

/// The allocation behind a tensor, which views share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer {
    /// Tells live allocations apart.
    pub id: usize,
    /// The size of the whole allocation.
    pub bytes: u64,
}

/// A backend whose devices can be members of a mesh.
pub trait MemberBackend: Kernels + BackendIr {
    /// Whether operations compute on the calling thread, so that members need a thread each.
    const SYNCHRONOUS: bool;

    /// The allocation that `tensor` keeps alive.
    fn buffer(tensor: &HandleKind<Self>) -> Buffer;

    /// A dense copy in an allocation of its own.
    fn copy(tensor: HandleKind<Self>) -> HandleKind<Self>;

    /// Adds two or more tensors of one shape, in order and in at least `f32`.
    fn sum_shards(shards: Vec<FloatTensor<Self>>) -> FloatTensor<Self> {
        reference::sum_shards::<Self>(shards)
    }

    /// Joins two or more slices along `dim`.
    fn join_shards(shards: Vec<FloatTensor<Self>>, dim: usize) -> FloatTensor<Self> {
        Self::float_cat(shards, dim)
    }

    /// A matrix product that runs while other members compute theirs.
    fn member_matmul(lhs: FloatTensor<Self>, rhs: FloatTensor<Self>) -> FloatTensor<Self> {
        Self::float_matmul(lhs, rhs)
    }
}
