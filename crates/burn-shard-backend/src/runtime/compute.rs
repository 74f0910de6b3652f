//! The instructions in which each member works on its own regions.

use std::{
    mem,
    ops::Range,
    time::{Duration, Instant},
};

use burn_backend::Shape;
use burn_ir::{BaseOperationIr, FloatOperationIr, OperationIr};
use burn_shard_kernels::{InputSlice, MemberBackend};

use super::{embedding::Tokens, execution::Execution, promise::Slot};
use crate::{
    comm::Arrived,
    layout::{Placement, Region, overlap},
    member::{Member, Shard},
    observe::Activity,
    program::{Layout, Value, Work},
    wide,
};

/// A member's region of each input, if it has one.
type Operands<B> = Vec<Option<Shard<B>>>;

impl<B: MemberBackend> Execution<'_, B> {
    pub fn compute(&self, work: &Work, inputs: Vec<Slot<B>>) -> Vec<Slot<B>> {
        // Shards that a member holds are moved to it, so that the op may work in place.
        let mut held = vec![vec![None; inputs.len()]; self.members.count()];
        let mut arriving = Vec::new();
        for (index, input) in inputs.into_iter().enumerate() {
            if let Slot::Arriving(transfer) = input {
                arriving.push((index, transfer));
                continue;
            }
            for (operands, shard) in held.iter_mut().zip(input.into_shards()) {
                operands[index] = shard;
            }
        }
        let work_of = |member: &Member<B>, mut operands: Operands<B>, gathering: &mut Duration| {
            if self.output(0).layout.region(member.index).is_none() {
                return Vec::new();
            }
            for (index, transfer) in &arriving {
                let arrived = self.gather(gathering, || transfer.arrive(member));
                if let (Work::Op, [Some(lhs), _], 1, Some(Arrived::Slices(slices, dim))) =
                    (work, &operands[..], index, &arrived)
                    && let OperationIr::Float(_, FloatOperationIr::Matmul(_)) = self.job.op()
                    && let Some(product) = member.multiply(lhs, slices, *dim, self.output(0).dtype)
                {
                    return vec![product];
                }
                operands[*index] = self.gather(gathering, || arrived.map(|own| own.join(member)));
            }
            self.work(work, member, operands)
        };
        let run = |member: &Member<B>, operands| {
            let mut gathering = Duration::ZERO;
            let profiler = self.members.profiler.as_ref();
            let clock = profiler.map(|own| (own, Instant::now()));
            let results = work_of(member, operands, &mut gathering);
            if let Some((profiler, start)) = clock {
                profiler.add_member(start.elapsed(), gathering);
            }
            results
        };
        let sizes = self.values().map(|value| value.shape.num_elements());
        let elements = sizes.max().unwrap_or(0);
        // Every member would then do the same work on replicas that it holds.
        let is_replica = |own: &Value| matches!(own.layout, Layout::Placed(Placement::Replicated));
        let results = if self.values().all(is_replica) && self.members.share_work_of(elements) {
            let first = &self.members.own()[0];
            let made = run(first, mem::take(&mut held[first.index]));
            self.shared(made, &held)
        } else {
            self.members.each_with(held, elements, run)
        };
        let mut results: Vec<_> = results.into_iter().map(Vec::into_iter).collect();
        let next = |_| Slot::shards(results.iter_mut().map(Iterator::next).collect());
        self.instruction.outputs.iter().map(next).collect()
    }

    /// Does a member's part of a collective, and adds its time to `total` if there is a profile.
    fn gather<R>(&self, total: &mut Duration, work: impl FnOnce() -> R) -> R {
        if self.members.profiler.is_none() {
            return work();
        }
        let _span = Activity::Collective("copy").enter();
        let start = Instant::now();
        let result = work();
        *total += start.elapsed();
        result
    }

    /// The results of this host's members, from the first one's and the others' operands.
    fn shared(&self, made: Vec<Shard<B>>, operands: &[Operands<B>]) -> Vec<Vec<Shard<B>>> {
        let mut results = vec![Vec::new(); operands.len()];
        let own = self.members.own();
        for member in &own[1..] {
            let share = |result| member.share(result, operands[member.index].iter().flatten());
            results[member.index] = made.iter().map(share).collect();
        }
        results[own[0].index] = made;
        results
    }

    /// Returns the instruction's inputs and outputs.
    fn values(&self) -> impl Iterator<Item = &Value> {
        let inputs = self.job.program.values_of(&self.instruction.inputs);
        inputs.chain(self.job.program.values_of(&self.instruction.outputs))
    }

    fn work(&self, work: &Work, member: &Member<B>, operands: Operands<B>) -> Vec<Shard<B>> {
        let pair = |operands: Operands<B>| match <[_; 2]>::try_from(operands) {
            Ok([Some(first), second]) => (first, second),
            _ => unreachable!("this work has two inputs, and a region of the first"),
        };
        let tokens = |ids: Option<Shard<B>>, table: &Value| {
            let ids = ids.expect("a member with rows has the ids");
            Tokens::new(ids, member, rows(table, member), table.shape[0])
        };
        match work {
            Work::Op => {
                let or_zeros = |(index, operand): (usize, Option<_>)| {
                    let Value { shape, dtype, .. } = self.input(index);
                    operand.unwrap_or_else(|| member.blank(shape.clone(), *dtype))
                };
                let operands = operands.into_iter().enumerate().map(or_zeros).collect();
                let slices = (0..self.instruction.inputs.len()).filter_map(|index| {
                    match self.input(index).layout.region(member.index)? {
                        Region::Slice(dim, range) => Some((index, dim, range)),
                        _ => None,
                    }
                });
                self.run_op(member, operands, slices, &self.shapes(member))
            }
            Work::ByRow(loops) => {
                self.by_row(loops, member, operands.into_iter().flatten().collect())
            }
            Work::Assign { dim, window } => match pair(operands) {
                (target, None) => vec![target],
                (target, Some(value)) => {
                    let own = rows(self.output(0), member);
                    let local = overlap(window, &own).expect("the member has rows of the value");
                    let op = assigning(self.job.op(), *dim, local, own.len());
                    member.run(&op, vec![target, value], &self.shapes(member))
                }
            },
            Work::Join { dim } => {
                vec![member.join(operands.into_iter().flatten().collect(), *dim)]
            }
            Work::LookUp => {
                let (table, ids) = pair(operands);
                vec![member.adopt(tokens(ids, self.input(0)).look_up(table))]
            }
            Work::AddUp => {
                let (grad, ids) = pair(operands);
                vec![member.adopt(tokens(ids, self.output(0)).add_up(grad))]
            }
        }
    }

    /// The shapes of a member's regions of the outputs.
    fn shapes(&self, member: &Member<B>) -> Vec<Shape> {
        let shape = |index| {
            let Value { shape, layout, .. } = self.output(index);
            let region = layout.region(member.index);
            region.expect("the member works").shape(shape).into()
        };
        (0..self.instruction.outputs.len()).map(shape).collect()
    }

    /// Runs the job's op on a member, whose results have these `shapes`. Each of the `slices` is an input,
    /// a dimension along which the member's operand is cut from it, and the operand's indices there.
    pub fn run_op(
        &self,
        member: &Member<B>,
        operands: Vec<Shard<B>>,
        slices: impl IntoIterator<Item = (usize, usize, Range<usize>)>,
        shapes: &[Shape],
    ) -> Vec<Shard<B>> {
        if let Some(mut kernel) = self.job.kernel().copied() {
            for (input, dim, range) in slices {
                let whole = &self.input(input).shape;
                kernel.narrow(&InputSlice {
                    input,
                    whole,
                    dim,
                    range,
                });
            }
            return member.run_kernel(&kernel, operands);
        }
        let op = self.job.op();
        let declared = op.outputs().next().expect("a ruled op has an output");
        if wide::is_wider(self.output(0).dtype, declared.dtype) {
            return member.run(&wide::with_result_in_f32(op), operands, shapes);
        }
        member.run(op, operands, shapes)
    }
}

/// A working member's slice of a value that is in slices.
fn rows<B: MemberBackend>(value: &Value, member: &Member<B>) -> Range<usize> {
    let slices = value.placement().partition();
    slices.expect("it is in slices").range(member.index)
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
