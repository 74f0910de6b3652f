//! Reads a tensor's shards into host memory.

use burn_backend::{BoolStore, DType, StreamId, TensorData};
use burn_shard_kernels::MemberBackend;

use super::{Content, MeshTensor, Recipe};
use crate::{
    error::{Cause, Error},
    hosts::HeldPiece,
    layout::{Placement, Region, zeroed},
    member::{Fetch, Member, download, view},
};

/// A tensor's placement, with a piece for each slice that is not empty, or else one for all of it.
pub type Pieces = (Placement, Vec<HeldPiece>);

/// Reads one shard, wherever it is.
type Reader = Box<dyn FnOnce() -> Result<TensorData, Cause> + Send>;

/// A member's shard in host memory, with the member's index.
pub(crate) type ShardData = (usize, TensorData);

/// This host's pieces of a tensor that is neither deferred nor in spans.
pub(crate) fn pieces<B: MemberBackend>(
    tensor: MeshTensor<B>,
    dtype: DType,
    stream: StreamId,
) -> Vec<HeldPiece> {
    let mut readers = readers(tensor.content, view);
    if tensor.placement == Placement::Replicated {
        readers.retain(|(member, _)| *member == 0);
    }
    let dtype = match dtype {
        DType::Bool(_) => DType::Bool(BoolStore::Native),
        dtype => dtype,
    };
    let piece = |(_, read): (usize, Reader)| {
        HeldPiece::Here(Box::new(move || {
            let data = stream.executes(read);
            Ok(data.map_err(Error::Device)?.convert_dtype(dtype))
        }))
    };
    readers.into_iter().map(piece).collect()
}

/// This host's shards of a tensor that is in slices.
pub(crate) fn shards<B: MemberBackend>(tensor: MeshTensor<B>) -> Result<Vec<ShardData>, Cause> {
    let read = |(member, read): (usize, Reader)| Ok((member, read()?));
    let readers = readers(tensor.content, view);
    readers.into_iter().map(read).collect()
}

/// Reads the whole value. Slices are joined on the host, so that no member gathers them.
pub(crate) fn read<B: MemberBackend>(
    tensor: &MeshTensor<B>,
    first: &Member<B>,
    of_other_hosts: Vec<ShardData>,
) -> Result<TensorData, Cause> {
    if let Content::Recipe(recipe) = &tensor.content {
        if let Recipe::Host(data, _) = &**recipe {
            return Ok(data.clone());
        }
        let whole = tensor.make(first, &Region::Whole);
        return download(whole.into_tensor(), first.index);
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
        for (in_whole, in_shard) in region.extents(&tensor.shape) {
            for (from, to) in in_shard.runs_to(shard.shape(), in_whole, &tensor.shape) {
                let run = &shard.as_bytes()[from * size..][..to.len() * size];
                bytes[to.start * size..to.end * size].copy_from_slice(run);
            }
        }
    }
    let shape = tensor.shape.clone();
    Ok(TensorData::from_bytes(bytes, shape, tensor.dtype))
}

/// A reader for each member that has a shard, with its index.
fn readers<B: MemberBackend>(content: Content<B>, fetch: Fetch<B>) -> Vec<(usize, Reader)> {
    let mut readers: Vec<(usize, Reader)> = Vec::new();
    match content {
        Content::Shards(shards) => {
            for shard in shards.into_iter().flatten() {
                let member = shard.member;
                // The closure owns the shard, so the ledger counts it until it is read.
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
