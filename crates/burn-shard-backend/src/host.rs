//! From a tensor's shards to host memory.

use std::sync::Arc;

use burn_backend::{BoolStore, DType, ExecutionError, StreamId, TensorData, TensorMetadata};
use burn_ir::HandleKind;
use burn_shard_kernels::{MemberBackend, fetched};
use burn_std::future::block_on;

use crate::{
    error::{Cause, Error},
    hosts::Claim,
    member::Member,
    placement::Placement,
    region::{Region, zeroed},
    tensor::{Content, MeshTensor, Recipe},
};

/// What one member holds of a tensor. It keeps that value alive and unchanged until it is read.
pub enum Piece {
    /// Of a member of this process.
    Here(Box<dyn FnOnce() -> Result<TensorData, ExecutionError> + Send>),
    /// Of a member on another host.
    Elsewhere(Arc<Claim>),
}

impl Piece {
    /// It may be called on any thread while the mesh works on. Booleans come as one byte each.
    pub fn read(self) -> Result<TensorData, ExecutionError> {
        match self {
            Self::Here(read) => read(),
            Self::Elsewhere(claim) => Ok(claim.fetch()?),
        }
    }
}

/// A tensor's placement, with a piece for each slice that is not empty, or else one for all of it.
pub type Pieces = (Placement, Vec<Piece>);

/// Reads one shard, wherever it is.
type Reader = Box<dyn FnOnce() -> Result<TensorData, Cause> + Send>;

/// [`download`] or [`view`].
pub(crate) type Fetch<B> = fn(HandleKind<B>, usize) -> Result<TensorData, Cause>;

/// A member's shard in host memory, with the member's index.
pub(crate) type ShardData = (usize, TensorData);

/// This host's pieces of a tensor that is neither deferred nor in spans.
pub(crate) fn pieces<B: MemberBackend>(
    tensor: MeshTensor<B>,
    dtype: DType,
    stream: StreamId,
) -> Vec<Piece> {
    let mut readers = readers(tensor.content, view);
    if tensor.placement == Placement::Replicated {
        readers.retain(|(member, _)| *member == 0);
    }
    let dtype = match dtype {
        DType::Bool(_) => DType::Bool(BoolStore::Native),
        dtype => dtype,
    };
    let piece = |(_, read): (usize, Reader)| {
        Piece::Here(Box::new(move || {
            let data = stream.executes(read);
            Ok(data.map_err(Error::Device)?.convert_dtype(dtype))
        }))
    };
    readers.into_iter().map(piece).collect()
}

/// This host's shards of a tensor that is in slices.
pub(crate) fn shards<B: MemberBackend>(tensor: MeshTensor<B>) -> Result<Vec<ShardData>, Cause> {
    let read = |(member, read): (usize, Reader)| Ok((member, read()?));
    readers(tensor.content, view)
        .into_iter()
        .map(read)
        .collect()
}

/// Reads the whole value. Slices are joined on the host, so that no member gathers them.
pub(crate) fn read<B: MemberBackend>(
    tensor: &MeshTensor<B>,
    first: &Member<B>,
    of_other_hosts: Vec<ShardData>,
) -> Result<TensorData, Cause> {
    if let Content::Recipe(recipe) = &tensor.content {
        return match &**recipe {
            Recipe::Host(data, _) => Ok(data.clone()),
            _ => download(
                tensor.make(first, &Region::Whole).into_tensor(),
                first.index,
            ),
        };
    }
    let Some(partition) = tensor.placement.partition() else {
        // The caller may keep this one, so it must not share the shard's memory.
        let (_, read_replica) = readers(tensor.content.clone(), download).swap_remove(0);
        return read_replica();
    };
    let mut readers = readers(tensor.content.clone(), view);
    for (member, data) in of_other_hosts {
        readers.push((member, Box::new(|| Ok(data))));
    }
    let size = tensor.dtype.size();
    let mut bytes = zeroed(&tensor.shape, tensor.dtype);
    for (member, read) in readers {
        let shard = read()?.convert_dtype(tensor.dtype);
        let region = partition.region(member).expect("it has a shard");
        for (in_whole, in_shard) in region.blocks(&tensor.shape) {
            for (from, to) in in_shard.runs_to(shard.shape(), in_whole, &tensor.shape) {
                let run = &shard.as_bytes()[from * size..][..to.len() * size];
                bytes[to.start * size..to.end * size].copy_from_slice(run);
            }
        }
    }
    Ok(TensorData::from_bytes(
        bytes,
        tensor.shape.clone(),
        tensor.dtype,
    ))
}

/// A reader for each member that has a shard, with its index.
fn readers<B: MemberBackend>(content: Content<B>, fetch: Fetch<B>) -> Vec<(usize, Reader)> {
    let mut readers: Vec<(usize, Reader)> = Vec::new();
    match content {
        Content::Shards(shards) => {
            for shard in shards.into_iter().flatten() {
                let member = shard.member();
                let read = move || fetch(shard.into_tensor(), member);
                readers.push((member, Box::new(read)));
            }
        }
        Content::Parked(shards) => {
            for shard in shards.into_iter().flatten() {
                readers.push((shard.member(), Box::new(move || shard.read(fetch))));
            }
        }
        Content::Recipe(_) => unreachable!("a placed tensor has shards"),
    }
    readers
}

/// For a reader that soon drops the result, which may share the tensor's memory.
fn view<B: MemberBackend>(tensor: HandleKind<B>, member: usize) -> Result<TensorData, Cause> {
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
    data.map_err(|error| B::wait(&device).map_or_else(blame, |()| error.into()))
}
