//! From a tensor's shards to host memory.

use burn_backend::{DType, ExecutionError, StreamId, TensorData};
use burn_ir::HandleKind;
use burn_shard_kernels::MemberBackend;
use burn_std::future::block_on;

use crate::{
    error::{Cause, Error},
    member::{Member, Shard},
    placement::Placement,
    region::Region,
    tensor::{Content, MeshTensor, Recipe},
};

/// Reads what one member holds of a tensor. It keeps that value alive and unchanged until then, and
/// may be called on any thread while the mesh works on.
pub type Piece = Box<dyn FnOnce() -> Result<TensorData, ExecutionError> + Send>;

/// A tensor's placement, with a piece for each slice that is not empty, or else one for all of it.
pub type Pieces = (Placement, Vec<Piece>);

/// Takes a tensor that is neither deferred nor in spans.
pub(crate) fn pieces<B: MemberBackend>(
    tensor: MeshTensor<B>,
    dtype: DType,
    stream: StreamId,
) -> Pieces {
    let Content::Shards(mut shards) = tensor.content else {
        unreachable!("a placed tensor has shards");
    };
    if tensor.placement == Placement::Replicated {
        shards.truncate(1);
    }
    let piece = |shard: Shard<B>| -> Piece {
        Box::new(move || {
            let data = stream.executes(|| download(shard));
            Ok(data.map_err(Error::Device)?.convert_dtype(dtype))
        })
    };
    let pieces = shards.into_iter().flatten().map(piece).collect();
    (tensor.placement, pieces)
}

/// Reads the whole value. Slices are joined on the host, so that no member gathers them.
pub(crate) fn read<B: MemberBackend>(
    tensor: &MeshTensor<B>,
    first: &Member<B>,
) -> Result<TensorData, Cause> {
    let (shards, partition) = match (&tensor.content, tensor.placement.partition()) {
        (Content::Shards(shards), Some(partition)) => (shards, partition),
        (Content::Recipe(recipe), _) if let Recipe::Host(data, _) = &**recipe => {
            return Ok(data.clone());
        }
        _ => return download(tensor.make(first, &Region::Whole)),
    };
    let size = tensor.dtype.size();
    let mut bytes = vec![0; tensor.shape.num_elements() * size];
    for shard in shards.iter().flatten() {
        let region = partition.region(shard.member());
        for (in_whole, in_shard) in region.expect("it has a shard").blocks(&tensor.shape) {
            let data = download(shard.view(&in_shard))?.convert_dtype(tensor.dtype);
            let mut rest = data.as_bytes();
            for run in in_whole.runs(&tensor.shape) {
                let (first, others) = rest.split_at(run.len() * size);
                bytes[run.start * size..run.end * size].copy_from_slice(first);
                rest = others;
            }
        }
    }
    Ok(TensorData::from_bytes_vec(
        bytes,
        tensor.shape.clone(),
        tensor.dtype,
    ))
}

fn download<B: MemberBackend>(shard: Shard<B>) -> Result<TensorData, Cause> {
    let member = shard.member();
    let tensor = shard.into_tensor();
    B::check(&tensor).map_err(|fault| Cause::Member { member, fault })?;
    Ok(match tensor {
        HandleKind::Float(tensor) => block_on(B::float_into_data(tensor))?,
        HandleKind::Int(tensor) => block_on(B::int_into_data(tensor))?,
        HandleKind::Bool(tensor) => block_on(B::bool_into_data(tensor))?,
        HandleKind::Quantized(_) => unreachable!("a mesh holds no quantized tensors"),
    })
}
