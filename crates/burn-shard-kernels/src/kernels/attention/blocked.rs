//! Attention as a backend's own matrix products, a block of queries at a time, with a softmax between them.

use std::ops::Range;

use burn_backend::{
    Backend, FloatDType, Scalar, Shape, Slice, TensorMetadata,
    tensor::{BoolTensor, FloatTensor},
};

use super::{Extras, FusedAttention, FusedAttentionBackward, Heads, as_booleans, dropout::Dropout};
use crate::floats::{
    accumulator, blocks, bool_dtype, cast, constant, join, narrow, slices, square, times, widen,
};

/// Queries whose scores exist at once.
const QUERIES: usize = if cfg!(test) { 16 } else { 512 };

/// The products, and the steps between them. Those work on a block's matrices, which are
/// `[rows, groups, queries × group, keys]`. The defaults are plain tensor operations.
pub(super) trait Steps<B: Backend> {
    fn matmul(lhs: FloatTensor<B>, rhs: FloatTensor<B>) -> FloatTensor<B> {
        B::float_matmul(lhs, rhs)
    }

    /// Returns one of the [`Extras`] in the form that these steps read.
    fn prepare(extra: FloatTensor<B>) -> FloatTensor<B> {
        extra
    }

    /// Returns the weights of the values, and a column for each term of the log-sum-exps.
    fn softmax(products: FloatTensor<B>, block: &QueryBlock<'_, B>) -> [FloatTensor<B>; 2] {
        let dtype = products.dtype();
        let (scores, _) = block.scores(products);
        // A query may see no key.
        let largest = B::float_max_dim(B::float_detach(scores.clone()), 3);
        let largest = B::float_clamp_min(largest, Scalar::Float(f32::MIN.into()));
        let [probs, sums] = probabilities::<B>(scores, largest.clone());
        let [weights] = block.with_dropout([probs]);
        let log_sums = match block.call.adjusts_scores() {
            true => B::float_cat(vec![largest, B::float_log(sums)], 3),
            false => B::float_add(largest, B::float_log(sums)),
        };
        [cast::<B>(weights, dtype), log_sums]
    }

    /// `shifts` is a column, with the first term of each log-sum-exp.
    fn softmax_backward(
        [products, dweights, shifts]: [FloatTensor<B>; 3],
        wants_bias: bool,
        block: &QueryBlock<'_, B>,
    ) -> Gradients<B> {
        let dtype = products.dtype();
        let (scores, tanh) = block.scores(products);
        let [probs, _] = probabilities::<B>(scores, shifts);
        let [weights, dprobs] = block.with_dropout([probs.clone(), widen::<B>(dweights)]);
        // `y · dy` lacks the rounding of `dweights`, and would not cancel in a saturated softmax.
        let means = B::float_sum_dim(B::float_mul(probs.clone(), dprobs.clone()), 3);
        let dscores = B::float_mul(probs, B::float_sub(dprobs, means));
        let dscores = block.where_masked(dscores, 0.0);
        let mut dproducts = times::<B>(dscores.clone(), block.call.scale);
        if let Some(tanh) = tanh {
            let lost = B::float_mul(dproducts.clone(), square::<B>(tanh));
            dproducts = B::float_sub(dproducts, lost);
        }
        Gradients {
            weights: cast::<B>(weights, dtype),
            dproducts: cast::<B>(dproducts, dtype),
            dbias: wants_bias.then_some(dscores),
        }
    }
}

/// Returns the softmax of each line, and the sum of its powers after a shift. That is 1 if it has no key.
fn probabilities<B: Backend>(
    scores: FloatTensor<B>,
    shifts: FloatTensor<B>,
) -> [FloatTensor<B>; 2] {
    let powers = B::float_exp(B::float_sub(scores, shifts));
    let sums = B::float_sum_dim(powers.clone(), 3);
    let is_empty = B::float_equal_elem(sums.clone(), Scalar::Float(0.0), bool_dtype(&sums));
    let sums = B::float_mask_fill(sums, is_empty, Scalar::Float(1.0));
    [B::float_div(powers, sums.clone()), sums]
}

