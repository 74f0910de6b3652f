//! A member's part in an embedding whose table stays where it is.

use std::ops::Range;

use burn_backend::{DeviceOps, Scalar, Shape, TensorMetadata};
use burn_ir::HandleKind;
use burn_shard_kernels::MemberBackend;

use crate::{
    error::Cause,
    member::{Member, Shard},
    tensor::{MeshTensor, read},
};

/// A member would report a bad id by its place in its own slice. A GPU checks none, and is not waited for.
pub(super) fn check_ids<B: MemberBackend>(
    ids: &MeshTensor<B>,
    rows: usize,
    first: &Member<B>,
) -> Result<(), Cause> {
    if !B::SYNCHRONOUS {
        return Ok(());
    }
    // Other hosts check their own ids, which read as 0 here.
    let ids = read::read(ids, first, Vec::new())?;
    let is_outside = |id: &i64| !(0..rows as i64).contains(id);
    match ids.iter::<i64>().find(is_outside) {
        Some(id) => Err(Cause::IdOutsideTable { id, rows }),
        None => Ok(()),
    }
}

/// All the tokens, as one member sees them.
pub(super) struct Tokens<B: MemberBackend> {
    /// Each token's row in the member's slice, or 0 if it is another member's.
    rows: B::IntTensorPrimitive,
    is_foreign: B::BoolTensorPrimitive,
    /// The length of that slice.
    held: usize,
}

impl<B: MemberBackend> Tokens<B> {
    /// The member holds the rows `own` of a table of `len`.
    pub fn new(ids: Shard<B>, member: &Member<B>, own: Range<usize>, len: usize) -> Self {
        let HandleKind::Int(ids) = ids.into_tensor() else {
            unreachable!("ids are integers");
        };
        // An id outside the table goes to the first or the last slice, so that it fares as it would
        // on one device.
        let low = match own.start {
            0 => i32::MIN.into(),
            start => start as i64,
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
            held: own.len(),
        }
    }

    pub fn look_up(self, table: Shard<B>) -> HandleKind<B> {
        let found = B::embedding(table.into_float(), self.rows.clone());
        HandleKind::Float(self.own(found))
    }

    pub fn add_up(self, grad: Shard<B>) -> HandleKind<B> {
        let grad = self.own(grad.into_float());
        HandleKind::Float(B::embedding_gradient(self.held, grad, self.rows))
    }

    /// Zeroes the vectors of other members' tokens.
    fn own(&self, vectors: B::FloatTensorPrimitive) -> B::FloatTensorPrimitive {
        let [rows, tokens] = self.is_foreign.shape().dims();
        let mask = B::bool_reshape(self.is_foreign.clone(), Shape::new([rows, tokens, 1]));
        let mask = B::bool_expand(mask, vectors.shape());
        B::float_mask_fill(vectors, mask, Scalar::Float(0.0))
    }
}
