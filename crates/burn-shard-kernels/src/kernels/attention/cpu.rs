//! A task takes one key head of one of the rows that share a sequence. Only one block's scores exist at
//! a time, and the backward pass computes them again.

use std::ops::Range;

use burn_backend::ops::FloatTensorOps;
use burn_flex::Flex;
use burn_shard_matmul::{Matrix, Write};

use super::{Extras, FusedAttention, FusedAttentionBackward, Heads, as_booleans, dropout::Dropout};
use crate::{
    cpu::{casts::write, prelude::*},
    floats::{self, blocks},
};

/// Queries in a block whose keys depend on its queries. Smaller blocks skip more keys.
const BOUNDED_QUERIES: usize = 32;
/// Queries in a block that sees every key. Larger blocks read the keys less often.
const QUERIES: usize = if cfg!(test) { 16 } else { 128 };

/// What the tasks of a call share.
struct Call {
    options: FusedAttention,
    heads: Heads,
    qkv: [FlexTensor; 3],
    extras: Extras<Table>,
}

/// One of the [`Extras`], which is read where it lies.
struct Table {
    tensor: FlexTensor,
    /// Of the rows, the queries and the heads. It is 0 where one line serves all.
    strides: [usize; 3],
}

impl Table {
    /// Returns booleans or `f32`, with a contiguous last dimension. It does not copy what `expand` repeats.
    fn prepare(tensor: FlexTensor) -> FlexTensor {
        let dtype = match tensor.dtype() {
            flag @ DType::Bool(_) => flag,
            _ => DType::F32,
        };
        let strides = tensor.layout().strides().to_vec();
        let (last, outer) = strides.split_last().expect("it has dimensions");
        if tensor.dtype() == dtype && *last == 1 && outer.iter().all(|stride| *stride >= 0) {
            return tensor;
        }
        let shape = tensor.shape();
        let repeated = (0..outer.len()).filter(|dim| outer[*dim] == 0);
        let compact = repeated.fold(tensor, |x, dim| x.narrow(dim, 0, 1));
        Flex::float_expand(dense(floats::cast::<Flex>(compact, dtype)), shape)
    }

    fn new(tensor: FlexTensor) -> Self {
        let stride = |dim: usize| match tensor.shape().get(dim) {
            None | Some(1) => 0,
            Some(_) => tensor.layout().strides()[dim].unsigned_abs(),
        };
        Self {
            strides: [0, 1, 2].map(stride),
            tensor,
        }
    }

    /// Returns where the line of a row, a query and a head starts.
    fn offset(&self, place: [usize; 3]) -> usize {
        let steps = place.iter().zip(self.strides).map(|(at, by)| at * by);
        self.tensor.layout().start_offset() + steps.sum::<usize>()
    }

    /// Returns the values from the start of a line on.
    fn line(&self, place: [usize; 3]) -> &[f32] {
        &self.tensor.storage()[self.offset(place)..]
    }

    /// Like [`Self::line`], for a mask.
    fn flags(&self, place: [usize; 3]) -> &[u8] {
        &self.tensor.bytes()[self.offset(place)..]
    }
}

impl Call {
    fn new(options: FusedAttention, qkv: [FlexTensor; 3], mut extras: Extras<FlexTensor>) -> Self {
        extras.mask = extras.mask.map(as_booleans::<Flex>).map(Table::prepare);
        Self {
            options,
            heads: Heads::of(&qkv[0], &qkv[1]),
            qkv,
            extras: extras.map(Table::new),
        }
    }

    /// Returns the keys that a query sees, unless they are masked.
    fn bounds(&self, row: usize, query: usize) -> Range<usize> {
        let read = |table: &Table| table.line([row, query, 0])[0] as usize;
        let end = match self.options.is_causal {
            true => self.options.offset + query + 1,
            false => self.extras.ends.as_ref().map_or(self.heads.keys, read),
        };
        self.extras.starts.as_ref().map_or(0, read)..end
    }

    fn tasks(&self) -> Vec<Task<'_>> {
        let mut tasks = Vec::new();
        for row in 0..self.heads.rows {
            let bounds = Vec::from_iter((0..self.heads.queries).map(|at| self.bounds(row, at)));
            let mut queries = 0..0;
            // A task ends where the next query shares no key with it.
            for run in bounds.chunk_by(|earlier, later| later.start < earlier.end) {
                queries = queries.end..queries.end + run.len();
                tasks.extend((0..self.heads.groups).map(|key_head| Task {
                    call: self,
                    row,
                    key_head,
                    queries: queries.clone(),
                    keys: run[0].start..run[run.len() - 1].end,
                    bounds: run.to_vec(),
                }));
            }
        }
        tasks
    }
}

