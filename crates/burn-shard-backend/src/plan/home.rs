//! Where a result goes once the members' partial results are combined.

use super::builder::Builder;
use crate::{
    layout::{Partition, Placement},
    program::ValueId,
    rules::Rule,
};

/// An activation's gradient goes where the activation is. A contraction's sum is a weight's.
pub(super) fn of_sum(builder: &Builder<'_>, inputs: &[ValueId], shape: &[usize]) -> Placement {
    let is_contraction = matches!(builder.signature.call.rule, Rule::Contraction(_));
    let mut inputs = builder.program.values_of(inputs);
    let activation = inputs.find(|input| {
        input.shape.as_slice() == shape && matches!(input.placement(), Placement::Split(_))
    });
    match activation {
        Some(activation) if !is_contraction => activation.placement().clone(),
        _ => Placement::at_rest(shape, builder.members),
    }
}

/// A result for each row, such as the keys' gradient, goes where an activation of its shape is.
pub(super) fn of_rows(
    builder: &Builder<'_>,
    inputs: &[ValueId],
    shape: &[usize],
    dim: usize,
) -> Placement {
    let mut inputs = builder.program.values_of(inputs);
    match inputs.find(|input| input.shape.as_slice() == shape && input.placement().is_in_spans()) {
        Some(activation) => activation.placement().clone(),
        None => Placement::Split(Partition::even(dim, shape[dim], builder.members)),
    }
}