/// What the backward pass makes of a block's products.
pub(super) struct Gradients<B: Backend> {
    pub weights: FloatTensor<B>,
    pub dproducts: FloatTensor<B>,
    /// In at least `f32`.
    pub dbias: Option<FloatTensor<B>>,
}

pub(super) struct Plain;

impl<B: Backend> Steps<B> for Plain {}

impl Heads {
    /// Some tokens of `[rows, tokens, heads, width]` as `[rows, groups, tokens × group, width]`.
    fn by_group<B: Backend>(&self, x: &FloatTensor<B>, tokens: Range<usize>) -> FloatTensor<B> {
        let len = tokens.len();
        let [_, _, heads, width] = x.shape().dims();
        let group = heads / self.groups;
        let shape = Shape::new([self.rows, len, self.groups, group * width]);
        let x = B::float_reshape(narrow::<B>(x, 1, tokens), shape);
        let shape = Shape::new([self.rows, self.groups, len * group, width]);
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
pub(super) struct QueryBlock<'a, B: Backend> {
    pub call: FusedAttention,
    pub heads: Heads,
    /// Those of the whole call.
    pub extras: &'a Extras<FloatTensor<B>>,
    pub queries: Range<usize>,
    pub keys: Range<usize>,
}

impl<'a, B: Backend> QueryBlock<'a, B> {
    fn all(
        call: FusedAttention,
        heads: Heads,
        extras: &'a Extras<FloatTensor<B>>,
    ) -> impl Iterator<Item = Self> {
        blocks(heads.queries, QUERIES).map(move |queries| {
            let farthest = call.reach.map_or(usize::MAX, |reach| reach - 1);
            let ahead = if call.is_causal { 0 } else { farthest };
            let start = (call.offset + queries.start).saturating_sub(farthest);
            let end = (call.offset + queries.end).saturating_add(ahead);
            Self {
                call,
                heads,
                extras,
                queries,
                keys: start..end.min(heads.keys),
            }
        })
    }

    /// Returns the scores in at least `f32`, and the hyperbolic tangents of a soft cap.
    fn scores(&self, products: FloatTensor<B>) -> (FloatTensor<B>, Option<FloatTensor<B>>) {
        let mut scores = times::<B>(widen::<B>(products), self.call.scale);
        let mut tanh = None;
        if let Some(softcap) = self.call.softcap {
            let capped = B::float_tanh(times::<B>(scores, softcap.recip()));
            scores = times::<B>(tanh.insert(capped).clone(), softcap);
        }
        if let Some(bias) = &self.extras.bias {
            let bias = B::float_slice(bias.clone(), &self.window(&bias.shape()));
            let bias = self.spread(cast::<B>(bias, scores.dtype()));
            scores = B::float_add(scores, bias);
        }
        if let Some(score) = self.call.masked_score {
            scores = self.where_masked(scores, score);
        }
        let flag = bool_dtype(&scores);
        let bound = |bounds| cast::<B>(self.of_queries(bounds), scores.dtype());
        let keys = || self.key_indices(&scores);
        let mut hidden = Vec::new();
        if let Some(starts) = &self.extras.starts {
            hidden.push(B::float_lower(keys(), bound(starts), flag));
        }
        if let Some(ends) = &self.extras.ends {
            hidden.push(B::float_greater_equal(keys(), bound(ends), flag));
        }
        if self.call.is_causal {
            let rows = scores.shape()[2];
            let first = self.call.offset + self.queries.start;
            let positions = (0..rows).map(|row| (first + row / self.heads.group) as f64);
            let positions = constant::<B>(positions.collect(), [1, 1, rows, 1].into(), &scores);
            hidden.push(B::float_greater(keys(), positions, flag));
        }
        let hide = |scores, hidden| fill::<B>(scores, hidden, f64::NEG_INFINITY);
        (hidden.into_iter().fold(scores, hide), tanh)
    }

