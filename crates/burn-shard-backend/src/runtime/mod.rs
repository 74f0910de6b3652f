//! Carries out a [`Program`] on the members.

mod compute;
mod embedding;

use burn_ir::{FloatOperationIr, NumericOperationIr, OperationIr};
use burn_shard_kernels::MemberBackend;

use crate::{
    deferred::{Generator, Recipe},
    member::{Members, Shard},
    program::{Action, Instruction, Layout, Movement, Program, Value},
    rules::Combine,
    tensor::{Content, MeshTensor},
};

/// The elements of a value.
enum Slot<B: MemberBackend> {
    /// One entry per member, or a recipe.
    Held(Content<B>),
    /// An operand that is yet to be fetched from this tensor. Each member does that just before it
    /// computes, so that on a CPU only those that are at work hold a gathered weight.
    Requested(MeshTensor<B>),
}

impl<B: MemberBackend> Slot<B> {
    fn shards(shards: Vec<Option<Shard<B>>>) -> Self {
        Self::Held(Content::Shards(shards))
    }

    fn into_shards(self) -> Vec<Option<Shard<B>>> {
        match self {
            Self::Held(Content::Shards(shards)) => shards,
            _ => unreachable!("a value is built and fetched before it is used so"),
        }
    }

    fn into_tensor(self, value: &Value) -> MeshTensor<B> {
        let Self::Held(content) = self else {
            unreachable!("only operands are fetched late");
        };
        MeshTensor {
            shape: value.shape.clone(),
            dtype: value.dtype,
            placement: value.placement().clone(),
            content,
        }
    }
}

/// Runs an op's program, and gives its outputs.
pub(crate) fn run<B: MemberBackend>(
    program: &Program,
    op: &OperationIr,
    inputs: Vec<MeshTensor<B>>,
    members: &Members<B>,
    keys: &mut Generator,
) -> Result<Vec<MeshTensor<B>>, String> {
    let inputs = inputs.into_iter().map(|input| Slot::Held(input.content));
    let mut slots: Vec<_> = inputs.map(Some).collect();
    let take = |slot: &mut Option<_>| slot.take().expect("a value is used once");
    for instruction in &program.instructions {
        let inputs = instruction.inputs.iter().map(|id| take(&mut slots[*id]));
        let step = Step {
            program,
            instruction,
            op,
            members,
        };
        // Values are numbered in the order in which they are made.
        let outputs = step.run(inputs.collect(), keys)?;
        slots.extend(outputs.into_iter().map(Some));
    }
    let outputs = program.outputs.iter();
    let outputs = outputs.map(|id| take(&mut slots[*id]).into_tensor(&program.values[*id]));
    Ok(outputs.collect())
}

/// One instruction, with all that it refers to.
struct Step<'a, B: MemberBackend> {
    program: &'a Program,
    instruction: &'a Instruction,
    op: &'a OperationIr,
    members: &'a Members<B>,
}

impl<B: MemberBackend> Step<'_, B> {
    fn input(&self, index: usize) -> &Value {
        &self.program.values[self.instruction.inputs[index]]
    }

    fn output(&self, index: usize) -> &Value {
        &self.program.values[self.instruction.outputs[index]]
    }

    fn run(&self, mut inputs: Vec<Slot<B>>, keys: &mut Generator) -> Result<Vec<Slot<B>>, String> {
        let recipe = |recipe: Recipe<B>| Slot::Held(Content::Recipe(recipe.into()));
        let output = match &self.instruction.action {
            Action::Compute(work) => return Ok(self.compute(work, inputs)),
            Action::Draw => recipe(self.random(keys)),
            Action::Blank => recipe(Recipe::Blank),
            Action::Defer { factors, steps } => {
                let tensor = |(index, slot): (_, Slot<B>)| slot.into_tensor(self.input(index));
                recipe(Recipe::Op {
                    op: Box::new(self.op.clone()),
                    factors: factors.clone(),
                    inputs: inputs.into_iter().enumerate().map(tensor).collect(),
                    steps: *steps,
                })
            }
            Action::Round => self.round(inputs.remove(0)),
            Action::CheckIds { rows } => {
                let ids = inputs.remove(0).into_tensor(self.input(0));
                embedding::check_ids(&ids, *rows, self.members)?;
                Slot::Held(ids.content)
            }
            Action::Move(movement) => self.relocate(*movement, inputs.remove(0)),
            Action::Reduce(combine) => self.reduce(*combine, inputs.remove(0)),
        };
        Ok(vec![output])
    }

    fn random(&self, keys: &mut Generator) -> Recipe<B> {
        let (OperationIr::Float(_, FloatOperationIr::Random(op))
        | OperationIr::NumericInt(_, NumericOperationIr::IntRandom(op))) = self.op
        else {
            unreachable!("only these ops draw");
        };
        Recipe::Random {
            key: keys.next(),
            distribution: op.distribution,
        }
    }

    fn round(&self, input: Slot<B>) -> Slot<B> {
        let shards = input.into_shards().into_iter().zip(self.members.all());
        let rounded = shards.map(|(shard, member)| Some(member.cast(shard?, self.output(0).dtype)));
        Slot::shards(rounded.collect())
    }

    fn relocate(&self, movement: Movement, input: Slot<B>) -> Slot<B> {
        let layout = &self.output(0).layout;
        if movement == Movement::Keep {
            let shards = input.into_shards().into_iter().enumerate();
            let kept = shards.map(|(member, shard)| layout.region(member).and(shard));
            return Slot::shards(kept.collect());
        }
        let tensor = input.into_tensor(self.input(0));
        match layout {
            Layout::Placed(placement) => {
                Slot::Held(tensor.place(placement.clone(), self.members).content)
            }
            _ => Slot::Requested(tensor),
        }
    }

    fn reduce(&self, combine: Combine, input: Slot<B>) -> Slot<B> {
        let Layout::Partial(turns) = &self.input(0).layout else {
            unreachable!("only partial results are reduced");
        };
        let partials = input.into_shards();
        let share = |member| turns.range(member).len() as f64 / turns.len() as f64;
        let Value { shape, layout, .. } = self.output(0);
        let regions = (0..self.members.count()).map(|member| layout.region(member));
        let sums =
            (self.members).each(regions.collect(), shape.num_elements(), |member, region| {
                let region = region?;
                let parts = partials.iter().flatten();
                let parts = parts.map(|partial| (partial.within(&region), share(partial.member())));
                Some(member.reduce(parts.collect(), combine))
            });
        Slot::shards(sums)
    }
}
