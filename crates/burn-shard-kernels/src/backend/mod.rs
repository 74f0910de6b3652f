//! What a mesh needs of a backend, and how Flex and CubeCL provide it.

#[cfg(feature = "cube")]
mod cube;
mod flex;
#[cfg(feature = "cube")]
pub(crate) mod open_gpu;
pub mod reference;

use std::sync::Arc;

use burn_backend::{
    Backend, Bytes, DType, Shape, TensorData,
    tensor::{BoolTensor, FloatTensor, IntTensor},
};
use burn_fusion::{Fusion, FusionBackend};
use burn_ir::{BackendIr, HandleKind, ModuleOperationIr};

pub use flex::update_on_host;

use crate::{Collectives, Fault, FusedAttention, Kernel, Mask, Peers, Strided};

/// The fused operations of a backend.
pub trait Kernels: Backend {
    /// Runs a kernel. The default is made of plain tensor operations.
    fn run_kernel(kernel: &Kernel, inputs: Vec<FloatTensor<Self>>) -> Vec<FloatTensor<Self>> {
        reference::run::<Self>(kernel, inputs)
    }

    /// Makes the words of a weight in four bits an input of a kernel. Their dtype stays `U32`.
    fn words(words: IntTensor<Self>) -> FloatTensor<Self>;

    /// Makes a mask an input of a kernel. It stays booleans, and a view if `expand` made it.
    fn mask(mask: BoolTensor<Self>) -> FloatTensor<Self>;
}

// Burn's fusion makes its own kernels out of the plain operations.
impl<B: FusionBackend> Kernels for Fusion<B> {
    fn words(words: IntTensor<Self>) -> FloatTensor<Self> {
        words
    }

