//! Attention and cross-entropy as a backend's own matrix products, a block at a time, with row-wise
//! steps between them.

use std::ops::Range;

use burn_backend::{
    Backend, DType, Scalar, Shape, Slice, TensorMetadata, f16, tensor::FloatTensor,
};

use crate::{
    Causal, Gradient,
    floats::{accumulator, bool_dtype, cast, constant, log_sum_exp, widen},
};

/// Queries whose scores exist at once.
const QUERIES: usize = if cfg!(test) { 16 } else { 512 };
/// Logits that exist at once.
const LOGITS: usize = if cfg!(test) { 1 << 11 } else { 1 << 25 };

/// The products, and the steps between them, which work along the last dimension.
pub(crate) trait RowSteps<B: Backend> {
    fn matmul(lhs: FloatTensor<B>, rhs: FloatTensor<B>) -> FloatTensor<B> {
        B::float_matmul(lhs, rhs)
    }

    /// Adds a product to a sum that is kept in at least `f32`, or begins one.
    fn add_matmul(
        sum: Option<FloatTensor<B>>,
        lhs: FloatTensor<B>,
        rhs: FloatTensor<B>,
    ) -> FloatTensor<B> {
        let product = widen::<B>(Self::matmul(lhs, rhs));
        match sum {
            Some(sum) => B::float_add(sum, product),
            None => product,
        }
    }

    /// Each of `parts` times `rhs`, one below the other, which makes `rows` rows.
    fn stacked_matmuls(
        parts: impl Iterator<Item = FloatTensor<B>>,
        rhs: &FloatTensor<B>,
        _rows: usize,
    ) -> FloatTensor<B> {
        join::<B>(parts.map(|lhs| Self::matmul(lhs, rhs.clone())).collect(), 0)
    }

    /// The probabilities, and a column of log-sum-exps. Row `r` of each matrix has the position
    /// `causal.offset + r / group`.
    fn causal_softmax(scores: FloatTensor<B>, causal: Causal, group: usize) -> [FloatTensor<B>; 2];

    /// The gradient of the scores before they were scaled.
    fn softmax_backward(probs: FloatTensor<B>, grad: FloatTensor<B>, scale: f64) -> FloatTensor<B>;

    /// The log-sum-exp of each row and its target's logit, both `[rows, 1]`.
    fn logit_sums(
        logits: FloatTensor<B>,
        targets: FloatTensor<B>,
        first_class: usize,
    ) -> [FloatTensor<B>; 2];

    /// `rows` holds the targets, the log-sum-exp and the loss's gradient, each `[rows]`.
    fn logit_gradients(
        logits: FloatTensor<B>,
        rows: [FloatTensor<B>; 3],
        first_class: usize,
    ) -> FloatTensor<B>;
}

/// The sizes of an attention, in which each of `groups` key heads serves `group` query heads.
#[derive(Clone, Copy)]
pub(crate) struct Heads {
    pub rows: usize,
    pub queries: usize,
    pub keys: usize,
    pub groups: usize,
    pub group: usize,
    pub width: usize,
}

impl Heads {
    pub fn of(q: &impl TensorMetadata, k: &impl TensorMetadata) -> Self {
        let ([rows, queries, heads, width], [_, keys, groups, _]) =
            (q.shape().dims(), k.shape().dims());
        Self {
            rows,
            queries,
            keys,
            groups,
            group: heads / groups,
            width,
        }
    }

    /// Some tokens of `[rows, tokens, heads, width]` as `[rows, groups, tokens × group, width]`.
    fn by_group<B: Backend>(&self, x: &FloatTensor<B>, tokens: Range<usize>) -> FloatTensor<B> {
        let (len, group) = (tokens.len(), x.shape()[2] / self.groups);
        let x = narrow::<B>(x, 1, tokens);
        let x = B::float_reshape(
            x,
            Shape::new([self.rows, len, self.groups, group * self.width]),
        );
        let shape = Shape::new([self.rows, self.groups, len * group, self.width]);
        B::float_reshape(B::float_swap_dims(x, 1, 2), shape)
    }

    /// The inverse of [`Heads::by_group`].
    fn by_token<B: Backend>(&self, x: FloatTensor<B>, group: usize) -> FloatTensor<B> {
        let (len, width) = (x.shape()[2] / group, x.shape()[3]);
        let x = B::float_reshape(x, Shape::new([self.rows, self.groups, len, group * width]));
        let shape = Shape::new([self.rows, len, self.groups * group, width]);
        B::float_reshape(B::float_swap_dims(x, 1, 2), shape)
    }
}

pub(crate) fn blocks(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len)
        .step_by(size)
        .map(move |start| start..len.min(start + size))
}

fn slices(tensor: &impl TensorMetadata, dim: usize, rows: Range<usize>) -> Vec<Slice> {
    let mut slices: Vec<Slice> = tensor.shape().iter().map(|len| (0..*len).into()).collect();
    slices[dim] = rows.into();
    slices
}

pub(crate) fn narrow<B: Backend>(
    tensor: &FloatTensor<B>,
    dim: usize,
    rows: Range<usize>,
) -> FloatTensor<B> {
    match rows.len() == tensor.shape()[dim] {
        true => tensor.clone(),
        false => B::float_slice(tensor.clone(), &slices(tensor, dim, rows)),
    }
}

fn join<B: Backend>(mut parts: Vec<FloatTensor<B>>, dim: usize) -> FloatTensor<B> {
    match parts.len() {
        1 => parts.remove(0),
        _ => B::float_cat(parts, dim),
    }
}

