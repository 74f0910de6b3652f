//! Slicing, assigning and joining along the very dimension that is cut among the members.
//!
//! There the input's index and the output's differ by an offset, so the dimension is no factor. These
//! ops still need not gather: each member fetches the rows that its part of the output is made of.

use std::ops::Range;

use burn_backend::Slice;
use burn_ir::{BaseOperationIr, OperationIr};
use burn_shard_kernels::MemberBackend;

use crate::{
    Partition, Placement,
    member::{Member, Members, Shard},
    placement::{Region, overlap},
    tensor::{Content, MeshTensor, regions},
};

/// Runs the op if it is one of these, with a step of 1 along the cut dimension.
pub(crate) fn execute<B: MemberBackend>(
    op: &OperationIr,
    inputs: &[MeshTensor<B>],
    members: &Members<B>,
) -> Option<MeshTensor<B>> {
    let (OperationIr::BaseFloat(base) | OperationIr::BaseInt(base) | OperationIr::BaseBool(base)) =
        op
    else {
        return None;
    };
    let leader = inputs.iter().find(|input| input.is_spread())?;
    let (dim, window) = match base {
        BaseOperationIr::Cat(cat) => (cat.dim, 0..0),
        BaseOperationIr::Slice(slice) => window(&slice.ranges, leader, &inputs[0])?,
        BaseOperationIr::SliceAssign(assign) => window(&assign.ranges, leader, &inputs[0])?,
        _ => return None,
    };
    let out = op.outputs().next()?;

    let part = |member: &Member<B>, region: Region| -> Shard<B> {
        let Region::Slice(_, wanted) = &region else {
            unreachable!("the output is in slices");
        };
        let fetch = |input: &MeshTensor<B>, rows| input.fetch(member, &Region::Slice(dim, rows));
        let run = |op: &OperationIr, operands| {
            let shape = region.shape(&out.shape).into();
            member.run(op, operands, &[shape]).remove(0)
        };
        match base {
            BaseOperationIr::Slice(_) => {
                let rows = window.start + wanted.start..window.start + wanted.end;
                run(op, vec![fetch(&inputs[0], rows)])
            }
            BaseOperationIr::SliceAssign(_) => {
                let target = fetch(&inputs[0], wanted.clone());
                let Some(rows) = overlap(wanted, &window) else {
                    return target;
                };
                let local = overlap(&window, wanted).expect("overlapping is mutual");
                run(
                    &assigning(op, dim, local, wanted.len()),
                    vec![target, fetch(&inputs[1], rows)],
                )
            }
            _ => {
                let mut end = 0;
                let pieces = inputs.iter().filter_map(|input| {
                    end += input.shape[dim];
                    Some(fetch(
                        input,
                        overlap(wanted, &(end - input.shape[dim]..end))?,
                    ))
                });
                member.gather(pieces.collect(), dim)
            }
        }
    };
    let partition = Partition::even(dim, out.shape[dim], members.count());
    let regions = regions(Some(&partition), members.count());
    let shards = members.each(regions, out.shape.num_elements(), |member, region| {
        Some(part(member, region?))
    });
    Some(MeshTensor {
        shape: out.shape.clone(),
        dtype: out.dtype,
        placement: match leader.placement {
            Placement::Split(_) => Placement::Split(partition),
            _ => Placement::Stored(partition),
        },
        content: Content::Shards(shards),
    })
}

/// The dimension on which `leader` is cut, and the rows of `target` that the slices take there.
fn window<B: MemberBackend>(
    slices: &[Slice],
    leader: &MeshTensor<B>,
    target: &MeshTensor<B>,
) -> Option<(usize, Range<usize>)> {
    let dim = leader.placement.partition()?.dim();
    let (rows, step) = slices.get(dim)?.to_range_and_step(target.shape[dim]);
    (step == 1 && !rows.is_empty()).then_some((dim, rows))
}

/// The assignment, to `rows` of a target that is `len` long on `dim`.
fn assigning(op: &OperationIr, dim: usize, rows: Range<usize>, len: usize) -> OperationIr {
    let mut op = op.clone();
    if let OperationIr::BaseFloat(BaseOperationIr::SliceAssign(assign))
    | OperationIr::BaseInt(BaseOperationIr::SliceAssign(assign))
    | OperationIr::BaseBool(BaseOperationIr::SliceAssign(assign)) = &mut op
    {
        assign.ranges[dim] = rows.into();
        assign.tensor.shape[dim] = len;
    }
    op
}

/// Whether the op writes a vector into a matrix that is not built yet. That is the gradient of one
/// row of a weight, which is to be stored although nothing that makes it is in slices.
pub(crate) fn fills_a_row<B: MemberBackend>(op: &OperationIr, inputs: &[MeshTensor<B>]) -> bool {
    let OperationIr::BaseFloat(BaseOperationIr::SliceAssign(assign)) = op else {
        return false;
    };
    let is_unbuilt_matrix =
        |x: &MeshTensor<B>| x.placement == Placement::Deferred && Placement::is_matrix(&x.shape);
    is_unbuilt_matrix(&inputs[0])
        && !inputs[1].is_spread()
        && !Placement::is_matrix(&inputs[1].shape)
        && assign.ranges.iter().all(|slice| slice.step == 1)
}
