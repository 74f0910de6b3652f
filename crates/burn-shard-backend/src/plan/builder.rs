//! Writes a program an instruction at a time.

use std::ops::Index;

use super::signature::{Output, Signature};
use crate::{
    layout::{Placement, Region},
    program::{Action, Collective, Layout, Program, Value, ValueId},
    rules::Combine,
};

pub(super) struct Builder<'a> {
    pub signature: &'a Signature,
    pub members: usize,
    /// What has been written so far, without outputs.
    pub program: Program,
}

impl Index<ValueId> for Builder<'_> {
    type Output = Value;

    fn index(&self, id: ValueId) -> &Value {
        &self.program.values[id]
    }
}

impl Output {
    pub(super) fn in_layout(&self, layout: Layout) -> Value {
        Value {
            shape: self.shape.clone(),
            dtype: self.dtype,
            layout,
        }
    }

    pub(super) fn placed(&self, placement: Placement) -> Value {
        self.in_layout(Layout::Placed(placement))
    }
}

impl<'a> Builder<'a> {
    /// The ids of the op's inputs are their positions.
    pub fn new(signature: &'a Signature, members: usize) -> Self {
        let inputs = signature.inputs.iter().map(|input| Value {
            shape: input.shape.clone(),
            dtype: input.dtype,
            layout: Layout::Placed(input.placement.clone()),
        });
        let mut program = Program::default();
        program.values.extend(inputs);
        Self {
            signature,
            members,
            program,
        }
    }

    pub fn finish(mut self, outputs: Vec<ValueId>) -> Program {
        self.program.outputs = outputs;
        self.program
    }

    pub fn push(&mut self, action: Action, inputs: &[ValueId], output: Value) -> ValueId {
        self.program.push(action, inputs, vec![output])[0]
    }

    /// Whether running an op on the whole of a value would take a gather worth the name.
    pub fn is_spread(&self, id: ValueId) -> bool {
        self[id].placement().partition().is_some() && self[id].shape.num_elements() > 1
    }

    /// The value in another placement.
    pub fn place(&mut self, id: ValueId, placement: Placement) -> ValueId {
        if *self[id].placement() == placement {
            return id;
        }
        self.move_to(id, Layout::Placed(placement))
    }

    /// The value as an operand, of which each member reads the given region.
    pub fn fetch(&mut self, id: ValueId, region: impl Fn(usize) -> Option<Region>) -> ValueId {
        let regions: Vec<_> = (0..self.members).map(region).collect();
        let is_as_held = |(member, region): (usize, &Option<Region>)| match region {
            Some(region) => self.holds(id, member, region),
            None => self[id].layout.region(member).is_none(),
        };
        let is_built = *self[id].placement() != Placement::Deferred;
        if is_built && regions.iter().enumerate().all(is_as_held) {
            return id;
        }
        self.move_to(id, Layout::Regions(regions))
    }

    /// Partial results are combined at once, so that no member keeps a whole gradient.
    pub fn reduce(&mut self, id: ValueId, combine: Combine, placement: Placement) -> ValueId {
        let action = match placement {
            _ if self.members == 1 && !placement.is_in_spans() => Action::Keep,
            Placement::Replicated => Action::Collective(Collective::AllReduce(combine)),
            _ => Action::Collective(Collective::ReduceScatter(combine)),
        };
        let combined = self[id].in_layout(Layout::Placed(placement));
        self.push(action, &[id], combined)
    }

    fn move_to(&mut self, id: ValueId, layout: Layout) -> ValueId {
        let wanted = || (0..self.members).filter_map(|m| Some((m, layout.region(m)?)));
        let action = match self[id].placement() {
            Placement::Deferred => Action::Build,
            _ if wanted().all(|(member, region)| self.holds(id, member, &region)) => Action::Keep,
            Placement::Replicated => Action::Cut,
            _ if wanted().all(|(_, region)| region == Region::Whole) => {
                Action::Collective(Collective::AllGather)
            }
            _ => Action::Collective(Collective::Exchange),
        };
        self.push(action, &[id], self[id].in_layout(layout))
    }

    /// Whether a member's shard is exactly this region. A lone member's shard is always the whole tensor.
    fn holds(&self, id: ValueId, member: usize, region: &Region) -> bool {
        let Value { shape, layout, .. } = &self[id];
        let is_all = |region: &Region| self.members == 1 && region.shape(shape) == shape.as_slice();
        let held = layout.region(member);
        held.is_some_and(|held| held == *region || is_all(&held) && is_all(region))
    }
}
