//! Attention as a backend's own matrix products, a block of queries at a time, with a softmax between them.

use std::ops::Range;

use burn_backend::{Backend, DType, Scalar, Shape, TensorMetadata, f16, tensor::FloatTensor};

use super::{FusedAttention, Heads, with_starts};
use crate::floats::{
    accumulator, blocks, bool_dtype, cast, constant, join, log_sum_exp, narrow, slices, times,
    widen,
};

/// Queries whose scores exist at once.
const QUERIES: usize = if cfg!(test) { 16 } else { 512 };

/// The products, and the steps between them, which work along the last dimension. The defaults are plain
/// tensor operations.
pub(super) trait Steps<B: Backend> {
    fn matmul(lhs: FloatTensor<B>, rhs: FloatTensor<B>) -> FloatTensor<B> {
        B::float_matmul(lhs, rhs)
    }

    /// Returns the probabilities, and a column of log-sum-exps. Row `r` of each matrix has the position
    /// `causal.offset + r / group`.
    fn causal_softmax(
        scores: FloatTensor<B>,
        causal: FusedAttention,
        group: usize,
    ) -> [FloatTensor<B>; 2] {
        let [_, _, rows, keys] = scores.shape().dims();
        let dtype = scores.dtype();
        let scores = times::<B>(widen::<B>(scores), causal.scale);
        let positions = (0..rows).map(|row| (causal.offset + row / group) as f64);
        let positions = constant::<B>(positions.collect(), Shape::new([1, 1, rows, 1]), &scores);
        let columns = (0..keys).map(|key| key as f64).collect();
        let columns = constant::<B>(columns, Shape::new([1, 1, 1, keys]), &scores);
        let later = B::float_greater(columns, positions, bool_dtype(&scores));
        let later = B::bool_expand(later, scores.shape());
        let scores = B::float_mask_fill(scores, later, Scalar::Float(f32::MIN.into()));
        let probs = cast::<B>(B::softmax(scores.clone(), 3), dtype);
        [probs, log_sum_exp::<B>(scores, 3)]
    }

    /// Returns the gradient of the scores before they were scaled.
    fn softmax_backward(probs: FloatTensor<B>, grad: FloatTensor<B>, scale: f64) -> FloatTensor<B> {
        let dtype = probs.dtype();
        let [probs, grad] = [probs, grad].map(widen::<B>);
        let mean = B::float_sum_dim(B::float_mul(probs.clone(), grad.clone()), 3);
        let dscores = B::float_mul(probs, B::float_sub(grad, mean));
        cast::<B>(times::<B>(dscores, scale), dtype)
    }
}

pub(super) struct Plain;

impl<B: Backend> Steps<B> for Plain {}

impl Heads {
    /// Some tokens of `[rows, tokens, heads, width]` as `[rows, groups, tokens × group, width]`.
    fn by_group<B: Backend>(&self, x: &FloatTensor<B>, tokens: Range<usize>) -> FloatTensor<B> {
        let len = tokens.len();
        let group = x.shape()[2] / self.groups;
        let shape = Shape::new([self.rows, len, self.groups, group * self.width]);
        let x = B::float_reshape(narrow::<B>(x, 1, tokens), shape);
        let shape = Shape::new([self.rows, self.groups, len * group, self.width]);
        B::float_reshape(B::float_swap_dims(x, 1, 2), shape)
    }

    /// The inverse of [`Heads::by_group`].
    fn by_token<B: Backend>(&self, x: FloatTensor<B>, group: usize) -> FloatTensor<B> {
        let len = x.shape()[2] / group;
        let width = x.shape()[3];
        let x = B::float_reshape(x, Shape::new([self.rows, self.groups, len, group * width]));
        let shape = Shape::new([self.rows, len, self.groups * group, width]);
        B::float_reshape(B::float_swap_dims(x, 1, 2), shape)
    }
}

/// A block of queries, and the keys that any of them may see.
struct QueryBlock {
    tokens: Range<usize>,
    keys: Range<usize>,
    /// With positions that count from the first of those keys.
    causal: FusedAttention,
    group: usize,
}

impl QueryBlock {
    fn all(causal: FusedAttention, heads: Heads) -> impl Iterator<Item = Self> {
        blocks(heads.queries, QUERIES).map(move |tokens| {
            let position = causal.offset + tokens.start;
            let reach = causal.reach.unwrap_or(usize::MAX);
            let first = (position + 1).saturating_sub(reach);
            Self {
                keys: first..causal.offset + tokens.end,
                tokens,
                causal: FusedAttention {
                    offset: position - first,
                    ..causal
                },
                group: heads.group,
            }
        })
    }

