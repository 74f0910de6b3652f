//! An embedding and its gradient, with the table left where it is.
//!
//! A batch usually has fewer tokens than the table has rows. Then it is cheaper for every member to
//! see all the tokens, and to serve those whose rows it holds, than to gather the table.

use burn_backend::DType;

use super::{
    builder::Builder,
    signature::{OpKind, Output},
};
use crate::{
    layout::{Partition, Placement, Region},
    program::{Action, Layout, ValueId, Work},
    rules::Combine,
};

/// Plans the op if it is one of the two, and this way is the cheaper.
pub(super) fn plan(
    builder: &mut Builder<'_>,
    inputs: &[ValueId],
    output: &Output,
) -> Option<ValueId> {
    match (&builder.signature.kind, inputs) {
        (OpKind::Embedding, &[table, ids]) if has_few_tokens(builder, table, ids) => {
            let rows = by_rows(builder[table].placement())?;
            let placement = match builder[ids].placement() {
                split @ Placement::Split(_) => split.clone(),
                _ => Placement::of_batch(&builder[ids].shape, builder.members),
            };
            let check = Action::CheckIds { rows: rows.len() };
            let ids = builder.push(check, &[ids], builder[ids].clone());
            let operands = [table, for_holders(builder, ids, &rows)];
            let partial = output.in_layout(Layout::Partial(rows));
            let partial = builder.push(Action::Compute(Work::LookUp), &operands, partial);
            Some(builder.reduce(partial, Combine::Sum, placement))
        }
        (OpKind::EmbeddingGradient, &[table, grad, ids]) if has_few_tokens(builder, table, ids) => {
            let placement = Placement::at_rest(&output.shape, builder.members);
            let rows = by_rows(&placement)?;
            let operands = [grad, ids].map(|id| for_holders(builder, id, &rows));
            let sums = output.placed(placement);
            Some(builder.push(Action::Compute(Work::AddUp), &operands, sums))
        }
        _ => None,
    }
}

fn has_few_tokens(builder: &Builder<'_>, table: ValueId, ids: ValueId) -> bool {
    builder.members > 1
        && (1..builder[table].shape[0]).contains(&builder[ids].shape.num_elements())
        && matches!(builder[ids].dtype, DType::I32 | DType::I64)
}

fn by_rows(placement: &Placement) -> Option<Partition> {
    let held = placement.partition()?;
    (held.dim() == 0 && held.sequence().is_none()).then(|| held.clone())
}

/// Fetches a whole value to each member that holds rows of the table.
fn for_holders(builder: &mut Builder<'_>, id: ValueId, rows: &Partition) -> ValueId {
    builder.fetch(id, |member| rows.region(member).map(|_| Region::Whole))
}
