//! Ops on a few long rows. Three rows on two members would give one twice the other's work, so the rows
//! are laid end to end and cut into even spans, at an embedding or at `mesh.split`.
//!
//! - An op that treats every token alike takes a member's span for one row.
//! - Flattening rows and tokens makes slices of the spans, and back, without communication.
//! - An op that tells rows apart runs once for each segment. In attention, a member fetches the keys
//!   and values of every row of which it holds a part, and their gradients are summed among those that
//!   share it.
//! - Any other op first moves its inputs into whole rows.

use super::{
    builder::Builder,
    home,
    signature::{OpKind, Output, Signature},
};
use crate::{
    layout::{Partition, Placement, Sequence},
    program::{Action, ByRow, Indexed, Layout, Value, ValueId, Work},
    rules::{Combine, Factor, Rule},
};

/// Which input is a batch of ids, if the op is an embedding. Under Burn's fusion an embedding arrives
/// as other ops, of which the first flattens the ids.
pub(super) fn position_of_ids(signature: &Signature) -> Option<usize> {
    if signature.kind == OpKind::Embedding {
        return Some(1);
    }
    let input = signature.inputs.first()?;
    let flattens_ids = signature.call.rule == Rule::Reshape
        && input.dtype.is_int()
        && matches!(input.placement, Placement::Split(_))
        && input.shape.num_dims() == 2
        && signature.outputs[0].shape.num_dims() == 1;
    flattens_ids.then_some(0)
}

/// Spans begin at an embedding, unless its ids were given some other placement than a batch's.
pub(super) fn place_ids(builder: &mut Builder<'_>, ids: ValueId) -> ValueId {
    let shape = &builder[ids].shape;
    let placement = builder[ids].placement();
    let is_as_usual = placement.partition().is_none()
        || *placement == Placement::of_batch(shape, builder.members);
    match Placement::of_long_rows(shape, builder.members) {
        Some(spans) if is_as_usual => builder.place(ids, spans),
        _ => ids,
    }
}

/// Plans the op if it can keep to spans, or is the reshape that brings them back.
pub(super) fn plan(
    builder: &mut Builder<'_>,
    factors: &[Factor],
    inputs: &[ValueId],
    outputs: &[Output],
) -> Option<Vec<ValueId>> {
    if builder.signature.call.rule == Rule::Reshape
        && let Some(slices) = reshaped(&builder[inputs[0]], &outputs[0].shape)
    {
        let output = outputs[0].placed(Placement::Split(slices));
        let output = builder.push(Action::Compute(Work::Op), inputs, output);
        return Some(vec![output]);
    }
    // Work follows the largest activation, as it is the dearest to move.
    let is_split = |id: &&ValueId| matches!(builder[**id].placement(), Placement::Split(_));
    let size = |id: &ValueId| builder[*id].shape.num_elements();
    let largest = inputs.iter().filter(is_split).map(size).max()?;
    let leaders = (0..inputs.len()).filter(|index| size(&inputs[*index]) == largest);
    let mut loops = leaders.filter_map(|index| loops(builder, factors, inputs, outputs, index));
    let loops = loops.next()?;
    Some(divided(builder, loops, inputs, outputs))
}

/// The inputs, with whole rows in the place of spans.
pub(super) fn regroup(builder: &mut Builder<'_>, inputs: &[ValueId]) -> Vec<ValueId> {
    let regroup = |id: &ValueId| {
        builder.program.regroups |= builder[*id].placement().is_in_spans();
        let by_rows = builder[*id].placement().by_rows(&builder[*id].shape);
        builder.place(*id, by_rows)
    };
    inputs.iter().map(regroup).collect()
}

/// The output's slices, if the reshape merges the two dimensions of spans or parts them again.
fn reshaped(input: &Value, output: &[usize]) -> Option<Partition> {
    let Placement::Split(held) = input.placement() else {
        return None;
    };
    // The dimension of the output that starts where the cut one does.
    let before = |shape: &[usize], dim: usize| shape[..dim].iter().product::<usize>();
    let start = before(&input.shape, held.dim());
    let dim = (0..output.len()).rfind(|dim| before(output, *dim) == start)?;

    if let Some(sequence) = held.sequence() {
        let follows_rows = before(&input.shape, sequence.dim) == start * input.shape[held.dim()];
        let is_merged = sequence.dim > held.dim() && output[dim].is_multiple_of(held.len());
        return (follows_rows && is_merged).then(|| held.scaled(dim, output[dim]));
    }
    let sequence = Sequence {
        dim: dim + 1,
        len: *output.get(dim + 1)?,
    };
    let tokens = output[dim] * sequence.len;
    let mut ends = held.ranges().map(|own| own.end);
    let cuts_a_row = ends.any(|end| !end.is_multiple_of(sequence.len));
    let is_worth_it = Placement::is_better_in_spans(output[dim], sequence.len, held.members());
    (held.len() == tokens && cuts_a_row && is_worth_it)
        .then(|| held.scaled(dim, tokens).along(sequence))
}