/// Some of a row's tokens, and their query heads that share a key head. A *line* is one head of one query.
struct Task<'a> {
    call: &'a Call,
    row: usize,
    key_head: usize,
    queries: Range<usize>,
    keys: Range<usize>,
    /// The keys that each query sees.
    bounds: Vec<Range<usize>>,
}

struct QueryBlock<'a> {
    /// Among the task's.
    lines: Range<usize>,
    /// Those that any of its queries sees.
    keys: Range<usize>,
    q: Matrix<'a>,
    k: Matrix<'a>,
    v: Matrix<'a>,
    /// For each line and key.
    scores: &'a mut [f32],
    /// The derivative of the soft cap for each score, if there is one.
    slopes: &'a [f32],
}

/// A task's parts of the gradients, packed.
struct Gradients {
    dq: Vec<f32>,
    dk: Vec<f32>,
    dv: Vec<f32>,
    /// For each of its lines and keys, if it is wanted.
    dbias: Vec<f32>,
}

impl Task<'_> {
    fn lines(&self) -> usize {
        self.queries.len() * self.call.heads.group
    }

    /// Returns the row, the query and the head of a line.
    fn place(&self, line: usize) -> [usize; 3] {
        let group = self.call.heads.group;
        let query = self.queries.start + line / group;
        [self.row, query, self.key_head * group + line % group]
    }

    /// Where this task's heads of these tokens are in a tensor of this shape.
    fn runs(&self, shape: &Shape, tokens: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let len = shape[1];
        let groups = self.call.heads.groups;
        let run = shape[2..].iter().product::<usize>() / groups;
        tokens.clone().map(move |token| {
            let start = ((self.row * len + token) * groups + self.key_head) * run;
            start..start + run
        })
    }

    /// This task's part of `x`, as `[tokens × heads, width]`.
    fn pack<T: Value>(&self, x: &FlexTensor, tokens: &Range<usize>) -> Vec<f32> {
        let run = x.shape()[2..].iter().product::<usize>() / self.call.heads.groups;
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

    /// Gives `work` each block of the task, with its scores.
    fn each_block<T: Value>(&self, mut work: impl FnMut(QueryBlock<'_>)) {
        let Call { options, qkv, .. } = self.call;
        let Heads { group, width, .. } = self.call.heads;
        let q = self.pack::<T>(&qkv[0], &self.queries);
        let [k, v] = [&qkv[1], &qkv[2]].map(|x| self.pack::<T>(x, &self.keys));
        let size = match options.is_causal || options.reach.is_some() {
            true => BOUNDED_QUERIES,
            false => QUERIES,
        };
        let mut scores = Vec::new();
        let mut slopes = Vec::new();
        for tokens in blocks(self.queries.len(), size) {
            let lines = tokens.start * group..tokens.end * group;
            let keys = self.bounds[tokens.start].start..self.bounds[tokens.end - 1].end;
            let packed =
                (keys.start - self.keys.start) * width..(keys.end - self.keys.start) * width;
            let [k, v] = [&k, &v].map(|x| Matrix::dense(&x[packed.clone()], width));
            let q = Matrix::dense(&q[lines.start * width..lines.end * width], width);
            scores.resize(lines.len() * keys.len(), 0.0);
            let scale = options.scale as f32;
            q.multiply(&k.clone().transposed(), scale, Write::Replace, &mut scores);
            vectorised!({
                if let Some(softcap) = options.softcap {
                    slopes.resize(scores.len(), 0.0);
                    cap(&mut scores, &mut slopes, softcap as f32);
                }
                for (line, scores) in lines.clone().zip(scores.chunks_exact_mut(keys.len())) {
                    self.adjust(scores, line, keys.start);
                }
            });
            work(QueryBlock {
                lines,
                keys,
                q,
                k,
                v,
                scores: &mut scores,
                slopes: &slopes,
            });
        }
    }

    /// Applies the bias, the mask and the bounds to a line's scores from `first_key` on.
    #[inline(always)]
    fn adjust(&self, scores: &mut [f32], line: usize, first_key: usize) {
        if let Some(bias) = &self.call.extras.bias {
            let bias = &bias.line(self.place(line))[first_key..];
            for (score, bias) in scores.iter_mut().zip(bias) {
                *score += bias;
            }
        }
        if let Some(score) = self.call.options.masked_score {
            self.fill_masked(scores, line, first_key, score as f32);
        }
        // Whole lines have no scalar tail.
        let bounds = &self.bounds[line / self.call.heads.group];
        scores[bounds.end - first_key..].fill(f32::NEG_INFINITY);
        scores[..bounds.start - first_key].fill(f32::NEG_INFINITY);
    }

    #[inline(always)]
    fn fill_masked(&self, values: &mut [f32], line: usize, first_key: usize, fill: f32) {
        if let Some(mask) = &self.call.extras.mask {
            let mask = &mask.flags(self.place(line))[first_key..];
            for (value, mask) in values.iter_mut().zip(mask) {
                *value = if *mask != 0 { fill } else { *value };
            }
        }
    }

    #[inline(always)]
    fn apply_dropout(&self, values: &mut [f32], line: usize, first_key: usize) {
        if let Some(seeds) = &self.call.extras.seeds {
            let dropout = Dropout::of(&self.call.options);
            let seed = seeds.line(self.place(line))[0] as u32;
            for (index, value) in values.iter_mut().enumerate() {
                *value *= dropout.factor(seed, (first_key + index) as u32);
            }
        }
    }

    /// Returns the task's parts of `y` and of the log-sum-exps.
    fn forward<T: Value>(&self) -> (Vec<f32>, Vec<f32>) {
        let width = self.call.heads.width;
        let mut y = vec![0.0; self.lines() * width];
        let mut log_sums = Vec::new();
        self.each_block::<T>(|block| {
            let seen = block.keys.len();
            vectorised!({
                for (line, scores) in (block.lines.clone()).zip(block.scores.chunks_exact_mut(seen))
                {
                    let (largest, sum) = exponentiate(scores);
                    let sum = normalize(scores, sum);
                    match self.call.options.adjusts_scores() {
                        true => log_sums.extend([largest, sum.ln()]),
                        false => log_sums.push(largest + sum.ln()),
                    }
                    self.apply_dropout(scores, line, block.keys.start);
                }
            });
            let y = &mut y[block.lines.start * width..];
            Matrix::dense(block.scores, seen).multiply(&block.v, 1.0, Write::Replace, y);
        });
        (y, log_sums)
    }

    fn backward<T: Value>(&self, [log_sums, dy]: [&FlexTensor; 2], wants_bias: bool) -> Gradients {
        let width = self.call.heads.width;
        let scale = self.call.options.scale as f32;
        let terms = self.call.options.terms();
        let log_sums = self.pack::<f32>(log_sums, &self.queries);
        let dy = self.pack::<T>(dy, &self.queries);
        let mut grads = Gradients {
            dq: vec![0.0; self.lines() * width],
            dk: vec![0.0; self.keys.len() * width],
            dv: vec![0.0; self.keys.len() * width],
            dbias: vec![0.0; usize::from(wants_bias) * self.lines() * self.keys.len()],
        };
        let mut dscores = Vec::new();
        self.each_block::<T>(|block| {
            let QueryBlock { lines, keys, .. } = block;
            let skipped = keys.start - self.keys.start;
            let dy_block = Matrix::dense(&dy[lines.start * width..lines.end * width], width);
            dscores.resize(block.scores.len(), 0.0);
            dy_block.multiply(&block.v.transposed(), 1.0, Write::Replace, &mut dscores);
            vectorised!({
                let scores = block.scores.chunks_exact_mut(keys.len());
                let both = scores.zip(dscores.chunks_exact_mut(keys.len()));
                for (line, (scores, dscores)) in lines.clone().zip(both) {
                    let shift = log_sums[line * terms];
                    scores
                        .iter_mut()
                        .for_each(|score| *score = exp(*score - shift));
                    normalize(scores, total(scores));
                    self.apply_dropout(dscores, line, keys.start);
                    let mean = dot(scores, dscores);
                    for (grad, probability) in dscores.iter_mut().zip(scores.iter()) {
                        *grad = probability * (*grad - mean);
                    }
                    self.apply_dropout(scores, line, keys.start);
                    self.fill_masked(dscores, line, keys.start, 0.0);
                    if wants_bias {
                        let start = line * self.keys.len() + skipped;
                        grads.dbias[start..][..keys.len()].copy_from_slice(dscores);
                    }
                }
                for (grad, slope) in dscores.iter_mut().zip(block.slopes) {
                    *grad *= slope;
                }
            });
            let weights = Matrix::dense(block.scores, keys.len()).transposed();
            weights.multiply(&dy_block, 1.0, Write::Add, &mut grads.dv[skipped * width..]);
            let dscores = Matrix::dense(&dscores, keys.len());
            let dq = &mut grads.dq[lines.start * width..];
            dscores.multiply(&block.k, scale, Write::Replace, dq);
            let dk = &mut grads.dk[skipped * width..];
            dscores
                .transposed()
                .multiply(&block.q, scale, Write::Add, dk);
        });
        grads
    }

    /// Adds a packed result for these tokens to a dense tensor.
    fn unpack(&self, packed: &[f32], tokens: &Range<usize>, sum: &mut FlexTensor) {
        let shape = sum.shape();
        let values = sum.storage_mut();
        let packed = packed.chunks_exact(packed.len() / tokens.len());
        for (run, packed) in self.runs(&shape, tokens).zip(packed) {
            add(packed, &mut values[run]);
        }
    }

    fn unpack_bias(&self, packed: &[f32], sum: &mut Table) {
        for (line, packed) in packed.chunks_exact(self.keys.len()).enumerate() {
            let start = sum.offset(self.place(line)) + self.keys.start;
            add(packed, &mut sum.tensor.storage_mut()[start..]);
        }
    }
}

/// Divides a line's powers by their sum, and returns that, or 1 for a query that sees no key.
#[inline(always)]
fn normalize(powers: &mut [f32], sum: f32) -> f32 {
    let sum = if sum == 0.0 { 1.0 } else { sum };
    let inverse = sum.recip();
    powers.iter_mut().for_each(|value| *value *= inverse);
    sum
}

/// Applies a soft cap, and notes its derivatives.
#[inline(always)]
fn cap(scores: &mut [f32], slopes: &mut [f32], softcap: f32) {
    for (score, slope) in scores.iter_mut().zip(slopes) {
        let x = *score / softcap;
        // Near 0 the sigmoid would lose digits, and a short series does not.
        let terms = [62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0];
        let series = x * terms.iter().fold(0.0, |sum, term| sum * x * x + term);
        let by_sigmoid = 2.0 * sigmoid(2.0 * x) - 1.0;
        let tanh = if x.abs() < 0.25 { series } else { by_sigmoid };
        *score = softcap * tanh;
        *slope = 1.0 - tanh * tanh;
    }
}

fn add(values: &[f32], sums: &mut [f32]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += value;
    }
}

