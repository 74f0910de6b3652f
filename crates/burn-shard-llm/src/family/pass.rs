//! What a forward pass does alike in every family.
//!
//! Between blocks, activations are `[rows × tokens, width]`. With three dimensions, Burn may compute
//! a whole weight gradient for every row before it adds them up.

use burn::prelude::*;
use burn_shard::ops::{self, Attention};

use super::{Inputs, Packing, Rotary, RotaryConfig, Table, TableWeight};

/// One block's keys and values so far, as `[rows, tokens, heads, head_dim]`.
type Past = Option<[Tensor<4>; 2]>;

/// The keys and values of the tokens that a model has seen.
#[derive(Debug, Default)]
pub(crate) struct Cache {
    pub tokens: usize,
    blocks: Vec<Past>,
}

/// How a forward pass is run.
#[derive(Debug)]
pub(crate) enum Mode<'a> {
    Plain,
    Recompute,
    Cached(&'a mut Cache),
}

/// One forward pass of a [`Family`](super::Family): its tokens, and their positions. Its rows may be
/// packed, or follow tokens that are in a cache, which the family need not know.
///
/// The [module](crate::family) has an example. With learnt positions, a pass begins like this:
///
/// ```
/// # use burn::prelude::*;
/// # use burn_shard_llm::family::{Pass, Table};
/// fn embed(pass: &Pass<'_>, tokens: &Table, positions: &Table) -> Tensor<3> {
///     pass.embed(tokens) + pass.embed_positions(positions)
/// }
/// ```
#[derive(Debug)]
pub struct Pass<'a> {
    inputs: Inputs,
    mode: Mode<'a>,
}

impl<'a> Pass<'a> {
    pub(crate) fn new(inputs: Inputs, mode: Mode<'a>) -> Self {
        Self { inputs, mode }
    }

    /// The embedded tokens, as `[rows, tokens, width]`.
    pub fn embed(&self, table: &Table) -> Tensor<3> {
        let embedded = TableWeight::of(table).embed(self.inputs.ids.clone());
        match &self.inputs.offset {
            Some(offset) => offset.clone().cast(embedded.dtype()) + embedded,
            None => embedded,
        }
    }

    /// Each token's row of a table of positions, to be added to the embedded tokens.
    ///
    /// # Panics
    ///
    /// If a row has more tokens than the table has positions.
    pub fn embed_positions(&self, table: &Table) -> Tensor<3> {
        let table = table.weight.val();
        self.check_length(table.dims()[0]);
        match &self.inputs.packing {
            Some(packing) => ops::embedding(table, packing.positions.clone()),
            None => table.narrow(0, self.start(), self.longest()).unsqueeze(),
        }
    }

    /// The rotary embedding at the tokens' positions, for heads of this width.
    pub fn rotary(&self, config: &RotaryConfig, head_dim: usize) -> Rotary {
        let positions = self.start()..self.start() + self.longest();
        let tables = config.tables(positions, head_dim, &self.inputs.ids.device());
        Rotary::new(tables, self.inputs.packing.as_ref())
    }

    /// Takes the embedded tokens through the blocks. `forward` gets a block and its input, which like
    /// its result is `[rows × tokens, width]`. Under recomputation it runs again in the backward pass.
    pub fn blocks<B: Module + 'static>(
        mut self,
        blocks: &[B],
        embedded: Tensor<3>,
        forward: impl Fn(&B, Tensor<2>, BlockPass<'_>) -> Tensor<2> + Clone + Send + 'static,
    ) -> Tensor<2> {
        let rows = embedded.dims()[0];
        let packing = self.inputs.packing;
        let run = move |block: &B, index, hidden, past: Option<&mut Past>| {
            let pass = BlockPass {
                index,
                rows,
                window: None,
                packing: packing.as_ref(),
                past,
            };
            forward(block, hidden, pass)
        };
        let mut hidden = embedded.flatten(0, 1);
        for (index, block) in blocks.iter().enumerate() {
            hidden = match &mut self.mode {
                Mode::Plain => run(block, index, hidden, None),
                Mode::Recompute => {
                    let run = run.clone();
                    ops::recompute(block, hidden, move |block, x| run(block, index, x, None))
                }
                Mode::Cached(cache) => {
                    cache.blocks.resize(blocks.len(), None);
                    run(block, index, hidden, Some(&mut cache.blocks[index]))
                }
            };
        }
        hidden
    }