    fn where_masked(&self, matrices: FloatTensor<B>, value: f64) -> FloatTensor<B> {
        let Some(mask) = &self.extras.mask else {
            return matrices;
        };
        let mask = B::bool_slice(as_booleans::<B>(mask.clone()), &self.window(&mask.shape()));
        let mask = self.spread(B::bool_into_float(mask, FloatDType::F32));
        fill::<B>(matrices, as_booleans::<B>(mask), value)
    }

    fn with_dropout<const N: usize>(&self, all: [FloatTensor<B>; N]) -> [FloatTensor<B>; N] {
        let Some(seeds) = &self.extras.seeds else {
            return all;
        };
        let dropout = Dropout::of(&self.call);
        let seeds = self.heads.by_group::<B>(seeds, self.queries.clone());
        let dropped = dropout.dropped::<B>(seeds, self.key_indices(&all[0]));
        all.map(|x| fill::<B>(times::<B>(x, dropout.boost), dropped.clone(), 0.0))
    }

    fn key_indices(&self, like: &FloatTensor<B>) -> FloatTensor<B> {
        let keys = self.keys.clone().map(|key| key as f64).collect();
        constant::<B>(keys, Shape::new([1, 1, 1, self.keys.len()]), like)
    }

    /// The block's part of `[rows, queries]`, as a column beside its matrices.
    fn of_queries(&self, x: &FloatTensor<B>) -> FloatTensor<B> {
        let Heads { rows, group, .. } = self.heads;
        let len = self.queries.len();
        let x = narrow::<B>(x, 1, self.queries.clone());
        let x = B::float_reshape(x, Shape::new([rows, len, 1]));
        let x = B::float_expand(x, Shape::new([rows, len, group]));
        B::float_reshape(x, Shape::new([rows, 1, len * group, 1]))
    }

    /// The block's part of a mask or a bias of this shape, which may have one line for all queries.
    fn window(&self, shape: &Shape) -> Vec<Slice> {
        let queries = match shape[1] {
            1 => 0..1,
            _ => self.queries.clone(),
        };
        let ranges = [0..shape[0], queries, 0..shape[2], self.keys.clone()];
        ranges.map(Slice::from).into()
    }

    /// Shapes such a part like the block's matrices.
    fn spread(&self, part: FloatTensor<B>) -> FloatTensor<B> {
        let len = self.queries.len();
        let shape = [
            self.heads.rows,
            len,
            self.heads.query_heads(),
            self.keys.len(),
        ];
        let part = B::float_expand(part, shape.into());
        self.heads.by_group::<B>(&part, 0..len)
    }
}

fn fill<B: Backend>(x: FloatTensor<B>, mask: BoolTensor<B>, value: f64) -> FloatTensor<B> {
    let mask = B::bool_expand(mask, x.shape());
    B::float_mask_fill(x, mask, Scalar::Float(value))
}

/// Sums the gradient of scores over the dimensions in which a bias of this shape is broadcast.
pub(super) fn sum_as_bias<B: Backend>(dscores: FloatTensor<B>, bias: &Shape) -> FloatTensor<B> {
    let shape = dscores.shape();
    let broadcast = (0..3).filter(|dim| bias[*dim] == 1 && shape[*dim] > 1);
    broadcast.fold(dscores, B::float_sum_dim)
}

fn add_within<B: Backend>(
    sum: FloatTensor<B>,
    window: &[Slice],
    part: FloatTensor<B>,
) -> FloatTensor<B> {
    let part = B::float_add(widen::<B>(part), B::float_slice(sum.clone(), window));
    B::float_slice_assign(sum, window, part)
}

pub(super) fn forward<B: Backend, S: Steps<B>>(
    call: FusedAttention,
    inputs: Vec<FloatTensor<B>>,
) -> Vec<FloatTensor<B>> {
    let ([q, k, v], extras) = call.unpack(inputs);
    let extras = extras.map(S::prepare);
    let heads = Heads::of(&q, &k);
    let [k, v] = [k, v].map(|x| heads.by_group::<B>(&x, 0..heads.keys));
    let run = |block: QueryBlock<'_, B>| {
        let [k, v] = [&k, &v].map(|x| narrow::<B>(x, 2, block.keys.clone()));
        let q = heads.by_group::<B>(&q, block.queries.clone());
        let [weights, log_sums] = S::softmax(S::matmul(q, B::float_transpose(k)), &block);
        let results = [S::matmul(weights, v), log_sums];
        results.map(|x| heads.by_token::<B>(x, heads.group)).into()
    };
    let blocks = QueryBlock::all(call, heads, &extras);
    let (y, log_sums) = blocks.map::<(_, _), _>(run).unzip();
    let y = join::<B>(y, 1);
    let shape = call.shape_of_log_sums(&q.shape());
    vec![y, B::float_reshape(join::<B>(log_sums, 1), shape)]
}