/// The two loops that leave this input's spans where they are, if the members can share both.
fn loops(
    builder: &Builder<'_>,
    factors: &[Factor],
    inputs: &[ValueId],
    outputs: &[Output],
    leader: usize,
) -> Option<ByRow> {
    let Placement::Split(spans) = builder[inputs[leader]].placement() else {
        return None;
    };
    let factor = |dim| factors.iter().find(|f| f.inputs[leader] == Some(dim));
    let tokens = factor(spans.sequence_dim()?)?;
    let rows = factor(spans.dim())?;

    let input_shapes = inputs.iter().map(|id| &builder[*id].shape);
    let shapes = input_shapes.chain(outputs.iter().map(|output| &output.shape));
    let is_simple = |factor: &Factor| {
        let dims = factor.inputs.iter().chain(&factor.outputs);
        let mut dims = shapes.clone().zip(dims);
        !factor.first_input_is_addend
            && dims.all(|(shape, dim)| dim.is_none_or(|dim| shape[dim] == factor.len))
    };
    let uses_indices = builder.signature.kind == OpKind::Kernel { uses_indices: true };
    if !is_simple(rows) || !is_simple(tokens) || uses_indices {
        return None;
    }
    let indexed = |(rows, tokens): (&Option<usize>, &Option<usize>)| Indexed {
        rows: *rows,
        tokens: *tokens,
    };
    let inputs = rows.inputs.iter().zip(&tokens.inputs).map(indexed);
    let outputs = rows.outputs.iter().zip(&tokens.outputs).map(indexed);
    let combines = (0..).map(|output| builder.signature.call.combine(output));
    let loops = ByRow {
        spans: spans.clone(),
        inputs: inputs.collect(),
        outputs: outputs.zip(combines).collect(),
    };
    // A member takes zeros for the tokens that it lacks, which changes no sum.
    let can_combine = |(output, combine): &(Indexed, Combine)| {
        output.rows.is_some() || output.tokens.is_none() || *combine == Combine::Sum
    };
    loops.outputs.iter().all(can_combine).then_some(loops)
}

/// Each member takes the turns of both loops that are in its span.
fn divided(
    builder: &mut Builder<'_>,
    loops: ByRow,
    inputs: &[ValueId],
    outputs: &[Output],
) -> Vec<ValueId> {
    let turns = loops.spans.scaled(0, loops.spans.len());
    let len = loops.spans.sequence().expect("they are spans").len;
    let spans_of = |operand: Indexed| {
        // Without a dimension of tokens, only the rows of the spans matter.
        let dim = operand.tokens.or(operand.rows)?;
        let tokens = turns.scaled(operand.rows?, turns.len());
        Some(tokens.along(Sequence { dim, len }))
    };
    let layout = |operand: Indexed| match spans_of(operand) {
        Some(spans) if operand.tokens.is_some() => Layout::Placed(Placement::Split(spans)),
        Some(spans) => Layout::Partial(spans),
        None => Layout::Partial(turns.clone()),
    };

    let mut operands = Vec::new();
    for (id, indexed) in inputs.iter().zip(&loops.inputs) {
        // A member reads of an input what it would write of such an output.
        let layout = layout(*indexed);
        operands.push(builder.fetch(*id, |member| layout.region(member)));
    }
    let made = loops.outputs.clone();
    let results = outputs.iter().zip(&made);
    let results = results.map(|(output, (indexed, _))| output.in_layout(layout(*indexed)));

    let is_by_token = |operand: &Indexed| operand.rows.is_some() == operand.tokens.is_some();
    let indexed = made.iter().map(|(output, _)| output);
    let work = if indexed.chain(&loops.inputs).all(is_by_token) {
        Work::Op
    } else {
        Work::ByRow(Box::new(loops))
    };
    let action = Action::Compute(work);
    let mut results = builder.program.push(action, &operands, results.collect());

    for ((result, output), (indexed, combine)) in results.iter_mut().zip(outputs).zip(made) {
        let home = match (indexed.rows, indexed.tokens) {
            (Some(_), Some(_)) => continue,
            (Some(dim), None) => home::of_rows(builder, inputs, &output.shape, dim),
            (None, _) => home::of_sum(builder, inputs, &output.shape),
        };
        *result = builder.reduce(*result, combine, home);
    }
    results
}
