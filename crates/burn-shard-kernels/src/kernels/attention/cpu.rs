//! A task takes one key head of one of the rows that share a sequence. Only one block's scores exist at
//! a time, and the backward pass computes them again.

use std::ops::Range;

use burn_shard_matmul::{Matrix, Write};

use super::{FusedAttention, FusedAttentionBackward, Heads, with_starts};
use crate::{
    cpu::{casts::write, prelude::*},
    floats::blocks,
};

/// Queries in a block. Its keys stop at its last query, so smaller blocks skip more of them.
const QUERIES: usize = 32;

/// Some of a row's tokens, and their query heads that share a key head.
struct Task {
    heads: Heads,
    causal: FusedAttention,
    row: usize,
    key_head: usize,
    queries: Range<usize>,
    keys: Range<usize>,
    /// The first key of each query, counted from the task's first. They rise in a sliding window.
    starts: Vec<usize>,
}

struct QueryBlock<'a> {
    /// Its place in a packed tensor.
    packed: Range<usize>,
    /// Where its first key is in a packed tensor.
    first_key: usize,
    /// The number of keys.
    seen: usize,
    q: Matrix<'a>,
    k: Matrix<'a>,
    v: Matrix<'a>,
    probs: &'a [f32],
    /// One for each row of those.
    log_sums: &'a [f32],
}

impl Task {
    fn all(causal: FusedAttention, heads: Heads, starts: Option<FlexTensor>) -> Vec<Self> {
        let zeros = vec![0.0; heads.queries];
        let mut tasks = Vec::new();
        for row in 0..heads.rows {
            let starts = match &starts {
                Some(starts) => &starts.storage::<f32>()[row * heads.queries..][..heads.queries],
                None => &zeros,
            };
            let starts: Vec<_> = starts.iter().map(|start| *start as usize).collect();
            // A query that sees no key before its own shares none with earlier queries.
            let is_first = |query: &usize| starts[*query] == causal.offset + query;
            let ends = (1..heads.queries).filter(is_first).chain([heads.queries]);
            let mut queries = 0..0;
            for end in ends {
                queries = queries.end..end;
                let run = &starts[queries.clone()];
                tasks.extend((0..heads.groups).map(|key_head| Self {
                    heads,
                    causal,
                    row,
                    key_head,
                    queries: queries.clone(),
                    keys: run[0]..causal.offset + queries.end,
                    starts: run.iter().map(|start| start - run[0]).collect(),
                }));
            }
        }
        tasks
    }

    /// Where this task's heads of these tokens are in a tensor of this shape.
    fn runs(&self, shape: &Shape, tokens: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let len = shape[1];
        let groups = self.heads.groups;
        let run = shape[2..].iter().product::<usize>() / groups;
        tokens.clone().map(move |token| {
            let start = ((self.row * len + token) * groups + self.key_head) * run;
            start..start + run
        })
    }

    /// This task's part of `x`, as `[tokens × heads, width]`.
    fn pack<T: Value>(&self, x: &FlexTensor, tokens: &Range<usize>) -> Vec<f32> {
        let run = x.shape()[2] / self.heads.groups * self.heads.width;
        let (values, mut packed) = (x.storage::<T>(), vec![0.0; tokens.len() * run]);
        vectorised!({
            for (run, packed) in self
                .runs(&x.shape(), tokens)
                .zip(packed.chunks_exact_mut(run))
            {
                write(&values[run], packed);
            }
        });
        packed
    }