    pub(crate) fn check_length(&self, limit: usize) {
        let end = self.start() + self.longest();
        assert!(
            end <= limit,
            "a row has {end} tokens, but the model takes {limit}"
        );
    }

    /// The position of the first token.
    fn start(&self) -> usize {
        match &self.mode {
            Mode::Cached(cache) => cache.tokens,
            _ => 0,
        }
    }

    /// The most tokens in a row.
    fn longest(&self) -> usize {
        match &self.inputs.packing {
            Some(packing) => packing.longest,
            None => self.inputs.ids.dims()[1],
        }
    }
}

/// One block's part in a [`Pass`]. The [module](crate::family) has an example.
///
/// ```
/// # use burn_shard_llm::family::BlockPass;
/// /// Some models scale a block's scores by its depth.
/// fn scale(pass: &BlockPass<'_>) -> f64 {
///     1.0 / (pass.index() + 1) as f64
/// }
/// ```
#[derive(Debug)]
pub struct BlockPass<'a> {
    index: usize,
    rows: usize,
    window: Option<usize>,
    packing: Option<&'a Packing>,
    past: Option<&'a mut Past>,
}

impl BlockPass<'_> {
    /// The block's number, from 0.
    pub fn index(&self) -> usize {
        self.index
    }

    /// With a window, [`attend`](BlockPass::attend) lets each token see only that many, itself among
    /// them. Set [`Architecture::applies_window`](super::Architecture::applies_window) too.
    ///
    /// ```
    /// # use burn_shard_llm::family::BlockPass;
    /// /// Every other block slides.
    /// fn alternate(pass: BlockPass<'_>) -> BlockPass<'_> {
    ///     let window = pass.index().is_multiple_of(2).then_some(512);
    ///     pass.with_window(window)
    /// }
    /// ```
    ///
    /// # Panics
    ///
    /// If the window is 0.
    #[must_use]
    pub fn with_window(self, window: Option<usize>) -> Self {
        assert_ne!(window, Some(0), "a token must see itself");
        Self { window, ..self }
    }

    /// From `[rows × tokens, heads × head_dim]` to `[rows, tokens, heads, head_dim]`.
    pub fn split_heads(&self, x: Tensor<2>, head_dim: usize) -> Tensor<4> {
        let [count, width] = x.dims();
        x.reshape([self.rows, count / self.rows, width / head_dim, head_dim])
    }

    /// Causal attention within each row, as `[rows × tokens, heads × head_dim]`. The scores are
    /// multiplied by `scale`. The keys and values may have fewer heads than the queries.
    pub fn attend(self, q: Tensor<4>, mut k: Tensor<4>, mut v: Tensor<4>, scale: f64) -> Tensor<2> {
        if let Some(past) = self.past {
            if let Some([keys, values]) = past.take() {
                k = Tensor::cat(vec![keys, k], 1);
                v = Tensor::cat(vec![values, v], 1);
            }
            *past = Some([k.clone(), v.clone()]);
        }
        let [rows, tokens, heads, head_dim] = q.dims();
        let mut attention = Attention::causal(scale);
        if let Some(window) = self.window {
            attention = attention.with_window(window);
        }
        if let Some(packing) = self.packing {
            attention = attention.with_packed_rows(&packing.rows);
        }
        let attended = attention.forward_by_token(q, k, v);
        attended.reshape([rows * tokens, heads * head_dim])
    }
}
