//! Reads a member's tensor into host memory.

use burn_backend::{TensorData, TensorMetadata};
use burn_ir::HandleKind;
use burn_shard_kernels::{MemberBackend, fetched};
use burn_std::future::block_on;

use crate::error::Cause;

/// [`download`] or [`view`].
pub(crate) type Fetch<B> = fn(HandleKind<B>, usize) -> Result<TensorData, Cause>;

/// Like [`download`], for a reader that soon drops the result. It may share the tensor's memory.
pub(crate) fn view<B: MemberBackend>(
    tensor: HandleKind<B>,
    member: usize,
) -> Result<TensorData, Cause> {
    B::lend(&tensor).map_or_else(|| download(tensor, member), Ok)
}

pub(crate) fn download<B: MemberBackend>(
    tensor: HandleKind<B>,
    member: usize,
) -> Result<TensorData, Cause> {
    let blame = |fault| Cause::Member { member, fault };
    B::check(&tensor).map_err(blame)?;
    let (device, data) = match tensor {
        HandleKind::Float(tensor) => (tensor.device(), block_on(B::float_into_data(tensor))),
        HandleKind::Int(tensor) => (tensor.device(), block_on(B::int_into_data(tensor))),
        HandleKind::Bool(tensor) => (tensor.device(), block_on(B::bool_into_data(tensor))),
        HandleKind::Quantized(_) => unreachable!("a mesh holds no quantized tensors"),
    };
    let data = data.and_then(fetched);
    // The device has more to say if it has crashed.
    data.map_err(|error| B::wait(&device).map_or_else(blame, |()| Cause::Backend(error.into())))
}
