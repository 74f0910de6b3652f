//! An embedding and its gradient, with the table left where it is.
//!
//! A batch usually has fewer tokens than the table has rows. Then it is cheaper for every member to
//! see all the tokens, and to serve those whose rows it holds, than to gather the table.

use std::ops::Range;

use burn_backend::{DType, DeviceOps, Scalar, Shape, TensorMetadata};
use burn_ir::{HandleKind, ModuleOperationIr, OperationIr};
use burn_shard_kernels::{MemberBackend, reference::accumulator};

use crate::{
    Partition, Placement,
    execute::reduce,
    host,
    member::{Member, Members},
    placement::Region,
    rules::Combine,
    tensor::{Content, MeshTensor},
};

/// Runs the op if it is one of the two, and this way is the cheaper.
pub(crate) fn execute<B: MemberBackend>(
    op: &OperationIr,
    inputs: &[MeshTensor<B>],
    members: &Members<B>,
) -> Result<Option<MeshTensor<B>>, String> {
    let suits = |table: &MeshTensor<B>, ids: &MeshTensor<B>| {
        members.count() > 1
            && (1..table.shape[0]).contains(&ids.shape.num_elements())
            && matches!(ids.dtype, DType::I32 | DType::I64)
    };
    let is_by_rows = |held: &&Partition| held.dim() == 0;
    match (op, inputs) {
        (OperationIr::Module(ModuleOperationIr::Embedding(op)), [table, ids])
            if suits(table, ids)
                && let Some(held) = table.placement.partition().filter(is_by_rows) =>
        {
            check_ids(ids, held.len(), members)?;
            Ok(Some(look_up(table, held, ids, &op.out.shape, members)))
        }
        (OperationIr::Module(ModuleOperationIr::EmbeddingBackward(_)), [table, grad, ids])
            if suits(table, ids) =>
        {
            let placement = Placement::at_rest(&table.shape, members.count());
            let held = placement.partition().filter(is_by_rows);
            Ok(held.map(|held| add_up(&table.shape, held, grad, ids, members)))
        }
        _ => Ok(None),
    }
}

/// A member would report a bad id by its place in its own slice. A GPU checks none, and is not waited for.
fn check_ids<B: MemberBackend>(
    ids: &MeshTensor<B>,
    rows: usize,
    members: &Members<B>,
) -> Result<(), String> {
    if !B::SYNCHRONOUS {
        return Ok(());
    }
    let ids = host::read(ids, members).map_err(|error| error.reason().to_owned())?;
    let is_outside = |id: &i64| !(0..rows as i64).contains(id);
    match ids.iter::<i64>().find(is_outside) {
        Some(id) => Err(format!("the id {id} is outside the table of {rows} rows")),
        None => Ok(()),
    }
}

fn look_up<B: MemberBackend>(
    table: &MeshTensor<B>,
    held: &Partition,
    ids: &MeshTensor<B>,
    shape: &Shape,
    members: &Members<B>,
) -> MeshTensor<B> {
    let Content::Shards(shards) = &table.content else {
        unreachable!("a tensor in slices has shards");
    };
    let partials = members.each(shards.clone(), shape.num_elements(), |member, shard| {
        let rows = shard?.into_float();
        let tokens = Tokens::new(ids, member, held.range(member.index), held.len());
        let found = B::embedding(rows, tokens.rows.clone());
        Some((member.adopt(HandleKind::Float(tokens.own(found))), 1.0))
    });
    let placement = match &ids.placement {
        Placement::Split(_) => ids.placement.clone(),
        _ => Placement::of_batch(&ids.shape, members.count()),
    };
    MeshTensor {
        shape: shape.clone(),
        dtype: table.dtype,
        content: Content::Shards(reduce(partials, shape, &placement, Combine::Sum, members)),
        placement,
    }
}

fn add_up<B: MemberBackend>(
    shape: &Shape,
    held: &Partition,
    grad: &MeshTensor<B>,
    ids: &MeshTensor<B>,
    members: &Members<B>,
) -> MeshTensor<B> {
    // It stays in `f32`, like a wide product, so it is rounded only if an op asks for that.
    let dtype = accumulator(grad.dtype).into();
    let shards = members.each(
        held.ranges().collect(),
        shape.num_elements(),
        |member, rows| {
            (!rows.is_empty()).then(|| {
                let tokens = Tokens::new(ids, member, rows.clone(), held.len());
                let grad = tokens.own(grad.fetch(member, &Region::Whole).into_float());
                let sums = B::embedding_gradient(rows.len(), grad, tokens.rows);
                member.adopt(HandleKind::Float(sums))
            })
        },
    );
    MeshTensor {
        shape: shape.clone(),
        dtype,
        placement: Placement::Stored(held.clone()),
        content: Content::Shards(shards),
    }
}

/// All the tokens, as one member sees them.
struct Tokens<B: MemberBackend> {
    /// Each token's row in the member's slice, or 0 if it is another member's.
    rows: B::IntTensorPrimitive,
    is_foreign: B::BoolTensorPrimitive,
}

impl<B: MemberBackend> Tokens<B> {
    fn new(ids: &MeshTensor<B>, member: &Member<B>, own: Range<usize>, len: usize) -> Self {
        let HandleKind::Int(ids) = ids.fetch(member, &Region::Whole).into_tensor() else {
            unreachable!("ids are integers");
        };
        // An id outside the table goes to the first or the last slice, so that it fares as it would
        // on one device.
        let low = if own.start == 0 {
            i32::MIN.into()
        } else {
            own.start as i64
        };
        let flag = member.device.defaults().bool_dtype;
        let mut is_foreign = B::int_lower_elem(ids.clone(), Scalar::Int(low), flag);
        if own.end < len {
            let above = B::int_greater_equal_elem(ids.clone(), Scalar::Int(own.end as i64), flag);
            is_foreign = B::bool_or(is_foreign, above);
        }
        let rows = B::int_sub_scalar(ids, Scalar::Int(own.start as i64));
        Self {
            rows: B::int_mask_fill(rows, is_foreign.clone(), Scalar::Int(0)),
            is_foreign,
        }
    }

    /// Zeroes the vectors of other members' tokens.
    fn own(&self, vectors: B::FloatTensorPrimitive) -> B::FloatTensorPrimitive {
        let [rows, tokens] = self.is_foreign.shape().dims();
        let mask = B::bool_reshape(self.is_foreign.clone(), Shape::new([rows, tokens, 1]));
        let mask = B::bool_expand(mask, vectors.shape());
        B::float_mask_fill(vectors, mask, Scalar::Float(0.0))
    }
}