    /// Gives `work` each block of the task, with its softmax.
    fn each_block<T: Value>(
        &self,
        [q, k, v]: [&FlexTensor; 3],
        mut work: impl FnMut(QueryBlock<'_>),
    ) {
        let Heads { group, width, .. } = self.heads;
        let q = self.pack::<T>(q, &self.queries);
        let [k, v] = [k, v].map(|x| self.pack::<T>(x, &self.keys));
        let earlier = self.keys.len() - self.queries.len();
        let scale = self.causal.scale as f32;
        let mut probs = Vec::new();
        let mut log_sums = Vec::new();
        for tokens in blocks(self.queries.len(), QUERIES) {
            let starts = &self.starts[tokens.clone()];
            let first = earlier + tokens.start - starts[0];
            let seen = earlier + tokens.end - starts[0];
            let first_key = starts[0] * width;
            let packed = tokens.start * group * width..tokens.end * group * width;
            let [k, v] = [&k, &v].map(|x| Matrix::dense(&x[first_key..][..seen * width], width));
            let q = Matrix::dense(&q[packed.clone()], width);
            probs.resize(tokens.len() * group * seen, 0.0);
            log_sums.resize(tokens.len() * group, 0.0);
            q.multiply(&k.clone().transposed(), scale, Write::Replace, &mut probs);
            vectorised!({
                for (index, scores) in probs.chunks_exact_mut(seen).enumerate() {
                    // Whole rows have no scalar tail.
                    scores[first + index / group + 1..].fill(f32::NEG_INFINITY);
                    scores[..starts[index / group] - starts[0]].fill(f32::NEG_INFINITY);
                    let (largest, sum) = exponentiate(scores);
                    log_sums[index] = largest + sum.ln();
                    let inverse = sum.recip();
                    scores.iter_mut().for_each(|value| *value *= inverse);
                }
            });
            work(QueryBlock {
                packed,
                first_key,
                seen,
                q,
                k,
                v,
                probs: &probs,
                log_sums: &log_sums,
            });
        }
    }

    /// A packed tensor of zeros, like the queries.
    fn zeros(&self) -> Vec<f32> {
        vec![0.0; self.queries.len() * self.heads.group * self.heads.width]
    }

    fn forward<T: Value>(&self, qkv: [&FlexTensor; 3]) -> (Vec<f32>, Vec<f32>) {
        let mut y = self.zeros();
        let mut log_sums = Vec::new();
        self.each_block::<T>(qkv, |block| {
            let probs = Matrix::dense(block.probs, block.seen);
            probs.multiply(&block.v, 1.0, Write::Replace, &mut y[block.packed]);
            log_sums.extend(block.log_sums);
        });
        (y, log_sums)
    }

    fn backward<T: Value>(
        &self,
        qkv: [&FlexTensor; 3],
        dy: &FlexTensor,
    ) -> (Vec<f32>, (Vec<f32>, Vec<f32>)) {
        let width = self.heads.width;
        let scale = self.causal.scale as f32;
        let dy = self.pack::<T>(dy, &self.queries);
        let mut dq = self.zeros();
        let [mut dk, mut dv] = [(); 2].map(|()| vec![0.0; self.keys.len() * width]);
        let mut dscores = Vec::new();
        self.each_block::<T>(qkv, |block| {
            let QueryBlock { seen, probs, .. } = block;
            let dy = Matrix::dense(&dy[block.packed.clone()], width);
            let by_key = Matrix::dense(probs, seen).transposed();
            by_key.multiply(&dy, 1.0, Write::Add, &mut dv[block.first_key..]);
            dscores.resize(probs.len(), 0.0);
            dy.multiply(&block.v.transposed(), 1.0, Write::Replace, &mut dscores);
            vectorised!({
                for (grads, probs) in dscores.chunks_exact_mut(seen).zip(probs.chunks_exact(seen)) {
                    let mean = dot(grads, probs);
                    for (grad, prob) in grads.iter_mut().zip(probs) {
                        *grad = prob * (*grad - mean);
                    }
                }
            });
            let dscores = Matrix::dense(&dscores, seen);
            dscores.multiply(&block.k, scale, Write::Replace, &mut dq[block.packed]);
            let by_key = dscores.transposed();
            by_key.multiply(&block.q, scale, Write::Add, &mut dk[block.first_key..]);
        });
        (dq, (dk, dv))
    }
}

/// Adds up the tasks' packed results, in a tensor of this shape.
fn unpack(
    tasks: &[Task],
    parts: Vec<Vec<f32>>,
    tokens: fn(&Task) -> &Range<usize>,
    shape: Shape,
) -> FlexTensor {
    let mut values = vec![0.0f32; shape.num_elements()];
    for (task, part) in tasks.iter().zip(parts) {
        let packed = part.chunks_exact(part.len() / tokens(task).len());
        for (run, packed) in task.runs(&shape, tokens(task)).zip(packed) {
            for (sum, value) in values[run].iter_mut().zip(packed) {
                *sum += value;
            }
        }
    }
    from_values(values, shape)
}

impl OnCpu for FusedAttention {
    fn on_cpu<T: Value>(&self, inputs: Vec<FlexTensor>) -> Vec<FlexTensor> {
        let ([q, k, v], starts) = with_starts(inputs);
        let tasks = Task::all(*self, Heads::of(&q, &k), starts);
        let parts = tasks.par_iter().map(|task| task.forward::<T>([&q, &k, &v]));
        let (y, log_sums) = parts.unzip();
        let by_head = q.shape()[..3].to_vec().into();
        vec![
            unpack(&tasks, y, |task| &task.queries, q.shape()),
            unpack(&tasks, log_sums, |task| &task.queries, by_head),
        ]
    }
}

impl OnCpu for FusedAttentionBackward {
    fn on_cpu<T: Value>(&self, inputs: Vec<FlexTensor>) -> Vec<FlexTensor> {
        let ([q, k, v, _, _, dy], starts) = with_starts(inputs);
        let tasks = Task::all(self.0, Heads::of(&q, &k), starts);
        let run = |task: &Task| task.backward::<T>([&q, &k, &v], &dy);
        let (dq, (dk, dv)) = tasks.par_iter().map(run).unzip();
        vec![
            unpack(&tasks, dq, |task| &task.queries, q.shape()),
            unpack(&tasks, dk, |task| &task.keys, k.shape()),
            unpack(&tasks, dv, |task| &task.keys, v.shape()),
        ]
    }
}
