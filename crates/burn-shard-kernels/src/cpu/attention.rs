//! Causal attention, with a task for each row and key head. Only one block's scores exist at a
//! time, and the backward pass computes them again.

use burn_backend::TensorMetadata;
use burn_flex::FlexTensor;
use rayon::prelude::*;

use super::{
    from_values,
    lanes::{dot, exponentiate, vectorised},
    matrix::{Matrix, Write},
};
use crate::{
    Causal,
    blocked::{Heads, blocks},
};

/// Queries in a block. Its keys stop at its last query, so smaller blocks skip more of them.
const QUERIES: usize = 32;

/// One row's query heads that share a key head.
struct Task<'a> {
    heads: Heads,
    causal: Causal,
    row: usize,
    key_head: usize,
    k: &'a [f32],
    v: &'a [f32],
}

impl<'a> Task<'a> {
    fn all(causal: Causal, q: &FlexTensor, k: &'a FlexTensor, v: &'a FlexTensor) -> Vec<Self> {
        let heads = Heads::of(q, k);
        let task = |index: usize| {
            let (row, key_head) = (index / heads.groups, index % heads.groups);
            let start = (row * heads.keys * heads.groups + key_head) * heads.width;
            let [k, v] = [k, v].map(|x| &x.storage::<f32>()[start..]);
            Self {
                heads,
                causal,
                row,
                key_head,
                k,
                v,
            }
        };
        (0..heads.rows * heads.groups).map(task).collect()
    }

    /// This task's part of a tensor shaped like the queries, as `[tokens × group, width]`.
    fn pack(&self, x: &FlexTensor) -> Vec<f32> {
        let Heads {
            queries,
            groups,
            group,
            width,
            ..
        } = self.heads;
        let parts = x.storage::<f32>().chunks_exact(group * width);
        let parts = parts.skip(self.row * queries * groups + self.key_head);
        parts
            .step_by(groups)
            .take(queries)
            .collect::<Vec<_>>()
            .concat()
    }

    /// Gives `work` each block's place in a packed tensor, its keys and values, and its softmax.
    fn each_block(&self, q: &[f32], mut work: impl FnMut(Block<'_>)) {
        let Heads {
            queries,
            groups,
            group,
            width,
            ..
        } = self.heads;
        let mut probs = Vec::new();
        for tokens in blocks(queries, QUERIES) {
            let (first, seen) = (
                self.causal.offset + tokens.start,
                self.causal.offset + tokens.end,
            );
            let packed = tokens.start * group * width..tokens.end * group * width;
            let [k, v] =
                [self.k, self.v].map(|x| Matrix::strided(x, [seen, width], groups * width));
            let q = Matrix::dense(&q[packed.clone()], width);
            probs.resize(tokens.len() * group * seen, 0.0);
            q.multiply(
                k.transposed(),
                self.causal.scale as f32,
                Write::Replace,
                &mut probs,
                seen,
            );
            vectorised!({
                for (index, scores) in probs.chunks_exact_mut(seen).enumerate() {
                    let (visible, later) = scores.split_at_mut(first + index / group + 1);
                    let inverse = exponentiate(visible).1.recip();
                    visible.iter_mut().for_each(|value| *value *= inverse);
                    later.fill(0.0);
                }
            });
            work(Block {
                packed,
                seen,
                q,
                k,
                v,
                probs: &probs,
            });
        }
    }
}

struct Block<'a> {
    packed: std::ops::Range<usize>,
    /// The number of keys.
    seen: usize,
    q: Matrix<'a>,
    k: Matrix<'a>,
    v: Matrix<'a>,
    probs: &'a [f32],
}

/// Interleaves the tasks' packed results into a tensor shaped like `like`.
fn unpack(parts: &[Vec<f32>], groups: usize, like: &FlexTensor) -> FlexTensor {
    let (shape, tokens) = (like.shape(), like.shape()[1]);
    let mut values = Vec::with_capacity(shape.num_elements());
    for row in parts.chunks(groups) {
        let run = row[0].len() / tokens;
        for token in 0..tokens {
            for part in row {
                values.extend_from_slice(&part[token * run..][..run]);
            }
        }
    }
    from_values(values, shape)
}

pub(super) fn attention(causal: Causal, [q, k, v]: [FlexTensor; 3]) -> FlexTensor {
    let Heads { groups, width, .. } = Heads::of(&q, &k);
    let run = |task: Task<'_>| {
        let q = task.pack(&q);
        let mut y = vec![0.0; q.len()];
        task.each_block(&q, |block| {
            let probs = Matrix::dense(block.probs, block.seen);
            probs.multiply(block.v, 1.0, Write::Replace, &mut y[block.packed], width);
        });
        y
    };
    let parts: Vec<_> = Task::all(causal, &q, &k, &v)
        .into_par_iter()
        .map(run)
        .collect();
    unpack(&parts, groups, &q)
}

pub(super) fn attention_backward(
    causal: Causal,
    [q, k, v, dy]: [FlexTensor; 4],
) -> [FlexTensor; 3] {
    let (
        Heads {
            keys,
            groups,
            width,
            ..
        },
        scale,
    ) = (Heads::of(&q, &k), causal.scale as f32);
    let run = |task: Task<'_>| {
        let (q, dy) = (task.pack(&q), task.pack(&dy));
        let [mut dq, mut dk, mut dv] = [q.len(), keys * width, keys * width].map(|n| vec![0.0; n]);
        let mut dscores = Vec::new();
        task.each_block(
            &q,
            |Block {
                 packed,
                 seen,
                 q,
                 k,
                 v,
                 probs,
             }| {
                let dy = Matrix::dense(&dy[packed.clone()], width);
                Matrix::dense(probs, seen).transposed().multiply(
                    dy,
                    1.0,
                    Write::Add,
                    &mut dv,
                    width,
                );
                dscores.resize(probs.len(), 0.0);
                dy.multiply(v.transposed(), 1.0, Write::Replace, &mut dscores, seen);
                vectorised!({
                    for (grads, probs) in
                        dscores.chunks_exact_mut(seen).zip(probs.chunks_exact(seen))
                    {
                        let mean = dot(grads, probs);
                        for (grad, prob) in grads.iter_mut().zip(probs) {
                            *grad = prob * (*grad - mean);
                        }
                    }
                });
                let dscores = Matrix::dense(&dscores, seen);
                dscores.multiply(k, scale, Write::Replace, &mut dq[packed], width);
                dscores
                    .transposed()
                    .multiply(q, scale, Write::Add, &mut dk, width);
            },
        );
        (dq, (dk, dv))
    };
    let (dq, (dk, dv)): (Vec<_>, (Vec<_>, Vec<_>)) = Task::all(causal, &q, &k, &v)
        .into_par_iter()
        .map(run)
        .unzip();
    [(dq, q), (dk, k), (dv, v)].map(|(parts, like)| unpack(&parts, groups, &like))
}