/// A block of queries, and the keys that any of them may see.
struct Block {
    tokens: Range<usize>,
    keys: Range<usize>,
    /// With positions that count from the first of those keys.
    causal: Causal,
    group: usize,
}

impl Block {
    fn all(causal: Causal, heads: Heads) -> impl Iterator<Item = Self> {
        blocks(heads.queries, QUERIES).map(move |tokens| {
            let position = causal.offset + tokens.start;
            let reach = causal.reach.unwrap_or(usize::MAX);
            let first = (position + 1).saturating_sub(reach);
            Self {
                keys: first..causal.offset + tokens.end,
                tokens,
                causal: Causal {
                    offset: position - first,
                    ..causal
                },
                group: heads.group,
            }
        })
    }

    /// Takes the block's own queries and keys, and the starts of all queries.
    fn softmax<B: Backend, S: RowSteps<B>>(
        &self,
        [q, k]: [FloatTensor<B>; 2],
        starts: Option<&FloatTensor<B>>,
    ) -> [FloatTensor<B>; 2] {
        let mut scores = S::matmul(q, B::float_transpose(k));
        if let Some(starts) = starts {
            let (rows, len) = (starts.shape()[0], self.tokens.len());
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

pub(crate) fn attention<B: Backend, S: RowSteps<B>>(
    causal: Causal,
    ([q, k, v], starts): ([FloatTensor<B>; 3], Option<FloatTensor<B>>),
) -> [FloatTensor<B>; 2] {
    let heads = Heads::of(&q, &k);
    let [k, v] = [k, v].map(|x| heads.by_group::<B>(&x, 0..heads.keys));
    let run = |block: Block| {
        let [k, v] = [&k, &v].map(|x| narrow::<B>(x, 2, block.keys.clone()));
        let q = heads.by_group::<B>(&q, block.tokens.clone());
        let [probs, log_sums] = block.softmax::<B, S>([q, k], starts.as_ref());
        let results = [S::matmul(probs, v), log_sums];
        results.map(|x| heads.by_token::<B>(x, heads.group)).into()
    };
    let (y, log_sums) = Block::all(causal, heads).map::<(_, _), _>(run).unzip();
    let shape = Shape::new([heads.rows, heads.queries, heads.groups * heads.group]);
    [
        join::<B>(y, 1),
        B::float_reshape(join::<B>(log_sums, 1), shape),
    ]
}

/// A block has whole rows of scores, so it needs neither result of the forward pass.
pub(crate) fn attention_backward<B: Backend, S: RowSteps<B>>(
    causal: Causal,
    ([q, k, v, _, _, dy], starts): ([FloatTensor<B>; 6], Option<FloatTensor<B>>),
) -> [FloatTensor<B>; 3] {
    let (heads, dtype) = (Heads::of(&q, &k), q.dtype());
    let [k, v] = [k, v].map(|x| heads.by_group::<B>(&x, 0..heads.keys));
    let zeros = || B::float_zeros(k.shape(), &k.device(), accumulator(dtype));
    let (mut dq, mut dk, mut dv) = (Vec::new(), zeros(), zeros());
    for block in Block::all(causal, heads) {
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
    [join::<B>(dq, 1), dk, dv]
}

/// Blocks of the weight's rows, each with the class of its first row and its logits.
fn logits<'a, B: Backend, S: RowSteps<B>>(
    hidden: &'a FloatTensor<B>,
    weight: &'a FloatTensor<B>,
    first_class: usize,
) -> impl Iterator<Item = (usize, FloatTensor<B>, FloatTensor<B>)> + 'a {
    // A multiple of 64 suits every matrix kernel.
    let size = (LOGITS / hidden.shape()[0]).max(1).next_multiple_of(64);
    blocks(weight.shape()[0], size).map(move |classes| {
        let block = cast::<B>(narrow::<B>(weight, 0, classes.clone()), hidden.dtype());
        let logits = S::matmul(hidden.clone(), B::float_transpose(block.clone()));
        (first_class + classes.start, block, logits)
    })
}

pub(crate) fn cross_entropy<B: Backend, S: RowSteps<B>>(
    first_class: usize,
    [hidden, weight, targets]: [FloatTensor<B>; 3],
) -> [FloatTensor<B>; 2] {
    let (totals, picked): (Vec<_>, Vec<_>) = logits::<B, S>(&hidden, &weight, first_class)
        .map(|(first, _, logits)| S::logit_sums(logits, targets.clone(), first).into())
        .unzip();
    let total = log_sum_exp::<B>(join::<B>(totals, 1), 1);
    let picked = B::float_sum_dim(join::<B>(picked, 1), 1);
    [total, picked].map(|column| B::float_reshape(column, targets.shape()))
}

pub(crate) fn cross_entropy_backward<B: Backend, S: RowSteps<B>>(
    first_class: usize,
    wanted: Gradient,
    [hidden, weight, rows @ ..]: [FloatTensor<B>; 5],
) -> Vec<FloatTensor<B>> {
    let mut dhidden = None;
    // Lazy, so that one block of logits exists at a time.
    let parts = logits::<B, S>(&hidden, &weight, first_class).map(|(first, block, logits)| {
        let dlogits = S::logit_gradients(logits, rows.clone(), first);
        if wanted.hidden {
            dhidden = Some(S::add_matmul(dhidden.take(), dlogits.clone(), block));
        }
        B::float_transpose(dlogits)
    });
    let dweight = if wanted.weight {
        Some(S::stacked_matmuls(parts, &hidden, weight.shape()[0]))
    } else {
        parts.for_each(drop);
        None
    };
    let dhidden = dhidden.map(|sum| B::float_cast(sum, hidden.dtype().into()));
    dhidden.into_iter().chain(dweight).collect()
}
