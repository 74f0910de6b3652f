//! From an op's signature to its program.

use burn_backend::{DType, Shape};

use super::{
    builder::Builder,
    division::{self, Division},
    embedding, home,
    signature::{OpKind, Output, Signature},
    spans, windows,
};
use crate::{
    layout::{Placement, Region},
    program::{Action, Layout, Program, Value, ValueId, Work},
    rules::Rule,
    wide,
};

/// The most ops in a recipe. Each use repeats them all, and a loop must not grow one for ever.
const MAX_STEPS: usize = 16;

pub(super) fn plan(signature: &Signature, members: usize) -> Program {
    let mut builder = Builder::new(signature, members);
    let inputs: Vec<_> = (0..signature.inputs.len())
        .map(|index| as_taken(&mut builder, index))
        .collect();
    let outputs = match signature.call.rule {
        Rule::Refused(_) => unreachable!("a refused op is not planned"),
        Rule::Random => {
            let output = signature.outputs[0].placed(Placement::Deferred);
            vec![builder.push(Action::Draw, &[], output)]
        }
        Rule::Update => update(&mut builder, inputs),
        _ => ordinary(&mut builder, inputs),
    };
    builder.finish(outputs)
}

/// An input as the op takes it: in the dtype that it declares, or not at all.
fn as_taken(builder: &mut Builder<'_>, index: usize) -> ValueId {
    let Signature { call, kind, .. } = builder.signature;
    let input = &builder.signature.inputs[index];
    let declared = Value {
        dtype: input.declared,
        ..builder[index].clone()
    };
    if call.ignores_values_of(index) {
        let layout = Layout::Placed(Placement::Deferred);
        builder.push(Action::Blank, &[], Value { layout, ..declared })
    } else if wide::is_wider(input.dtype, input.declared) && *kind != OpKind::CastToF32 {
        builder.push(Action::Round, &[index], declared)
    } else {
        index
    }
}

/// An optimizer's step runs where its state is, and the weight then returns to where it was.
fn update(builder: &mut Builder<'_>, inputs: Vec<ValueId>) -> Vec<ValueId> {
    let weight = &builder[inputs[0]];
    let at_rest = Placement::at_rest(&weight.shape, builder.members);
    let (home, state) = match weight.placement().clone() {
        Placement::Deferred => (at_rest.clone(), at_rest),
        Placement::Replicated => (Placement::Replicated, at_rest),
        sliced => (sliced.clone(), sliced),
    };
    let place = |input| builder.place(input, state.clone());
    let inputs: Vec<_> = inputs.into_iter().map(place).collect();
    let mut outputs = divide(builder, &inputs, &builder.signature.outputs);
    outputs[0] = builder.place(outputs[0], home);
    outputs
}

fn ordinary(builder: &mut Builder<'_>, mut inputs: Vec<ValueId>) -> Vec<ValueId> {
    let mut outputs = builder.signature.outputs.clone();
    if makes_a_narrow_gradient(builder.signature) {
        outputs[0].dtype = DType::F32;
    }
    if windows::fills_a_row(builder, &inputs) {
        let at_rest = Placement::at_rest(&builder[inputs[0]].shape, builder.members);
        inputs[0] = builder.place(inputs[0], at_rest);
    }
    if let Some(ids) = spans::position_of_ids(builder.signature) {
        inputs[ids] = spans::place_ids(builder, inputs[ids]);
    }
    let is_matrix = |id: &ValueId| Placement::is_matrix(&builder[*id].shape);
    let from_matrix = builder.signature.call.rule != Rule::Reshape && inputs.iter().any(is_matrix);
    let mut outputs = divide(builder, &inputs, &outputs);
    // A vector that is made from a stored matrix, such as one token's activations, is replicated like
    // any other: most ops could not divide it.
    for output in &mut outputs {
        let value = &builder[*output];
        let is_stored = matches!(value.placement(), Placement::Stored(_));
        if from_matrix && is_stored && !Placement::is_matrix(&value.shape) {
            *output = builder.place(*output, Placement::Replicated);
        }
    }
    outputs
}

/// Whether the op makes a weight's gradient in half precision, which is better [kept wide](wide). A
/// product counts as one if it sums over a split batch.
fn makes_a_narrow_gradient(signature: &Signature) -> bool {
    let output = &signature.outputs[0];
    let is_split_on = |input: usize, dim| match &signature.inputs[input].placement {
        Placement::Split(slices) => slices.dim() == dim,
        _ => false,
    };
    match signature.kind {
        OpKind::EmbeddingGradient => wide::is_half(output.dtype),
        OpKind::WideProduct => {
            let is_matrix = output.shape.num_dims() == 2 && Placement::is_matrix(&output.shape);
            is_matrix && is_split_on(0, 1) && is_split_on(1, 0)
        }
        _ => false,
    }
}

