//! Carries out a plan: fetches each member's operands, runs the op, and combines partial results.

use std::ops::Range;

use burn_backend::Shape;
use burn_ir::{OperationIr, TensorIr};
use burn_shard_kernels::{Kernel, MemberBackend};

use crate::{
    Partition, Placement,
    member::{Member, Members, Shard},
    placement::Region,
    plan::{Division, Plan},
    rules::{Call, Combine, Rule},
    tensor::{Content, MeshTensor, regions},
};

/// Where a member gets one operand.
enum Source<B: MemberBackend> {
    /// It has it. The shard is moved, so that the op may work in place.
    Own(Shard<B>),
    Fetch(Region),
    Zeros,
}

pub(crate) fn execute<B: MemberBackend>(
    op: &OperationIr,
    plan: &Plan,
    call: &Call,
    mut inputs: Vec<MeshTensor<B>>,
    members: &Members<B>,
) -> Vec<MeshTensor<B>> {
    let division = match plan {
        Plan::Whole => None,
        Plan::Divided(division) => Some(division),
    };
    let outputs: Vec<(&TensorIr, Option<Partition>)> = (op.outputs().enumerate())
        .map(|(index, ir)| {
            let partition = division.and_then(|d| d.apply(d.factor.outputs[index], &ir.shape));
            (ir, partition)
        })
        .collect();
    let jobs = sources(&mut inputs, division, members.count());

    let fetch = |member: &Member<B>, sources: Option<Vec<Source<B>>>| {
        let operands = sources?.into_iter().zip(&inputs);
        let operands = operands.map(|(source, input)| match source {
            Source::Own(shard) => shard,
            Source::Fetch(region) => input.fetch(member, &region),
            Source::Zeros => member.blank(input.shape.clone(), input.dtype),
        });
        Some(operands.collect())
    };
    let run = |member: &Member<B>, operands: Option<Vec<Shard<B>>>| {
        let operands = operands?;
        let shapes = outputs.iter().map(|(ir, partition)| {
            let region = partition.as_ref().and_then(|p| p.region(member.index));
            Shape::from(region.unwrap_or(Region::Whole).shape(&ir.shape))
        });
        let shapes: Vec<_> = shapes.collect();
        let kernel = division.and_then(|division| localized_kernel(op, division, member.index));
        let results = member.run(kernel.as_ref().unwrap_or(op), operands, &shapes);
        Some(results.into_iter())
    };
    let sizes = op.nodes().into_iter().map(|ir| ir.shape.num_elements());
    let mut results = members.fetch_and_run(jobs, sizes.max().unwrap_or(0), fetch, run);

    // An activation's gradient goes where the activation is. A contraction's sum is a weight's.
    let homes: Vec<_> = (inputs.into_iter())
        .filter(|input| matches!(input.placement, Placement::Split(_)))
        .filter(|_| !matches!(call.rule, Rule::Contraction(_)))
        .map(|input| (input.shape, input.placement))
        .collect();

    let assemble = |(index, (ir, partition)): (usize, (&TensorIr, Option<Partition>))| {
        let shards: Vec<_> = results.iter_mut().map(|own| own.as_mut()?.next()).collect();
        let (placement, shards) = match (division, partition) {
            (None, _) => (Placement::Replicated, shards),
            (Some(division), Some(partition)) => (division.placement(partition), shards),
            (Some(division), None) => {
                let home = homes.iter().find(|(shape, _)| *shape == ir.shape);
                let placement = match home {
                    Some((_, placement)) => placement.clone(),
                    None => Placement::at_rest(&ir.shape, members.count()),
                };
                let share = |turns: Range<usize>| turns.len() as f64 / division.factor.len as f64;
                let shares = division.turns.ranges().map(share);
                let partials = shards
                    .into_iter()
                    .zip(shares)
                    .map(|(s, share)| Some((s?, share)));
                let combine = call.combine(index);
                let shards = reduce(partials.collect(), &ir.shape, &placement, combine, members);
                (placement, shards)
            }
        };
        MeshTensor {
            shape: ir.shape.clone(),
            dtype: ir.dtype,
            placement,
            content: Content::Shards(shards),
        }
    };
    outputs.into_iter().enumerate().map(assemble).collect()
}

/// A kernel's op with the offsets of one member's slices.
fn localized_kernel(op: &OperationIr, division: &Division, member: usize) -> Option<OperationIr> {
    let OperationIr::Custom(custom) = op else {
        return None;
    };
    let mut kernel = Kernel::from_ir(custom)?;
    for (index, input) in custom.inputs.iter().enumerate() {
        if let Some(slices) = division.apply(division.factor.inputs[index], &input.shape) {
            kernel = kernel.within(index, &input.shape, slices.dim(), slices.range(member));
        }
    }
    let mut custom = custom.clone();
    custom.scalars = kernel.encode().1;
    Some(OperationIr::Custom(custom))
}

/// The sources of each member's operands, or `None` for a member with no turns.
fn sources<B: MemberBackend>(
    inputs: &mut [MeshTensor<B>],
    division: Option<&Division>,
    members: usize,
) -> Vec<Option<Vec<Source<B>>>> {
    let turns = regions(division.map(|division| &division.turns), members);
    let mut jobs: Vec<_> = turns
        .iter()
        .map(|t| t.as_ref().map(|_| Vec::new()))
        .collect();

    for (index, input) in inputs.iter_mut().enumerate() {
        let wanted = division.and_then(|d| d.apply(d.factor.inputs[index], &input.shape));
        let mut own = input.take_shards(wanted.as_ref()).into_iter().flatten();
        for (job, region) in jobs.iter_mut().zip(regions(wanted.as_ref(), members)) {
            let own = own.next().flatten();
            if let (Some(job), Some(region)) = (job, region) {
                job.push(own.map_or(Source::Fetch(region), Source::Own));
            }
        }
    }
    if division.is_some_and(|division| division.factor.first_input_is_addend) {
        for job in jobs.iter_mut().flatten().skip(1) {
            job[0] = Source::Zeros;
        }
    }
    jobs
}

/// Combines partial results at once, so that no member keeps a whole gradient: a reduce-scatter into
/// slices, or an all-reduce. Each partial result comes with its share of the reduced length.
pub(crate) fn reduce<B: MemberBackend>(
    partials: Vec<Option<(Shard<B>, f64)>>,
    shape: &Shape,
    placement: &Placement,
    combine: Combine,
    members: &Members<B>,
) -> Vec<Option<Shard<B>>> {
    if members.count() == 1 {
        return partials
            .into_iter()
            .map(|partial| Some(partial?.0))
            .collect();
    }
    let regions = regions(placement.partition(), members.count());
    members.each(regions, shape.num_elements(), |member, region| {
        let region = region?;
        let parts = partials.iter().flatten();
        let parts = parts.map(|(partial, share)| (partial.within(&region), *share));
        Some(member.reduce(parts.collect(), combine))
    })
}