    fn mask(mask: BoolTensor<Self>) -> FloatTensor<Self> {
        mask
    }
}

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

    /// A whole allocation on a device. While a clone of it exists, no op writes to it.
    type Memory: Clone + Send + Sync;

    /// Begins a copy to a device. The result may view the original, and may only be read.
    ///
    /// # Errors
    ///
    /// If the original has no value.
    fn send(tensor: HandleKind<Self>, to: &Self::Device) -> Result<HandleKind<Self>, Fault>;

    /// The collectives of these devices and those of the peers, if they have any. It checks them first.
    fn collectives(
        _devices: &[Self::Device],
        _peers: Option<&dyn Peers>,
    ) -> Option<Box<dyn Collectives<Self>>> {
        None
    }

    /// Whether the work that writes the tensor could be issued. Work that is queued fails late.
    fn check(_tensor: &HandleKind<Self>) -> Result<(), Fault> {
        Ok(())
    }

    /// Starts the work that the device keeps back until it has a batch, and does not wait for it.
    fn start_queued(_device: &Self::Device) {}

    /// Waits for the device's work on the current stream.
    fn wait(_device: &Self::Device) -> Result<(), Fault> {
        Ok(())
    }

    /// Whether a pointwise op on these tensors of one shape had better see them as vectors. CUDA pads
    /// the rows of a new matrix, and the next kernel of ours would have to copy it.
    fn prefers_flat(_inputs: &[HandleKind<Self>]) -> bool {
        false
    }

    /// Mends a result of one of the backend's ops that its other ops would misread.
    fn repair(tensor: HandleKind<Self>) -> HandleKind<Self> {
        tensor
    }

    /// The most that a new tensor takes of a device's memory.
    fn allocated_bytes(shape: &[usize], dtype: DType) -> u64 {
        (shape.iter().product::<usize>() * dtype.size()) as u64
    }

    /// Returns the identity and size of the allocation that `tensor` keeps alive.
    fn buffer(tensor: &HandleKind<Self>) -> Buffer;

    /// Returns the identity and size of an allocation.
    fn buffer_of(memory: &Self::Memory) -> Buffer;

    /// Splits a tensor into its allocation and its layout within it.
    fn take_apart(tensor: HandleKind<Self>) -> (Self::Memory, Strided);

    /// Undoes [`Self::take_apart`], with that allocation or a copy of it.
    fn put_together(
        memory: Self::Memory,
        strided: &Strided,
        device: &Self::Device,
    ) -> HandleKind<Self>;

    /// Waits for an allocation's bytes. They are in pinned memory, where a device has any.
    fn to_host(memory: Self::Memory, device: &Self::Device) -> Result<Arc<Bytes>, Fault>;

    /// Uploads bytes to a new allocation.
    fn from_host(bytes: Arc<Bytes>, device: &Self::Device) -> Result<Self::Memory, Fault>;

    /// The elements without a copy, if they lie in row-major order in host memory. While the result
    /// exists, no op writes to them.
    fn lend(_tensor: &HandleKind<Self>) -> Option<TensorData> {
        None
    }

    /// A dense copy in an allocation of its own.
    fn copy(tensor: HandleKind<Self>) -> HandleKind<Self>;

    /// Adds two or more tensors of one shape, in order and in at least `f32`.
    fn sum_shards(shards: Vec<FloatTensor<Self>>) -> FloatTensor<Self>;

    /// Joins two or more slices along `dim`.
    fn join_shards(shards: Vec<FloatTensor<Self>>, dim: usize) -> FloatTensor<Self> {
        Self::float_cat(shards, dim)
    }

    /// The sum of all elements, with the same bits in every run.
    fn member_sum(tensor: FloatTensor<Self>) -> FloatTensor<Self>;

    /// A matrix product in the full precision of its operands, which runs while other members
    /// compute theirs. `dtype` is the operands', or `f32`.
    fn member_matmul(
        lhs: FloatTensor<Self>,
        rhs: FloatTensor<Self>,
        dtype: DType,
    ) -> FloatTensor<Self>;

    /// Returns the bits of [`Self::member_matmul`] for a right operand in slices along `dim`, if it
    /// can read them where they lie.
    fn matmul_in_place(
        _lhs: &FloatTensor<Self>,
        _slices: &[FloatTensor<Self>],
        _dim: usize,
        _dtype: DType,
    ) -> Option<FloatTensor<Self>> {
        None
    }

    /// Runs a convolution in half precision, or its gradient, if the device can add that up in `f32`.
    fn convolve_on_tensor_cores(
        _op: &ModuleOperationIr,
        _inputs: &[FloatTensor<Self>],
    ) -> Option<FloatTensor<Self>> {
        None
    }

    /// The tensor in another dtype.
    fn member_cast(tensor: FloatTensor<Self>, dtype: DType) -> FloatTensor<Self> {
        Self::float_cast(tensor, dtype.into())
    }

    /// The sum of two tensors, which broadcast.
    fn member_add(lhs: FloatTensor<Self>, rhs: FloatTensor<Self>) -> FloatTensor<Self> {
        Self::float_add(lhs, rhs)
    }

    /// The gradient of an embedding's table of `rows` rows, in at least `f32`.
    fn embedding_gradient(
        rows: usize,
        grad: FloatTensor<Self>,
        ids: IntTensor<Self>,
    ) -> FloatTensor<Self> {
        reference::embedding_gradient::<Self>(rows, grad, ids)
    }

    /// Whether a product of operands of this dtype can come out in `f32` without being rounded.
    fn has_wide_matmul(_device: &Self::Device, _dtype: DType) -> bool {
        false
    }

    /// Draws a mask on the device, unless that is left to the host.
    fn draw_mask(
        _mask: &Mask,
        _shape: Shape,
        _dtype: DType,
        _device: &Self::Device,
    ) -> Option<FloatTensor<Self>> {
        None
    }

    /// Returns the report's name for the code that multiplies these tensors.
    fn matmul_name(lhs: &FloatTensor<Self>, rhs: &FloatTensor<Self>) -> &'static str;

    /// Returns the report's name for the code that runs this attention.
    fn attention_name(_call: &FusedAttention, _inputs: &[FloatTensor<Self>]) -> &'static str {
        "blocked"
    }
}