    /// Takes the block's own queries and keys, and the starts of all queries.
    fn softmax<B: Backend, S: Steps<B>>(
        &self,
        [q, k]: [FloatTensor<B>; 2],
        starts: Option<&FloatTensor<B>>,
    ) -> [FloatTensor<B>; 2] {
        let mut scores = S::matmul(q, B::float_transpose(k));
        if let Some(starts) = starts {
            let rows = starts.shape()[0];
            let len = self.tokens.len();
            let starts = narrow::<B>(starts, 1, self.tokens.clone());
            let starts = B::float_reshape(starts, Shape::new([rows, len, 1]));
            let starts = B::float_expand(starts, Shape::new([rows, len, self.group]));
            let starts = B::float_reshape(starts, Shape::new([rows, 1, len * self.group, 1]));
            let keys = self.keys.clone().map(|key| key as f64).collect();
            let keys = constant::<B>(keys, Shape::new([1, 1, 1, self.keys.len()]), &starts);
            let earlier = B::float_lower(keys, starts, bool_dtype(&scores));
            let earlier = B::bool_expand(earlier, scores.shape());
            // WGSL has no infinite constants.
            let lowest = match scores.dtype() {
                DType::F16 => f16::MIN.to_f64(),
                _ => -1e30,
            };
            scores = B::float_mask_fill(scores, earlier, Scalar::Float(lowest));
        }
        S::causal_softmax(scores, self.causal, self.group)
    }
}

pub(super) fn forward<B: Backend, S: Steps<B>>(
    causal: FusedAttention,
    inputs: Vec<FloatTensor<B>>,
) -> Vec<FloatTensor<B>> {
    let ([q, k, v], starts) = with_starts(inputs);
    let heads = Heads::of(&q, &k);
    let [k, v] = [k, v].map(|x| heads.by_group::<B>(&x, 0..heads.keys));
    let run = |block: QueryBlock| {
        let [k, v] = [&k, &v].map(|x| narrow::<B>(x, 2, block.keys.clone()));
        let q = heads.by_group::<B>(&q, block.tokens.clone());
        let [probs, log_sums] = block.softmax::<B, S>([q, k], starts.as_ref());
        let results = [S::matmul(probs, v), log_sums];
        results.map(|x| heads.by_token::<B>(x, heads.group)).into()
    };
    let (y, log_sums) = QueryBlock::all(causal, heads).map::<(_, _), _>(run).unzip();
    let shape = Shape::new([heads.rows, heads.queries, heads.groups * heads.group]);
    let y = join::<B>(y, 1);
    vec![y, B::float_reshape(join::<B>(log_sums, 1), shape)]
}

/// A block has whole rows of scores, so it needs neither result of the forward pass.
pub(super) fn backward<B: Backend, S: Steps<B>>(
    causal: FusedAttention,
    inputs: Vec<FloatTensor<B>>,
) -> Vec<FloatTensor<B>> {
    let ([q, k, v, _, _, dy], starts) = with_starts(inputs);
    let heads = Heads::of(&q, &k);
    let dtype = q.dtype();
    let [k, v] = [k, v].map(|x| heads.by_group::<B>(&x, 0..heads.keys));
    let zeros = || B::float_zeros(k.shape(), &k.device(), accumulator(dtype));
    let mut dq = Vec::new();
    let [mut dk, mut dv] = [zeros(), zeros()];
    for block in QueryBlock::all(causal, heads) {
        let add_seen = |sum: FloatTensor<B>, part: FloatTensor<B>| {
            let part = B::float_add(widen::<B>(part), narrow::<B>(&sum, 2, block.keys.clone()));
            let slices = slices(&sum, 2, block.keys.clone());
            B::float_slice_assign(sum, &slices, part)
        };
        let [k, v] = [&k, &v].map(|x| narrow::<B>(x, 2, block.keys.clone()));
        let [q, dy] = [&q, &dy].map(|x| heads.by_group::<B>(x, block.tokens.clone()));

        let [probs, _] = block.softmax::<B, S>([q.clone(), k.clone()], starts.as_ref());
        dv = add_seen(dv, S::matmul(B::float_transpose(probs.clone()), dy.clone()));
        let dprobs = S::matmul(dy, B::float_transpose(v));
        let dscores = S::softmax_backward(probs, dprobs, causal.scale);
        dk = add_seen(dk, S::matmul(B::float_transpose(dscores.clone()), q));
        dq.push(heads.by_token::<B>(S::matmul(dscores, k), heads.group));
    }
    let [dk, dv] = [dk, dv].map(|x| heads.by_token::<B>(B::float_cast(x, dtype.into()), 1));
    vec![join::<B>(dq, 1), dk, dv]
}
