use burn_shard_backend::Footprint as Planner;

use crate::Policy;

/// Estimates what the busiest member of a mesh would hold, without a device or a tensor. Use it to choose
/// a [memory limit](crate::Mesh::with_memory_limit), or to refuse a run before it loads anything.
///
/// An op is planned as a mesh would plan it. Its size is the bytes that must stay on the member while
/// it runs, for operands in `f32`. All else can be offloaded meanwhile.
///
/// ```
/// use burn_shard::{Footprint, Policy};
///
/// let mesh = Footprint::on_cpus(3, Policy::Stored);
/// assert_eq!(mesh.weight_elements(&[90, 8]), 30 * 8);
/// assert_eq!(Footprint::on_gpus(3, Policy::Whole).state_elements(&[90, 8]), 30 * 8);
///
/// let tokens = mesh.tokens(6, 128);
/// let ops = [mesh.linear([64, 256]), mesh.attention(6, 128, 64), mesh.cross_entropy(tokens, [1000, 64])];
/// let least_limit = 3 * Footprint::limit_for(ops.into_iter().max().unwrap());
/// let file_bytes = 3 * (4 * mesh.weight_elements(&[90, 8]) + Footprint::offload_padding(1));
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Footprint(Planner);

impl Footprint {
    /// For a mesh of CPU members, whose weights have this policy.
    pub fn on_cpus(members: usize, policy: Policy) -> Self {
        assert!(members > 0, "a mesh has at least one member");
        Self(Planner {
            members,
            on_cpu: true,
            replicates_weights: policy == Policy::Whole,
        })
    }

    /// For a mesh of GPUs, whose weights have this policy.
    pub fn on_gpus(members: usize, policy: Policy) -> Self {
        Self(Planner {
            on_cpu: false,
            ..Self::on_cpus(members, policy).0
        })
    }

    /// Returns how many elements of a weight the member holds.
    pub fn weight_elements(&self, shape: &[usize]) -> u64 {
        self.0.weight(shape)
    }

    /// Returns how many it holds of that weight's gradient, or of a tensor of its optimizer state.
    pub fn state_elements(&self, shape: &[usize]) -> u64 {
        self.0.state(shape)
    }

    /// Returns how many tokens the member works on, of a batch of rows with `len` tokens each.
    pub fn tokens(&self, rows: usize, len: usize) -> usize {
        self.0.tokens(rows, len)
    }

    /// Returns the bytes that a linear layer's weight and its gradient take while they travel.
    pub fn linear(&self, weight: [usize; 2]) -> u64 {
        self.0.linear(weight)
    }

    /// Returns the size of causal attention's backward pass, where all heads together are `width` wide.
    pub fn attention(&self, rows: usize, len: usize, width: usize) -> u64 {
        self.0.attention(rows, len, width)
    }

    /// Returns the size of the backward pass of [`linear_cross_entropy`](crate::ops::linear_cross_entropy),
    /// with this many tokens on the member.
    pub fn cross_entropy(&self, tokens: usize, weight: [usize; 2]) -> u64 {
        self.0.output_layer(tokens, weight)
    }

    /// Returns the member's share of a memory limit that leaves it these bytes beside the collectives.
    pub fn limit_for(bytes: u64) -> u64 {
        Planner::with_buckets(bytes)
    }

    /// Returns the most bytes that this many tensors take in an offload file beyond their own.
    pub fn offload_padding(tensors: u64) -> u64 {
        tensors.saturating_mul(Planner::SPILL_PAGE)
    }
}
