use std::ops::Range;

use burn_backend::{Backend, DType, Shape, tensor::FloatTensor};
use strum::{EnumDiscriminants, EnumString, IntoStaticStr, VariantArray};

use crate::{AdamWStep, Noise, floats::accumulator};

/// A call of a fused operation, as data. Its inputs and outputs are float tensors, and it computes
/// in at least `f32` whatever their dtype.
#[derive(Clone, Copy, Debug, PartialEq, EnumDiscriminants)]
#[strum_discriminants(
    name(KernelKind),
    derive(EnumString, IntoStaticStr, VariantArray),
    doc = "A [`Kernel`] without its options."
)]
pub enum Kernel {
    /// `[weight, gradient, moment_1, moment_2]` to the next `[weight, moment_1, moment_2]`, in place
    /// where a tensor is not shared.
    AdamW(AdamWStep),
    /// The sum of the squared elements, with shape `[1]`.
    SumSquares,
    /// `[base, direction]` to `base + scale × direction`.
    Perturb {
        /// The length of the move.
        scale: f64,
        /// If set, each element's move is also multiplied by `(|base| + floor)²`.
        floor: Option<f64>,
    },
    /// A tensor with normal noise added.
    AddNoise(Noise),
    /// `[x, weight]` to `x` over its root mean square along the last dimension, times `weight`.
    RmsNorm {
        /// Added to the mean square.
        epsilon: f64,
    },
    /// `[x, weight, dy]` to `[dx, dweight]`.
    RmsNormBackward {
        /// Added to the mean square.
        epsilon: f64,
        /// Whether `dweight` is left out.
        frozen: bool,
    },
    /// Turns pairs from the two halves of each head. The inputs are `[rows, tokens, heads, width]`,
    /// and the cosines and the sines as `[tokens, width / 2]`.
    Rotary {
        /// Whether to turn the other way, which is also the backward pass.
        inverse: bool,
    },
    /// The matrices `[sum, lhs, rhs]` to `sum + lhs × rhs`, in place if `sum` is not shared.
    AddProduct,
    /// `[x, packed]` to the product of the matrix `x` and a weight that is expanded for it.
    Nf4Product(Nf4Product),
    /// `[gate, up]` to `silu(gate) × up`.
    SwiGlu,
    /// `[gate, up, dy]` to `[dgate, dup]`.
    SwiGluBackward,
    /// Causal attention of `[q, k, v]`, each `[rows, tokens, heads, width]`. A head of `k` and `v`
    /// serves a group of consecutive heads of `q`. See [`Causal::reach`] for one more input.
    ///
    /// It gives `[y, log_sums]`. The second is `[rows, tokens, heads]`, and has the log-sum-exp of each
    /// query's scaled scores.
    #[strum_discriminants(strum(serialize = "CausalAttention"))]
    Attention(Causal),
    /// `[q, k, v, y, log_sums, dy]` to `[dq, dk, dv]`.
    #[strum_discriminants(strum(serialize = "CausalAttentionBackward"))]
    AttentionBackward(Causal),
    /// `[hidden, weight, targets]` to the log-sum-exp of each row of `hidden × weightᵀ`, and its
    /// target's logit, which is 0 if that class is not here. Both are `[rows]`, like the targets. A
    /// weight that is narrower than `hidden` is widened a block at a time.
    CrossEntropy {
        /// The class of the weight's first row.
        first_class: usize,
    },
    /// `[hidden, weight, targets, log_sum_exp, dloss]` to the wanted ones of `[dhidden, dweight]`.
    CrossEntropyBackward {
        /// The class of the weight's first row.
        first_class: usize,
        /// Which gradients to compute.
        wanted: Gradient,
    },
}

impl KernelKind {
    /// Every kind, in order.
    pub const ALL: &[Self] = Self::VARIANTS;

    /// The id of its custom op, and its name in a report.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// The options of causal attention.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Causal {
    /// Multiplies the scores.
    pub scale: f64,
    /// The position of the first query. A query sees the keys up to its own position.
    pub offset: usize,
    /// If set, the last input is `[rows, tokens]` in `f32`, and has the first key that each query
    /// sees. Those never fall along a row, and each query sees from 1 to this many keys.
    pub reach: Option<usize>,
}

