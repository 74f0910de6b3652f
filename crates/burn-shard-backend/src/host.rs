//! Between a tensor's regions and its whole value in host memory.

use burn_backend::{DType, ExecutionError, TensorData};
use burn_ir::HandleKind;
use burn_shard_kernels::MemberBackend;
use burn_std::future::block_on;

use crate::{
    Placement,
    deferred::Recipe,
    member::{Members, Shard, blame},
    placement::Region,
    tensor::{Content, MeshTensor},
};

/// Reads what one member holds of a tensor. It keeps that value alive and unchanged until then, and
/// may be called on any thread while the mesh works on.
pub type Piece = Box<dyn FnOnce() -> Result<TensorData, ExecutionError> + Send>;

/// A tensor's placement, with a piece for each slice that is not empty, or else one for all of it.
pub type Pieces = (Placement, Vec<Piece>);

pub(crate) fn pieces<B: MemberBackend>(
    mut tensor: MeshTensor<B>,
    dtype: DType,
    members: &Members<B>,
) -> Pieces {
    if tensor.placement == Placement::Deferred {
        let at_rest = Placement::at_rest(&tensor.shape, members.count());
        tensor = tensor.place(at_rest, members);
    }
    let Content::Shards(mut shards) = tensor.content else {
        unreachable!("a placed tensor has shards");
    };
    if tensor.placement == Placement::Replicated {
        shards.truncate(1);
    }
    let stream = members.stream();
    let piece = |shard: Shard<B>| -> Piece {
        Box::new(move || Ok(stream.executes(|| download(shard))?.convert_dtype(dtype)))
    };
    (
        tensor.placement,
        shards.into_iter().flatten().map(piece).collect(),
    )
}

/// Copies a region out of a whole value.
pub(crate) fn cut(data: &TensorData, region: &Region) -> TensorData {
    let (shape, size) = (region.shape(data.shape()), data.dtype().size());
    let mut bytes = Vec::with_capacity(shape.iter().product::<usize>() * size);
    for run in region.runs(data.shape()) {
        bytes.extend_from_slice(&data.as_bytes()[run.start * size..run.end * size]);
    }
    TensorData::from_bytes_vec(bytes, shape, data.dtype())
}

/// Reads the whole value. Slices are joined on the host, so that no member gathers them.
pub(crate) fn read<B: MemberBackend>(
    tensor: &MeshTensor<B>,
    members: &Members<B>,
) -> Result<TensorData, ExecutionError> {
    let (shards, partition) = match (&tensor.content, tensor.placement.partition()) {
        (Content::Shards(shards), Some(partition)) => (shards, partition),
        (Content::Recipe(recipe), _) if let Recipe::Host(data, _) = &**recipe => {
            return Ok(data.clone());
        }
        _ => return download(tensor.fetch(&members.all()[0], &Region::Whole)),
    };
    let size = tensor.dtype.size();
    let mut bytes = vec![0; tensor.shape.num_elements() * size];
    for shard in shards.iter().flatten() {
        let region = Region::Slice(partition.dim(), partition.range(shard.member()));
        let data = download(shard.clone())?.convert_dtype(tensor.dtype);
        let mut rest = data.as_bytes();
        for run in region.runs(&tensor.shape) {
            let (first, others) = rest.split_at(run.len() * size);
            bytes[run.start * size..run.end * size].copy_from_slice(first);
            rest = others;
        }
    }
    Ok(TensorData::from_bytes_vec(
        bytes,
        tensor.shape.clone(),
        tensor.dtype,
    ))
}

fn download<B: MemberBackend>(shard: Shard<B>) -> Result<TensorData, ExecutionError> {
    let member = shard.member();
    let tensor = shard.into_tensor();
    B::check(&tensor).map_err(|fault| ExecutionError::with_context(blame(member, &fault)))?;
    match tensor {
        HandleKind::Float(tensor) => block_on(B::float_into_data(tensor)),
        HandleKind::Int(tensor) => block_on(B::int_into_data(tensor)),
        HandleKind::Bool(tensor) => block_on(B::bool_into_data(tensor)),
        HandleKind::Quantized(_) => unreachable!("a mesh holds no quantized tensors"),
    }
}
