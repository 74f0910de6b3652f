//! The loss as a backend's own matrix products, a block of classes at a time, with row-wise steps between them.

use burn_backend::{Backend, Shape, TensorMetadata, tensor::FloatTensor};

use super::{CrossEntropy, CrossEntropyBackward};
use crate::floats::{blocks, bool_dtype, cast, constant, join, log_sum_exp, narrow, widen};

/// Logits that exist at once.
const LOGITS: usize = if cfg!(test) { 1 << 11 } else { 1 << 25 };

/// The products, and the steps between them. The defaults are plain tensor operations.
pub(super) trait Steps<B: Backend> {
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

    /// Returns each of `parts` times `rhs`, one below the other, which makes `rows` rows.
    fn stacked_matmuls(
        parts: impl Iterator<Item = FloatTensor<B>>,
        rhs: &FloatTensor<B>,
        _rows: usize,
    ) -> FloatTensor<B> {
        join::<B>(parts.map(|lhs| Self::matmul(lhs, rhs.clone())).collect(), 0)
    }

    /// Returns the log-sum-exp of each row and its target's logit, both `[rows, 1]`.
    fn logit_sums(
        logits: FloatTensor<B>,
        targets: FloatTensor<B>,
        first_class: usize,
    ) -> [FloatTensor<B>; 2] {
        let logits = widen::<B>(logits);
        let picked = B::float_mul(one_hot::<B>(&logits, targets, first_class), logits.clone());
        [log_sum_exp::<B>(logits, 1), B::float_sum_dim(picked, 1)]
    }

    /// The array holds the targets, the log-sum-exp and the loss's gradient, each `[rows]`.
    fn logit_gradients(
        logits: FloatTensor<B>,
        [targets, columns @ ..]: [FloatTensor<B>; 3],
        first_class: usize,
    ) -> FloatTensor<B> {
        let dtype = logits.dtype();
        let column = Shape::new([logits.shape()[0], 1]);
        let [total, dloss] = columns.map(|x| B::float_reshape(x, column.clone()));
        let logits = widen::<B>(logits);
        let hits = one_hot::<B>(&logits, targets, first_class);
        let probs = B::float_exp(B::float_sub(logits, total));
        cast::<B>(B::float_mul(B::float_sub(probs, hits), dloss), dtype)
    }
}

pub(super) struct Plain;

impl<B: Backend> Steps<B> for Plain {}

/// One where a column is its row's target, and zero elsewhere.
fn one_hot<B: Backend>(
    logits: &FloatTensor<B>,
    targets: FloatTensor<B>,
    first_class: usize,
) -> FloatTensor<B> {
    let [rows, columns] = logits.shape().dims();
    let classes = (first_class..first_class + columns).map(|class| class as f64);
    let classes = constant::<B>(classes.collect(), Shape::new([1, columns]), &targets);
    let targets = B::float_reshape(targets, Shape::new([rows, 1]));
    let hits = B::float_equal(targets, classes, bool_dtype(logits));
    B::bool_into_float(hits, logits.dtype().into())
}

/// Blocks of the weight's rows, each with the class of its first row and its logits.
fn logits<'a, B: Backend, S: Steps<B>>(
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

pub(super) fn forward<B: Backend, S: Steps<B>>(
    call: &CrossEntropy,
    [hidden, weight, targets]: [FloatTensor<B>; 3],
) -> Vec<FloatTensor<B>> {
    let (totals, picked): (Vec<_>, Vec<_>) = logits::<B, S>(&hidden, &weight, call.first_class)
        .map(|(first, _, logits)| S::logit_sums(logits, targets.clone(), first).into())
        .unzip();
    let total = log_sum_exp::<B>(join::<B>(totals, 1), 1);
    let picked = B::float_sum_dim(join::<B>(picked, 1), 1);
    let as_vector = |column| B::float_reshape(column, targets.shape());
    vec![as_vector(total), as_vector(picked)]
}

pub(super) fn backward<B: Backend, S: Steps<B>>(
    call: &CrossEntropyBackward,
    [hidden, weight, rows @ ..]: [FloatTensor<B>; 5],
) -> Vec<FloatTensor<B>> {
    let first_class = call.forward.first_class;
    let mut dhidden = None;
    // Lazy, so that one block of logits exists at a time.
    let parts = logits::<B, S>(&hidden, &weight, first_class).map(|(first, block, logits)| {
        let dlogits = S::logit_gradients(logits, rows.clone(), first);
        if call.wants_hidden {
            dhidden = Some(S::add_matmul(dhidden.take(), dlogits.clone(), block));
        }
        B::float_transpose(dlogits)
    });
    let dweight = if call.wants_weight {
        Some(S::stacked_matmuls(parts, &hidden, weight.shape()[0]))
    } else {
        parts.for_each(drop);
        None
    };
    let dhidden = dhidden.map(|sum| B::float_cast(sum, hidden.dtype().into()));
    dhidden.into_iter().chain(dweight).collect()
}