pub(super) fn backward<B: Backend, S: Steps<B>>(
    backward: FusedAttentionBackward,
    inputs: Vec<FloatTensor<B>>,
) -> Vec<FloatTensor<B>> {
    let call = backward.forward;
    let ([q, k, v, _, log_sums, dy], extras) = call.unpack(inputs);
    let bias = extras.bias.clone().filter(|_| backward.wants_bias);
    let extras = extras.map(S::prepare);
    let heads = Heads::of(&q, &k);
    let dtype = q.dtype();
    let shape = [heads.rows, heads.queries, heads.query_heads(), call.terms()];
    let shifts = narrow::<B>(&B::float_reshape(log_sums, shape.into()), 3, 0..1);
    let [k, v] = [k, v].map(|x| heads.by_group::<B>(&x, 0..heads.keys));
    let zeros =
        |like: &FloatTensor<B>| B::float_zeros(like.shape(), &q.device(), accumulator(dtype));
    let mut dq = Vec::new();
    let [mut dk, mut dv] = [&k, &v].map(zeros);
    let mut dbias = bias.as_ref().map(zeros);
    for block in QueryBlock::<B>::all(call, heads, &extras) {
        let seen = slices(&k, 2, block.keys.clone());
        let [k, v] = [&k, &v].map(|x| narrow::<B>(x, 2, block.keys.clone()));
        let [q, dy, shifts] =
            [&q, &dy, &shifts].map(|x| heads.by_group::<B>(x, block.queries.clone()));

        let products = S::matmul(q.clone(), B::float_transpose(k.clone()));
        let dweights = S::matmul(dy.clone(), B::float_transpose(v));
        let grads = S::softmax_backward([products, dweights, shifts], backward.wants_bias, &block);
        dv = add_within::<B>(dv, &seen, S::matmul(B::float_transpose(grads.weights), dy));
        let by_key = B::float_transpose(grads.dproducts.clone());
        dk = add_within::<B>(dk, &seen, S::matmul(by_key, q));
        dq.push(heads.by_token::<B>(S::matmul(grads.dproducts, k), heads.group));
        dbias = dbias.zip(grads.dbias).map(|(sum, part)| {
            let shape = sum.shape();
            let part = sum_as_bias::<B>(heads.by_token::<B>(part, heads.group), &shape);
            add_within::<B>(sum, &block.window(&shape), part)
        });
    }
    let [dk, dv] = [dk, dv].map(|x| heads.by_token::<B>(B::float_cast(x, dtype.into()), 1));
    let mut grads = vec![join::<B>(dq, 1), dk, dv];
    grads.extend(
        dbias
            .zip(bias)
            .map(|(sum, bias)| cast::<B>(sum, bias.dtype())),
    );
    grads
}