/// Defers the op, or shares it among the members, or else has each run all of it.
fn divide(builder: &mut Builder<'_>, inputs: &[ValueId], outputs: &[Output]) -> Vec<ValueId> {
    let call = &builder.signature.call;
    let from: Vec<_> = inputs.iter().map(|id| &builder[*id].shape[..]).collect();
    let to: Vec<_> = outputs.iter().map(|output| &output.shape[..]).collect();
    let factors = call.factors(&from, &to);

    if let Some(steps) = steps_if_deferred(builder, inputs, &outputs[0].shape) {
        let output = outputs[0].placed(Placement::Deferred);
        builder.program.steps = steps;
        return vec![builder.push(Action::Defer { factors }, inputs, output)];
    }
    if let Some(output) = embedding::plan(builder, inputs, &outputs[0]) {
        return vec![output];
    }
    if let Some(outputs) = spans::plan(builder, &factors, inputs, outputs) {
        return outputs;
    }
    let inputs = &spans::regroup(builder, inputs);
    let operands: Vec<_> = builder.program.values_of(inputs).collect();
    if let Some(division) = division::choose(call, &factors, &operands, &to, builder.members) {
        return divided(builder, &division, inputs, outputs);
    }
    let elements = outputs[0].shape.num_elements();
    if elements > 0 && inputs.iter().any(|id| builder.is_spread(*id)) {
        if call.rule == Rule::Reshape {
            // Shapes such as `[3, 4]` and `[4, 3]` share no factor, but each shares one with `[12]`.
            let flat = Output {
                shape: Shape::new([elements]),
                dtype: outputs[0].dtype,
            };
            let flat = divide(builder, inputs, &[flat]);
            return divide(builder, &flat, outputs);
        }
        if let Some(output) = windows::plan(builder, inputs, &outputs[0]) {
            return vec![output];
        }
        builder.program.falls_back = true;
    }
    let whole = |id: &ValueId| builder.fetch(*id, |_| Some(Region::Whole));
    let operands: Vec<_> = inputs.iter().map(whole).collect();
    let outputs = outputs.iter().map(|out| out.placed(Placement::Replicated));
    let action = Action::Compute(Work::Op);
    builder.program.push(action, &operands, outputs.collect())
}

/// The size of the op's recipe, if it is better deferred than run.
fn steps_if_deferred(builder: &Builder<'_>, inputs: &[ValueId], output: &Shape) -> Option<usize> {
    let Signature { call, kind, .. } = builder.signature;
    let values = || builder.program.values_of(inputs);
    let is_cheap = matches!(call.rule, Rule::Pointwise | Rule::Permute | Rule::Reshape)
        && !matches!(kind, OpKind::Kernel { .. });
    let is_sliced = values().any(|input| input.placement().partition().is_some());
    let saves_memory = values().any(|input| *input.placement() == Placement::Deferred)
        || values().all(|input| input.shape.num_elements() < output.num_elements());

    let earlier = builder.signature.inputs.iter().map(|input| input.steps);
    let steps = 1 + earlier.sum::<usize>();
    (is_cheap && saves_memory && !is_sliced && steps <= MAX_STEPS).then_some(steps)
}

/// Each member takes its turns of the division's loop.
fn divided(
    builder: &mut Builder<'_>,
    division: &Division,
    inputs: &[ValueId],
    outputs: &[Output],
) -> Vec<ValueId> {
    let Division { factor, turns, .. } = division;
    let first_to_work = turns.ranges().position(|turns| !turns.is_empty());
    let mut operands = Vec::new();
    for (index, id) in inputs.iter().enumerate() {
        let slices = division.apply(factor.inputs[index], &builder[*id].shape);
        let counts_once = index == 0 && factor.first_input_is_addend;
        operands.push(builder.fetch(*id, |member| match &slices {
            Some(slices) => slices.region(member),
            None if counts_once && Some(member) != first_to_work => None,
            None => turns.region(member).map(|_| Region::Whole),
        }));
    }
    let results = outputs.iter().zip(&factor.outputs).map(|(output, dim)| {
        match division.apply(*dim, &output.shape) {
            Some(slices) => output.placed(division.placement(slices)),
            None => output.in_layout(Layout::Partial(turns.clone())),
        }
    });
    let action = Action::Compute(Work::Op);
    let mut results = builder.program.push(action, &operands, results.collect());
    for (index, result) in results.iter_mut().enumerate() {
        if factor.outputs[index].is_none() {
            let combine = builder.signature.call.combine(index);
            let home = home::of_sum(builder, inputs, &outputs[index].shape);
            *result = builder.reduce(*result, combine, home);
        }
    }
    results
}