/// The options of a product with a weight in [four bits](burn_shard_format::nf4).
///
/// The weight's words arrive as a tensor of `f32`, which a mesh shards and gathers like any weight. They
/// are not numbers: only copying keeps their bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Nf4Product {
    /// The weight's rows and columns.
    pub shape: [usize; 2],
    /// Whether the product is `x × weightᵀ`, and not `x × weight`.
    pub transposed: bool,
}

impl Nf4Product {
    /// The right operand, from the expanded weight.
    pub(crate) fn operand<B: Backend>(self, weight: FloatTensor<B>) -> FloatTensor<B> {
        match self.transposed {
            true => B::float_transpose(weight),
            false => weight,
        }
    }
}

/// The inputs of [`Kernel::CrossEntropy`] that need a gradient.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gradient {
    /// The hidden states.
    pub hidden: bool,
    /// The weight.
    pub weight: bool,
}

impl Kernel {
    /// The shape and dtype of each output, given those of the inputs.
    pub(crate) fn outputs(&self, inputs: &[(Shape, DType)]) -> Vec<(Shape, DType)> {
        let like = |indices: &[usize]| indices.iter().map(|i| inputs[*i].clone()).collect();
        let sums = |len| (Shape::new([len]), accumulator(inputs[0].1).into());
        match self {
            Self::AdamW(_) => like(&[0, 2, 3]),
            Self::SumSquares => vec![sums(1)],
            Self::Perturb { .. }
            | Self::AddNoise(_)
            | Self::RmsNorm { .. }
            | Self::Rotary { .. }
            | Self::SwiGlu
            | Self::AddProduct
            | Self::RmsNormBackward { frozen: true, .. } => like(&[0]),
            Self::Attention(_) => {
                let (queries, dtype) = inputs[0].clone();
                let log_sums = (queries[..3].to_vec().into(), accumulator(dtype).into());
                vec![(queries, dtype), log_sums]
            }
            Self::Nf4Product(product) => {
                let columns = product.shape[usize::from(!product.transposed)];
                vec![(Shape::new([inputs[0].0[0], columns]), inputs[0].1)]
            }
            Self::RmsNormBackward { .. } | Self::SwiGluBackward => like(&[0, 1]),
            Self::AttentionBackward(_) => like(&[0, 1, 2]),
            Self::CrossEntropy { .. } => vec![sums(inputs[0].0[0]); 2],
            Self::CrossEntropyBackward { wanted, .. } => {
                like(&[0, 1][usize::from(!wanted.hidden)..1 + usize::from(wanted.weight)])
            }
        }
    }

    /// The call for a member that has only `rows`, along `dim`, of an input of shape `whole`. Most
    /// kernels do not depend on where an element is.
    #[must_use]
    pub fn within(mut self, input: usize, whole: &[usize], dim: usize, rows: Range<usize>) -> Self {
        match (&mut self, input, dim) {
            (Self::AddNoise(noise), 0, _) => noise.narrow(whole, dim, rows),
            (Self::Attention(causal) | Self::AttentionBackward(causal), 0, 1) => {
                causal.offset += rows.start;
            }
            (
                Self::CrossEntropy { first_class } | Self::CrossEntropyBackward { first_class, .. },
                1,
                0,
            ) => *first_class += rows.start,
            _ => {}
        }
        self
    }
}

/// The inputs of a kernel as an array.
pub(crate) fn fixed<T, const N: usize>(inputs: Vec<T>) -> [T; N] {
    inputs.try_into().unwrap_or_else(|inputs: Vec<T>| {
        panic!("the kernel takes {N} tensors, not {}", inputs.len())
    })
}

/// The inputs of an attention, and the first keys if [they follow](Causal::reach).
pub(crate) fn with_starts<T, const N: usize>(mut inputs: Vec<T>) -> ([T; N], Option<T>) {
    let starts = (inputs.len() > N).then(|| inputs.remove(N));
    (fixed(inputs), starts)
}
