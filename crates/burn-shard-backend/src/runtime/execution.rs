//! Runs one instruction that needs no transfer between members.

use burn_ir::{FloatOperationIr, NumericOperationIr, OperationIr};
use burn_shard_kernels::MemberBackend;

use super::{
    embedding,
    job::{Job, Origin},
    promise::Slot,
};
use crate::{
    comm::Transfer,
    error::Cause,
    member::Members,
    program::{Action, Instruction, Layout, Value},
    tensor::{Content, MeshTensor, Recipe},
};

/// An instruction, with all that it refers to.
pub(super) struct Execution<'a, B: MemberBackend> {
    pub job: &'a Job,
    pub instruction: &'a Instruction,
    pub members: &'a Members<B>,
}

impl<B: MemberBackend> Execution<'_, B> {
    pub fn input(&self, index: usize) -> &Value {
        &self.job.program.values[self.instruction.inputs[index]]
    }

    pub fn output(&self, index: usize) -> &Value {
        &self.job.program.values[self.instruction.outputs[index]]
    }

    pub fn run(&self, mut inputs: Vec<Slot<B>>) -> Result<Vec<Slot<B>>, Cause> {
        let recipe = |recipe: Recipe<B>| Slot::Held(Content::Recipe(recipe.into()));
        let output = match &self.instruction.action {
            Action::Compute(work) => return Ok(self.compute(work, inputs)),
            Action::Draw => recipe(self.random()),
            Action::Blank => recipe(Recipe::Blank),
            Action::Defer { factors } => {
                let tensor = |(index, slot)| self.tensor(index, slot);
                recipe(Recipe::Op {
                    op: Box::new(self.job.op().clone()),
                    factors: factors.clone(),
                    inputs: inputs.into_iter().enumerate().map(tensor).collect(),
                })
            }
            Action::Round => self.round(inputs.remove(0)),
            Action::CheckIds { rows } => {
                let ids = self.tensor(0, inputs.remove(0));
                embedding::check_ids(&ids, *rows, &self.members.own()[0])?;
                Slot::Held(ids.content)
            }
            Action::Keep => self.keep(inputs.remove(0)),
            Action::Build | Action::Cut => {
                let tensor = self.tensor(0, inputs.remove(0));
                let layout = self.output(0).layout.clone();
                self.deliver(Transfer::new(move |member| {
                    Some(tensor.make(member, &layout.region(member.index)?))
                }))
            }
            Action::Collective(_) => unreachable!("a collective is started and finished"),
        };
        Ok(vec![output])
    }

    /// Makes the instruction's output of a transfer.
    pub fn deliver(&self, transfer: Transfer<B>) -> Slot<B> {
        let Value { shape, layout, .. } = self.output(0);
        if B::SYNCHRONOUS && matches!(layout, Layout::Regions(_)) {
            return Slot::Arriving(transfer);
        }
        let elements = shape.num_elements();
        Slot::shards(self.members.each(elements, |m| transfer.finish(m)))
    }

    fn tensor(&self, index: usize, slot: Slot<B>) -> MeshTensor<B> {
        let value = self.input(index);
        MeshTensor {
            shape: value.shape.clone(),
            dtype: value.dtype,
            placement: value.placement().clone(),
            content: slot.into_content(),
        }
    }

    fn random(&self) -> Recipe<B> {
        let Origin::Op {
            ir:
                OperationIr::Float(_, FloatOperationIr::Random(op))
                | OperationIr::NumericInt(_, NumericOperationIr::IntRandom(op)),
            key: Some(key),
            ..
        } = &self.job.origin
        else {
            unreachable!("only these ops draw");
        };
        Recipe::Random {
            key: *key,
            distribution: op.distribution,
        }
    }

    fn round(&self, input: Slot<B>) -> Slot<B> {
        let shards = input.into_shards().into_iter().zip(self.members.all());
        let rounded = shards.map(|(shard, member)| Some(member.cast(shard?, self.output(0).dtype)));
        Slot::shards(rounded.collect())
    }

    fn keep(&self, input: Slot<B>) -> Slot<B> {
        let layout = &self.output(0).layout;
        let shards = input.into_shards().into_iter().enumerate();
        let kept = shards.map(|(member, shard)| layout.region(member).and(shard));
        Slot::shards(kept.collect())
    }
}
