//! The bytes that a step adds to each member while it runs, at most. A memory limit leaves room for them.

use burn_backend::DType;
use burn_shard_kernels::{Kernel, MemberBackend};

use super::{Pending, promise::Slot};
use crate::{
    program::{Action, Collective, Value, Work},
    region::Region,
    tensor::{Content, Recipe},
};

/// A recipe's last op holds its inputs beside its result.
const RECIPE_COPIES: u64 = 3;
/// So does a join, with parts that were made for it.
const JOINED_COPIES: u64 = 2;

impl<B: MemberBackend> Pending<B> {
    pub(super) fn growth_of_run(&self, inputs: &[Slot<B>], member: usize) -> u64 {
        let made: u64 = self
            .output_values()
            .map(|v| allocated::<B>(v, member))
            .sum();
        let operands = self.input_values().zip(inputs);
        let arriving = operands.filter(|(_, slot)| matches!(slot, Slot::Arriving(_)));
        let arriving: u64 = arriving
            .map(|(value, _)| allocated::<B>(value, member))
            .sum();
        match &self.instruction().action {
            Action::Compute(_) if self.adamw_step().is_some() => {
                let is_overwritten = |input: usize| match &inputs[input] {
                    Slot::Held(Content::Parked(shards)) => {
                        shards[member].as_ref().is_none_or(|s| s.is_writable())
                    }
                    _ => false,
                };
                let copied = [0, 2, 3].into_iter().filter(|i| !is_overwritten(*i));
                made / 3 * copied.count() as u64
            }
            Action::Compute(Work::ByRow(_)) => RECIPE_COPIES * made + JOINED_COPIES * arriving,
            Action::Compute(_) => made + JOINED_COPIES * arriving + self.expanded_bytes(),
            Action::Build if self.is_made_directly(&inputs[0], member) => made,
            Action::Build => RECIPE_COPIES * made,
            Action::Cut | Action::Round => made,
            Action::Draw | Action::Blank | Action::Defer { .. } => 0,
            Action::Keep | Action::CheckIds { .. } => 0,
            Action::Collective(_) => unreachable!("a collective is started and finished"),
        }
    }

    /// A weight in four bits is expanded whole for its product.
    fn expanded_bytes(&self) -> u64 {
        match self.job.kernel() {
            Some(Kernel::Nf4Product(product)) => B::allocated_bytes(&product.shape, DType::F32),
            _ => 0,
        }
    }

    /// Whether a recipe gives the member's region without other tensors on the way.
    fn is_made_directly(&self, recipe: &Slot<B>, member: usize) -> bool {
        let is_op =
            matches!(recipe, Slot::Held(Content::Recipe(r)) if matches!(**r, Recipe::Op { .. }));
        let mut regions = self.output_values().map(|v| v.layout.region(member));
        !is_op && !regions.any(|region| matches!(region, Some(Region::Span(_))))
    }

    /// On the CPU a sum is made when it starts. A GPU gets a buffer for what it receives.
    pub(super) fn growth_of_start(&self, member: usize, members: usize) -> u64 {
        let output = self.collective_output();
        let whole = B::allocated_bytes(&output.shape, output.dtype);
        match (B::SYNCHRONOUS, self.collective()) {
            (true, collective) if collective.reduces() => assembled::<B>(output, member),
            (true, _) => 0,
            (false, Collective::AllReduce(_)) => whole * members as u64,
            (false, Collective::ReduceScatter(_)) if output.bytes() <= crate::comm::SMALL_BYTES => {
                whole * members as u64
            }
            // Uneven slices are padded to the longest.
            (false, _) => 2 * whole,
        }
    }

    pub(super) fn growth_of_finish(&self, member: usize) -> u64 {
        if B::SYNCHRONOUS && self.collective().reduces() {
            return 0;
        }
        assembled::<B>(self.collective_output(), member)
    }

    fn collective_output(&self) -> &Value {
        &self.job.program.values[self.instruction().outputs[0]]
    }
}

/// The size of a member's region in its memory.
pub(super) fn allocated<B: MemberBackend>(value: &Value, member: usize) -> u64 {
    let size = |region: Region| B::allocated_bytes(&region.shape(&value.shape), value.dtype);
    value.layout.region(member).map_or(0, size)
}

/// A value in rows may be joined from a sum or a join for each.
fn assembled<B: MemberBackend>(value: &Value, member: usize) -> u64 {
    let is_weight = matches!(value.layout.region(member), Some(Region::Slice(..)));
    let copies = if is_weight && value.layout.is_state() {
        1
    } else {
        JOINED_COPIES
    };
    copies * allocated::<B>(value, member)
}
