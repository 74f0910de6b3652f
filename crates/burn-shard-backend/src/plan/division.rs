//! Chooses which factor of an op the members share:
//!
//! 1. If an input is split, the work follows it, so activations stay on their members for a whole pass.
//! 2. If an unsplit batch meets a stored weight, the batch is split.
//! 3. Otherwise it is the factor for which the fewest elements travel.
//!
//! The output layer, like an [embedding](super::embedding), skips the first rule: its weight is usually
//! larger than the batch. If the op sums over the factor, partial results are reduced in `f32`: by a
//! reduce-scatter if the result is a matrix, and otherwise by an all-reduce.

use crate::{
    layout::{Partition, Placement, overlap},
    program::Value,
    rules::{BoundRule, Factor, Rule},
};

/// A factor, and each member's turns of it.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Division {
    pub factor: Factor,
    /// Its dimension means nothing until it is [applied](Division::apply) to an operand.
    pub turns: Partition,
    /// Whether outputs are split rather than stored.
    pub split: bool,
}

impl Division {
    /// The slices of an operand of which the factor indexes `dim`.
    pub fn apply(&self, dim: Option<usize>, shape: &[usize]) -> Option<Partition> {
        dim.map(|dim| self.turns.scaled(dim, shape[dim]))
    }

    pub fn placement(&self, partition: Partition) -> Placement {
        if self.split {
            Placement::Split(partition)
        } else {
            Placement::Stored(partition)
        }
    }

    /// Elements that members would receive.
    fn cost(&self, inputs: &[&Value], outputs: &[&[usize]]) -> usize {
        let members = self.turns.members();
        let working = self.turns.ranges().filter(|own| !own.is_empty()).count();
        let elements = |shape: &[usize]| shape.iter().product::<usize>();

        let fetched = inputs.iter().zip(&self.factor.inputs).map(|(input, dim)| {
            let size = elements(&input.shape);
            let wanted = self.apply(*dim, &input.shape);
            match (input.placement().partition(), wanted) {
                (None, _) => 0,
                (Some(_), None) => size * working - size * working / members,
                (Some(held), Some(wanted)) if held.dim() == wanted.dim() => {
                    let pairs = held.ranges().zip(wanted.ranges());
                    let kept = pairs.filter_map(|(held, wanted)| overlap(&wanted, &held));
                    size - size / held.len() * kept.map(|rows| rows.len()).sum::<usize>()
                }
                (Some(_), Some(_)) => size - size / members,
            }
        });
        let reduced = (outputs.iter().zip(&self.factor.outputs))
            .filter(|(_, dim)| dim.is_none())
            .map(|(shape, _)| elements(shape) * (working - 1));
        fetched.chain(reduced).sum()
    }
}

