//! The room that each step of a window needs on each member.

use burn_backend::DType;
use burn_shard_kernels::MemberBackend;

use super::{Pending, promise::Slot};
use crate::{
    growth::{Growth, RECIPE_COPIES},
    layout::Region,
    member::Members,
    program::Action,
    store::Parked,
    tensor::{Content, Recipe},
};

/// Calls `bytes` with each member's [`Growth`], and returns the results in member order.
pub(super) fn on_each<B: MemberBackend>(
    members: &Members<B>,
    bytes: impl Fn(Growth) -> u64,
) -> Vec<u64> {
    let growth = |member| Growth {
        member,
        members: members.count(),
        on_cpu: B::SYNCHRONOUS,
        allocated_bytes: B::allocated_bytes,
    };
    (0..members.count()).map(growth).map(bytes).collect()
}

impl<B: MemberBackend> Pending<B> {
    pub(super) fn growth_of_run(&self, inputs: &[Slot<B>], growth: Growth) -> u64 {
        let made = growth.regions(self.output_values());
        match &self.instruction().action {
            Action::Compute(_) if self.optimizer().is_some() => {
                let is_overwritten = |input: usize| {
                    let shard = inputs[input].parked().map(|shards| &shards[growth.member]);
                    shard.is_some_and(|shard| shard.as_ref().is_none_or(Parked::is_writable))
                };
                // Each input but the gradient becomes an output.
                let outputs = [0].into_iter().chain(2..).zip(self.output_values());
                let copied = outputs.filter(|(input, _)| !is_overwritten(*input));
                growth.regions(copied.map(|(_, value)| value))
            }
            Action::Compute(work) => {
                let operands = self.input_values().zip(inputs);
                let arriving = operands.filter(|(_, slot)| matches!(slot, Slot::Arriving(_)));
                let arriving = growth.regions(arriving.map(|(value, _)| value));
                let scratch = self.job.kernel().and_then(|kernel| kernel.scratch());
                let scratch = scratch.map_or(0, |shape| B::allocated_bytes(&shape, DType::F32));
                Growth::of_work(work, made, arriving) + scratch
            }
            Action::Build if self.is_made_directly(&inputs[0], growth.member) => made,
            Action::Build => RECIPE_COPIES * made,
            Action::Cut | Action::Round => made,
            Action::Draw | Action::Blank | Action::Defer { .. } => 0,
            Action::Keep | Action::CheckIds { .. } => 0,
            Action::Collective(_) => unreachable!("a collective is started and finished"),
        }
    }

    /// Whether a recipe gives the member's region without other tensors on the way.
    fn is_made_directly(&self, recipe: &Slot<B>, member: usize) -> bool {
        let is_op =
            matches!(recipe, Slot::Held(Content::Recipe(r)) if matches!(**r, Recipe::Op { .. }));
        let mut regions = self.output_values().map(|v| v.layout.region(member));
        !is_op && !regions.any(|region| matches!(region, Some(Region::Span(_))))
    }
}
