//! What a mesh would hold, answered without a device or a tensor.
//!
//! An op is planned as the engine would plan it, and its instructions are priced with the [`Growth`] for which
//! a memory limit leaves room. So an op's estimate follows any change to the planner.

use burn_backend::DType;
use burn_shard_kernels::{
    CrossEntropy, CrossEntropyBackward, FusedAttention, FusedAttentionBackward, Kernel,
};

use crate::{
    growth::Growth,
    layout::{Partition, Placement, Target},
    plan::{Input, OpKind, Output, Planner, Signature},
    program::{Action, Program},
    rules::{BoundRule, MATMUL, Rule},
    runtime::BUDGET_DIVISOR,
    store::PAGE_BYTES,
};

/// Two buckets of gathers and two of sums may be in flight, and two more are allowed as a margin.
const BUCKETS: u64 = 6;
/// No memory holds an operand of more elements, and its size might overflow.
const MAX_ELEMENTS: usize = 1 << 48;

/// Estimates for the member of a mesh that holds the most. An op's size is the bytes that must stay on the
/// device while it runs, for operands in `f32`.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    /// The members of the mesh.
    pub members: usize,
    /// Whether they are CPUs.
    pub on_cpu: bool,
    /// Whether each holds whole weights, and shards only of their gradients and optimizer state.
    pub replicates_weights: bool,
}

impl Footprint {
    /// A tensor in a spill file takes whole pages of this size.
    pub const SPILL_PAGE: u64 = PAGE_BYTES as u64;

    /// Returns how many elements of a weight that member holds.
    pub fn weight(&self, shape: &[usize]) -> u64 {
        self.elements(shape, self.weights())
    }

    /// Returns how many it holds of a gradient, or of a tensor of optimizer state.
    pub fn state(&self, shape: &[usize]) -> u64 {
        self.elements(shape, Target::OptimizerState)
    }

    fn elements(&self, shape: &[usize], target: Target) -> u64 {
        let placement = target.placement(shape, DType::F32, self.members);
        let elements = match placement.partition() {
            Some(slices) => slices.elements(shape).max().unwrap_or(0),
            None => shape.iter().product(),
        };
        elements as u64
    }

    /// Returns the tokens that a member works on, of a batch of ids that goes into an embedding.
    pub fn tokens(&self, rows: usize, len: usize) -> usize {
        if rows == 1 || Placement::is_better_in_spans(rows, len, self.members) {
            rows.saturating_mul(len).div_ceil(self.members)
        } else {
            rows.div_ceil(self.members).saturating_mul(len)
        }
    }

    /// Returns what a linear layer's weight and its gradient take while they travel. GPUs have the next
    /// layer's weight under way too.
    pub fn linear(&self, weight @ [from, to]: [usize; 2]) -> u64 {
        let x = (&[self.members, from][..], Target::Batch);
        let y = (&[self.members, to][..], Target::Batch);
        let forward = self.op(MATMUL, &[x, (&weight, self.weights())], &[y.0]);
        let tokens = Placement::Split(Partition::new(1, vec![1; self.members]));
        let x_transposed = (&[from, self.members][..], Target::Exact(tokens));
        let gradient = self.op(MATMUL, &[x_transposed, y], &[&weight]);
        let weights = if self.on_cpu { 1 } else { 2 };
        forward.saturating_mul(weights).saturating_add(gradient)
    }

    /// Returns the size of attention's backward pass, where all heads together are this wide.
    pub fn attention(&self, rows: usize, len: usize, width: usize) -> u64 {
        let vectors = &[rows, len, 1, width][..];
        let sums = &[rows, len, 1][..];
        let inputs = [vectors, vectors, vectors, vectors, sums, vectors];
        let inputs = inputs.map(|shape| (shape, Target::Batch));
        let kernel = Kernel::from(FusedAttentionBackward::from(FusedAttention::causal(1.0)));
        self.op(kernel.rule(), &inputs, &[vectors; 3])
    }

    /// Returns the size of the output layer's backward pass on this many tokens a member.
    pub fn output_layer(&self, tokens: usize, weight @ [_, width]: [usize; 2]) -> u64 {
        let rows = tokens.saturating_mul(self.members);
        let hidden = &[rows, width][..];
        let column = [rows];
        let mut inputs = vec![(hidden, Target::Batch), (&weight[..], self.weights())];
        inputs.resize(5, (&column[..], Target::Batch));
        let kernel = Kernel::from(CrossEntropyBackward {
            forward: CrossEntropy { first_class: 0 },
            wants_hidden: true,
            wants_weight: true,
        });
        self.op(kernel.rule(), &inputs, &[hidden, &weight])
    }

    /// Adds room for the collectives' buckets, which take a fraction of the limit, to these bytes.
    pub fn with_buckets(bytes: u64) -> u64 {
        bytes.saturating_add(bytes / (BUDGET_DIVISOR / BUCKETS))
    }

    fn weights(&self) -> Target {
        if self.replicates_weights {
            Target::Exact(Placement::Replicated)
        } else {
            Target::Weight
        }
    }

    fn op(&self, rule: Rule, inputs: &[(&[usize], Target)], outputs: &[&[usize]]) -> u64 {
        let elements = |shape: &[usize]| shape.iter().copied().fold(1, usize::saturating_mul);
        let mut sizes = inputs.iter().map(|(shape, _)| elements(shape));
        if sizes.any(|size| size > MAX_ELEMENTS) {
            return u64::MAX;
        }
        let dtype = DType::F32;
        let input = |(shape, target): &(&[usize], Target)| Input {
            shape: shape.to_vec().into(),
            dtype,
            declared: dtype,
            placement: target.clone().placement(shape, dtype, self.members),
            steps: 0,
        };
        let output = |shape: &&[usize]| Output {
            shape: shape.to_vec().into(),
            dtype,
        };
        let program = Planner::new(self.members).plan(Signature {
            call: BoundRule::new("Estimate", rule),
            kind: OpKind::Other,
            inputs: inputs.iter().map(input).collect(),
            outputs: outputs.iter().map(output).collect(),
        });
        let peak = |member| self.peak(&program, inputs.len(), member);
        (0..self.members).map(peak).max().unwrap_or(0)
    }

    /// Returns what a member holds of a program's inputs, and the most that the program adds to that.
    fn peak(&self, program: &Program, inputs: usize, member: usize) -> u64 {
        let growth = Growth {
            member,
            members: self.members,
            on_cpu: self.on_cpu,
            allocated_bytes: |shape, dtype| (shape.iter().product::<usize>() * dtype.size()) as u64,
        };
        let mut held = growth.regions(&program.values[..inputs]);
        let mut arriving = 0;
        let mut peak = held;
        for instruction in &program.instructions {
            let made = growth.regions(program.values_of(&instruction.outputs));
            let output = &program.values[instruction.outputs[0]];
            match &instruction.action {
                Action::Collective(collective) => {
                    held += growth.of_start(*collective, output);
                    peak = peak.max(held + growth.of_finish(*collective, output));
                    arriving += made;
                }
                Action::Compute(work) => {
                    peak = peak.max(held + Growth::of_work(work, made, arriving));
                    arriving = 0;
                    held += made;
                }
                Action::Keep => {}
                _ => held += made,
            }
        }
        peak.max(held)
    }
}