fn zeros(shape: Shape) -> FlexTensor {
    from_values(vec![0.0f32; shape.num_elements()], shape)
}

impl OnCpu for FusedAttention {
    fn prepare(index: usize, input: FlexTensor, dtype: DType) -> FlexTensor {
        match index {
            ..3 => dense(cast(input, dtype)),
            _ => Table::prepare(input),
        }
    }

    fn on_cpu<T: Value>(&self, inputs: Vec<FlexTensor>) -> Vec<FlexTensor> {
        let (qkv, extras) = self.unpack(inputs);
        let call = Call::new(*self, qkv, extras);
        let tasks = call.tasks();
        let parts: Vec<_> = tasks.par_iter().map(Task::forward::<T>).collect();
        let shape = call.qkv[0].shape();
        let mut log_sums = zeros(self.shape_of_log_sums(&shape));
        let mut y = zeros(shape);
        for (task, (y_part, log_sums_part)) in tasks.iter().zip(parts) {
            task.unpack(&y_part, &task.queries, &mut y);
            task.unpack(&log_sums_part, &task.queries, &mut log_sums);
        }
        vec![y, log_sums]
    }
}

impl OnCpu for FusedAttentionBackward {
    fn prepare(index: usize, input: FlexTensor, dtype: DType) -> FlexTensor {
        match index {
            ..3 | 4 | 5 => dense(cast(input, dtype)),
            3 => input,
            _ => Table::prepare(input),
        }
    }

