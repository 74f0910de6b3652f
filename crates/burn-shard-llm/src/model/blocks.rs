//! What the two families' stacks of blocks share.

use burn::prelude::*;
use burn_shard::{__private::packed_attention, ops};

use super::Packing;

/// One block's keys and values so far, as `[rows, tokens, heads, head_dim]`.
pub(super) type Past = Option<[Tensor<4>; 2]>;

/// The keys and values of the tokens that a model has seen.
#[derive(Default)]
pub(crate) struct Cache {
    pub tokens: usize,
    blocks: Vec<Past>,
}

/// How a forward pass is run.
pub(super) enum Mode<'a> {
    Plain,
    Recompute,
    Cached(&'a mut Cache),
}

impl Mode<'_> {
    /// The position of the first token.
    pub fn start(&self) -> usize {
        match self {
            Self::Cached(cache) => cache.tokens,
            _ => 0,
        }
    }

    /// Takes `[rows × tokens, width]` through the blocks. `forward` also gets each one's index.
    pub fn run<B: Module + 'static>(
        mut self,
        blocks: &[B],
        hidden: Tensor<2>,
        forward: impl Fn(&B, usize, Tensor<2>, Option<&mut Past>) -> Tensor<2> + Clone + Send + 'static,
    ) -> Tensor<2> {
        blocks
            .iter()
            .enumerate()
            .fold(hidden, |hidden, (index, block)| match &mut self {
                Self::Plain => forward(block, index, hidden, None),
                Self::Recompute => {
                    let forward = forward.clone();
                    ops::recompute(block, hidden, move |block, hidden| {
                        forward(block, index, hidden, None)
                    })
                }
                Self::Cached(cache) => {
                    cache.blocks.resize(blocks.len(), None);
                    forward(block, index, hidden, Some(&mut cache.blocks[index]))
                }
            })
    }
}

/// From `[rows × tokens, heads × head_dim]` to `[rows, tokens, heads, head_dim]`.
pub(super) fn by_head(x: Tensor<2>, rows: usize, head_dim: usize) -> Tensor<4> {
    let [count, width] = x.dims();
    x.reshape([rows, count / rows, width / head_dim, head_dim])
}

/// Causal attention, over the past too if there is one, as `[rows × tokens, heads × head_dim]`.
pub(super) fn attend(
    [q, mut k, mut v]: [Tensor<4>; 3],
    scale: f64,
    packing: Option<&Packing>,
    past: Option<&mut Past>,
) -> Tensor<2> {
    if let Some(past) = past {
        if let Some([keys, values]) = past.take() {
            (k, v) = (
                Tensor::cat(vec![keys, k], 1),
                Tensor::cat(vec![values, v], 1),
            );
        }
        *past = Some([k.clone(), v.clone()]);
    }
    let [rows, tokens, heads, head_dim] = q.dims();
    let attended = match packing {
        Some(packing) => {
            packed_attention([q, k, v], scale, packing.starts.clone(), packing.longest)
        }
        None => ops::causal_attention(q, k, v, scale),
    };
    attended.reshape([rows * tokens, heads * head_dim])
}