/// `None` if every member is to run the whole op.
pub(super) fn choose(
    call: &BoundRule,
    factors: &[Factor],
    inputs: &[&Value],
    outputs: &[&[usize]],
    members: usize,
) -> Option<Division> {
    let is_split = |input: &&Value| matches!(input.placement(), Placement::Split(_));
    let is_sliced = |input: &&Value| input.placement().partition().is_some();
    let split = inputs.iter().any(is_split);

    let evenly = |factor: &Factor, split: bool| Division {
        factor: factor.clone(),
        turns: Partition::even(0, factor.len, members),
        split,
    };
    // The divisions that leave one of the chosen inputs where it is.
    let following = |chosen: &dyn Fn(&&Value) -> bool| {
        let mut divisions = Vec::new();
        for (index, input) in inputs.iter().enumerate().filter(|(_, input)| chosen(input)) {
            let held = input.placement().partition().expect("it is sliced");
            let factor = factors.iter().find(|f| f.inputs[index] == Some(held.dim()));
            divisions.extend(factor.map(|factor| Division {
                factor: factor.clone(),
                turns: held.scaled(0, factor.len),
                split,
            }));
        }
        divisions
    };
    let cheapest = |divisions: Vec<Division>| {
        let cost = |division: &Division| division.cost(inputs, outputs);
        divisions.into_iter().min_by_key(cost)
    };
    let cheapest_of_all = || {
        let mut divisions = following(&is_sliced);
        divisions.extend(factors.iter().map(|factor| evenly(factor, split)));
        cheapest(divisions)
    };
    let sums_nothing = |factor: &&Factor| factor.outputs.iter().all(Option::is_some);
    let mut passing = factors.iter().filter(sums_nothing);

    if matches!(call.rule, Rule::Head(..)) && inputs.iter().any(is_sliced) {
        // The weight's gradient is stored, and whatever follows the batch is split.
        cheapest_of_all().map(|division| Division {
            split: division.factor.inputs[1].is_none(),
            ..division
        })
    } else if split {
        // Work follows the batch even where moving the batch to the weights would be cheaper:
        // activations then stay put for the whole pass.
        cheapest(following(&is_split)).or_else(cheapest_of_all)
    } else if inputs.iter().any(is_sliced) {
        // An unsplit batch that meets a stored weight is split for free.
        let spares_weights = |factor: &&Factor| {
            let mut indexed = inputs.iter().zip(&factor.inputs);
            call.applies_weight() && indexed.all(|(input, dim)| dim.is_none() || !is_sliced(input))
        };
        let free = passing.find(spares_weights);
        free.map(|factor| evenly(factor, true))
            .or_else(cheapest_of_all)
    } else if call.applies_weight() {
        // This may be a weight's gradient, which no member is to hold whole.
        let at_rest = Placement::at_rest(outputs[0], members);
        at_rest.partition().and_then(|at_rest| {
            let factor = passing.min_by_key(|factor| factor.outputs[0] != Some(at_rest.dim()));
            factor.map(|factor| evenly(factor, false))
        })
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use burn_backend::DType;

    use super::*;
    use crate::{
        plan::tests::{split, stored},
        program::Layout,
        rules::MATMUL,
    };

    /// The output's placement on three members, or `None` for partial results.
    fn outcome(rule: Rule, inputs: &[(&[usize], Placement)], out: &[usize]) -> Option<Placement> {
        let call = BoundRule::new("test", rule);
        let shapes: Vec<_> = inputs.iter().map(|(shape, _)| *shape).collect();
        let value = |(shape, placement): &(&[usize], Placement)| Value {
            shape: shape.to_vec().into(),
            dtype: DType::F32,
            layout: Layout::Placed(placement.clone()),
        };
        let values: Vec<_> = inputs.iter().map(value).collect();
        let operands: Vec<_> = values.iter().collect();
        match choose(&call, &call.factors(&shapes, &[out]), &operands, &[out], 3) {
            None => Some(Placement::Replicated),
            Some(division) => {
                let partition = division.apply(division.factor.outputs[0], out)?;
                Some(division.placement(partition))
            }
        }
    }

    #[test]
    fn a_split_batch_beats_a_stored_weight() {
        let batch = (&[5, 90][..], split(0, [2, 2, 1]));
        let weight = (&[90, 80][..], stored(0, [30, 30, 30]));
        let placement = outcome(MATMUL, &[batch, weight], &[5, 80]);
        assert_eq!(placement, Some(split(0, [2, 2, 1])));
    }

    #[test]
    fn a_forgotten_split_is_made_for_free() {
        let batch = (&[1, 7, 90][..], Placement::Replicated);
        let weight = (&[1, 90, 80][..], stored(1, [30, 30, 30]));
        let placement = outcome(MATMUL, &[batch, weight], &[1, 7, 80]);
        assert_eq!(placement, Some(split(1, [3, 2, 2])));
    }

    #[test]
    fn a_weight_gradient_sums_over_the_split() {
        let input = (&[90, 5][..], split(1, [2, 2, 1]));
        let grad = (&[5, 80][..], split(0, [2, 2, 1]));
        assert_eq!(outcome(MATMUL, &[input, grad], &[90, 80]), None);
    }

    #[test]
    fn stored_with_replicated_stays_stored() {
        let weight = (&[4, 9][..], stored(1, [5, 0, 4]));
        let scale = (&[1, 1][..], Placement::Replicated);
        let placement = outcome(Rule::Pointwise, &[scale, weight], &[4, 9]);
        assert_eq!(placement, Some(stored(1, [5, 0, 4])));
    }

    #[test]
    fn flattening_and_unflattening_keep_uneven_rows() {
        let rows = (&[5, 7, 2][..], split(0, [2, 2, 1]));
        let flat = split(0, [14, 14, 7]);
        let flattened = outcome(Rule::Reshape, &[rows], &[35, 2]);
        assert_eq!(flattened, Some(flat.clone()));
        let back = outcome(Rule::Reshape, &[(&[35, 2], flat)], &[5, 7, 2]);
        assert_eq!(back, Some(split(0, [2, 2, 1])));
    }

    #[test]
    fn a_misaligned_reshape_moves_to_the_nearest_rows() {
        let flat = (&[35][..], split(0, [12, 12, 11]));
        let placement = outcome(Rule::Reshape, &[flat], &[5, 7]);
        assert_eq!(placement, Some(split(0, [2, 1, 2])));
    }
}
