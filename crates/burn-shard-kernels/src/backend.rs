use burn_backend::{Backend, tensor::FloatTensor};
use burn_fusion::{Fusion, FusionBackend};
use burn_ir::{BackendIr, HandleKind};

use crate::{Kernel, reference};

/// The fused operations of a backend.
pub trait Kernels: Backend {
    /// Runs a kernel. The default is made of plain tensor operations.
    fn run_kernel(kernel: &Kernel, inputs: Vec<FloatTensor<Self>>) -> Vec<FloatTensor<Self>> {
        reference::run::<Self>(kernel, inputs)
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

    /// Lets a copy between devices run beside the sender's later work, until it is dropped.
    type Sending: Send;

    /// Begins a copy to a device. The result may view the original, and may only be read.
    fn send(
        tensor: HandleKind<Self>,
        to: &Self::Device,
    ) -> (HandleKind<Self>, Option<Self::Sending>);

    /// The result of one of the backend's ops, in a form that all its other ops read rightly.
    fn repair(tensor: HandleKind<Self>) -> HandleKind<Self> {
        tensor
    }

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

    /// A matrix product in the full precision of its operands, which runs while other members
    /// compute theirs.
    fn member_matmul(lhs: FloatTensor<Self>, rhs: FloatTensor<Self>) -> FloatTensor<Self>;
}
