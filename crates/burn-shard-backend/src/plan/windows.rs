//! Slicing, assigning and joining along the very dimension that is cut among the members.
//!
//! There the input's index and the output's differ by an offset, so the dimension is no factor. These
//! ops still need not gather: each member fetches the rows that its part of the output is made of.

use std::ops::Range;

use burn_backend::Slice;

use super::{
    builder::Builder,
    signature::{OpKind, Output},
};
use crate::{
    layout::{Partition, Placement, Region, overlap},
    program::{Action, ValueId, Work},
};

/// Plans the op if it is one of these, with a step of 1 along the cut dimension.
pub(super) fn plan(
    builder: &mut Builder<'_>,
    inputs: &[ValueId],
    output: &Output,
) -> Option<ValueId> {
    let leader = *inputs.iter().find(|id| builder.is_spread(**id))?;
    let leader = builder[leader].placement().clone();
    let kind = &builder.signature.kind;
    let dim = match kind {
        OpKind::Cat { dim } => *dim,
        OpKind::Slice(_) | OpKind::SliceAssign(_) => leader.partition()?.dim(),
        _ => return None,
    };
    let parts = Partition::even(dim, output.shape[dim], builder.members);
    // For each member, the rows of a value that lies at these rows of the output.
    let fetch = |builder: &mut Builder<'_>, id, rows: Range<usize>| {
        let own = |member| overlap(&parts.range(member), &rows);
        builder.fetch(id, |member| Some(Region::Slice(dim, own(member)?)))
    };
    let len = builder[inputs[0]].shape[dim];

    let (work, operands) = match kind {
        OpKind::Slice(slices) => {
            let start = window(slices, dim, len)?.start;
            let operand = builder.fetch(inputs[0], |member| {
                let own = parts.range(member);
                (!own.is_empty()).then(|| Region::Slice(dim, start + own.start..start + own.end))
            });
            (Work::Op, vec![operand])
        }
        OpKind::SliceAssign(slices) => {
            let window = window(slices, dim, len)?;
            let target = fetch(builder, inputs[0], 0..len);
            let value = fetch(builder, inputs[1], window.clone());
            (Work::Assign { dim, window }, vec![target, value])
        }
        _ => {
            let mut operands = Vec::new();
            let mut start = 0;
            for id in inputs {
                let end = start + builder[*id].shape[dim];
                operands.push(fetch(builder, *id, start..end));
                start = end;
            }
            (Work::Join { dim }, operands)
        }
    };
    let placement = match leader {
        Placement::Split(_) => Placement::Split(parts),
        _ => Placement::Stored(parts),
    };
    Some(builder.push(Action::Compute(work), &operands, output.placed(placement)))
}

/// The rows that the slices take along `dim`, if they are consecutive.
fn window(slices: &[Slice], dim: usize, len: usize) -> Option<Range<usize>> {
    let (rows, step) = slices.get(dim)?.to_range_and_step(len);
    (step == 1 && !rows.is_empty()).then_some(rows)
}

/// Whether the op writes a vector into a matrix that is not built yet. That is the gradient of one
/// row of a weight, which is to be stored although nothing that makes it is in slices.
pub(super) fn fills_a_row(builder: &Builder<'_>, inputs: &[ValueId]) -> bool {
    let (OpKind::SliceAssign(slices), &[target, value]) = (&builder.signature.kind, inputs) else {
        return false;
    };
    builder[target].dtype.is_float()
        && *builder[target].placement() == Placement::Deferred
        && Placement::is_matrix(&builder[target].shape)
        && !builder.is_spread(value)
        && !Placement::is_matrix(&builder[value].shape)
        && slices.iter().all(|slice| slice.step == 1)
}