    fn on_cpu<T: Value>(&self, inputs: Vec<FlexTensor>) -> Vec<FlexTensor> {
        let ([q, k, v, _, log_sums, dy], extras) = self.forward.unpack(inputs);
        let bias = extras.bias.as_ref().filter(|_| self.wants_bias);
        let mut dbias = bias.map(|bias| Table::new(zeros(bias.shape())));
        let call = Call::new(self.forward, [q, k, v], extras);
        let [mut dq, mut dk, mut dv] = call.qkv.each_ref().map(|x| zeros(x.shape()));
        let tasks = call.tasks();
        // A task's part of the bias's gradient is as large as its scores, so few may exist at once.
        let at_once = match self.wants_bias {
            true => rayon::current_num_threads(),
            false => tasks.len(),
        };
        for tasks in tasks.chunks(at_once) {
            let run = |task: &Task<'_>| task.backward::<T>([&log_sums, &dy], self.wants_bias);
            let parts: Vec<_> = tasks.par_iter().map(run).collect();
            for (task, part) in tasks.iter().zip(parts) {
                task.unpack(&part.dq, &task.queries, &mut dq);
                task.unpack(&part.dk, &task.keys, &mut dk);
                task.unpack(&part.dv, &task.keys, &mut dv);
                if let Some(dbias) = &mut dbias {
                    task.unpack_bias(&part.dbias, dbias);
                }
            }
        }
        let dbias = dbias.map(|table| table.tensor);
        [dq, dk, dv].into_iter().chain(dbias).collect()
    }
}
