//! Causal attention that never holds all its scores.

mod blocked;
mod cpu;
#[cfg(feature = "cube")]
mod cube;
#[cfg(feature = "cuda")]
pub(crate) mod flash;

use crate::descriptor::prelude::*;

/// Causal attention of `[q, k, v]`, each `[rows, tokens, heads, width]`. A head of `k` and `v` serves a
/// group of consecutive heads of `q`.
///
/// It gives `[y, log_sums]`. The second is `[rows, tokens, heads]`, and has the log-sum-exp of each
/// query's scaled scores.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FusedAttention {
    /// Multiplies the scores.
    pub scale: f64,
    /// The position of the first query. A query sees the keys up to its own position.
    pub offset: usize,
    /// If set, one more input follows. It is `[rows, tokens]` in `f32`, and has the first key that each query
    /// sees. Those never fall along a row, and each query sees from 1 to this many keys.
    ///
    /// That keeps packed rows from attending to each other. In a sliding window, a token's first key is the
    /// later of its row's start and its window's.
    pub reach: Option<usize>,
}

/// `[q, k, v, y, log_sums, dy]`, and the first keys if the forward pass had them, to `[dq, dk, dv]`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FusedAttentionBackward(pub FusedAttention);

impl Descriptor for FusedAttention {
    const RULE: Rule = Rule::Factors("bsh_ b_h_ b_h_ bs -> bsh_ bsh");
    const ACTIVATIONS: &[usize] = &[0, 1, 2];
    const HAS_PRODUCTS: bool = true;

    fn outputs(&self, inputs: &[TensorSpec]) -> Vec<TensorSpec> {
        let queries = &inputs[0];
        vec![queries.clone(), queries.sums(&queries.shape[..3])]
    }

    fn narrow(&mut self, slice: &InputSlice<'_>) {
        if slice.input == 0 && slice.dim == 1 {
            self.offset += slice.range.start;
        }
    }

    fn plain<B: Backend>(&self, inputs: Vec<FloatTensor<B>>) -> Vec<FloatTensor<B>> {
        blocked::forward::<B, blocked::Plain>(*self, inputs)
    }

    #[cfg(test)]
    fn samples<B: Kernels>(make: &Maker<B>) -> Samples<Self, B> {
        let mut calls = Vec::new();
        let sizes = [
            [1, 1, 1, 1, 1, 2],
            [2, 37, 37, 6, 2, 8],
            [3, 5, 24, 3, 1, 6],
        ];
        for [rows, queries, keys, heads, groups, width] in sizes {
            let key = |phase| make.wave(&[rows, keys, groups, width], phase);
            let qkv = vec![make.wave(&[rows, queries, heads, width], 0), key(1), key(2)];
            // The last keys of the third size are later than every query.
            let offset = (keys - queries) / 2;
            let call = |reach| Self {
                scale: 0.7,
                offset,
                reach,
            };
            calls.push((call(None), qkv.clone()));

            let in_packed_rows = |row: usize, position: usize| position - position % (7 + row % 2);
            let in_a_window = |_: usize, position: usize| position.saturating_sub(7);
            for first_key in [in_packed_rows, in_a_window] {
                let start = |at: usize| first_key(at / queries, offset + at % queries) as f32;
                let starts = make.exact((0..rows * queries).map(start).collect(), &[rows, queries]);
                calls.push((call(Some(8)), [qkv.clone(), vec![starts]].concat()));
            }
        }
        calls
    }
}

impl Descriptor for FusedAttentionBackward {
    const RULE: Rule = Rule::Factors("bsh_ b_h_ b_h_ bsh_ bsh bsh_ bs -> bsh_ b_h_ b_h_");
    const ACTIVATIONS: &[usize] = &[0, 1, 2, 3, 5];
    const HAS_PRODUCTS: bool = true;

    fn outputs(&self, inputs: &[TensorSpec]) -> Vec<TensorSpec> {
        inputs[..3].to_vec()
    }

    fn narrow(&mut self, slice: &InputSlice<'_>) {
        self.0.narrow(slice);
    }

    fn plain<B: Backend>(&self, inputs: Vec<FloatTensor<B>>) -> Vec<FloatTensor<B>> {
        blocked::backward::<B, blocked::Plain>(self.0, inputs)
    }

    #[cfg(test)]
    fn samples<B: Kernels>(make: &Maker<B>) -> Samples<Self, B> {
        let mut calls = Vec::new();
        for (forward, mut inputs) in FusedAttention::samples(make) {
            let saved = B::run_kernel(&forward.into(), inputs.clone());
            let dy = make.wave(&inputs[0].shape(), 3);
            inputs.splice(3..3, saved.into_iter().chain([dy]));
            calls.push((Self(forward), inputs));
        }
        calls
    }
}

/// Splits the inputs into the usual ones and the first keys, if [those follow](FusedAttention::reach).
fn with_starts<T, const N: usize>(mut inputs: Vec<T>) -> ([T; N], Option<T>) {
    let starts = (inputs.len() > N).then(|| inputs.remove(N));
    (fixed(inputs), starts)
}

/// The sizes of an attention, in which each of `groups` key heads serves `group` query heads.
#[derive(Clone, Copy)]
struct Heads {
    rows: usize,
    queries: usize,
    keys: usize,
    groups: usize,
    group: usize,
    width: usize,
}

impl Heads {
    fn of(q: &impl TensorMetadata, k: &impl TensorMetadata) -> Self {
        let [rows, queries, heads, width] = q.shape().dims();
        let [_, keys, groups, _] = k.shape().dims();
        Self {
            rows,
            queries,
            keys,
            groups,
            group: heads / groups,
            width,
        }
    }
}
