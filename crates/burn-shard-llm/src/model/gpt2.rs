use burn::prelude::*;
use burn_shard::ops;

use super::{
    Activation, ModelConfig, Packing, Table,
    blocks::{Mode, Past, attend, by_head},
    layers::{Layout, Linear, Norm, matrix},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Gpt2Config {
    pub heads: usize,
    pub inner_width: usize,
    pub norm_epsilon: f64,
    pub activation: Activation,
    /// Whether scores are divided by the root of the head's width.
    pub scale_by_width: bool,
    /// Whether they are divided by the number of the block, from 1.
    pub scale_by_depth: bool,
}

#[derive(Module, Debug)]
pub(super) struct Gpt2 {
    pub wte: Table,
    wpe: Table,
    h: Vec<Block>,
    ln_f: Norm,
    #[module(skip)]
    config: Gpt2Config,
}

#[derive(Module, Debug)]
struct Block {
    ln_1: Norm,
    attn: Attention,
    ln_2: Norm,
    mlp: Mlp,
}

#[derive(Module, Debug)]
struct Attention {
    /// Queries, keys and values side by side.
    c_attn: Linear,
    c_proj: Linear,
}

#[derive(Module, Debug)]
struct Mlp {
    c_fc: Linear,
    c_proj: Linear,
}

impl Gpt2Config {
    pub(super) fn init(self, model: &ModelConfig, wte: Table, device: &Device) -> Gpt2 {
        let width = model.width;
        let linear = |from, to| Linear::new([from, to], Layout::InOut, true, device);
        let norm = || Norm::layer(width, self.norm_epsilon, device);
        let block = |_| Block {
            ln_1: norm(),
            attn: Attention {
                c_attn: linear(width, 3 * width),
                c_proj: linear(width, width),
            },
            ln_2: norm(),
            mlp: Mlp {
                c_fc: linear(width, self.inner_width),
                c_proj: linear(self.inner_width, width),
            },
        };
        Gpt2 {
            wte,
            wpe: Table {
                weight: matrix([model.context, width], device),
            },
            h: (0..model.layers).map(block).collect(),
            ln_f: norm(),
            config: self,
        }
    }
}

impl Gpt2 {
    /// From embedded tokens to the final hidden states, as `[rows × tokens, width]`.
    pub fn forward(
        &self,
        embedded: Tensor<3>,
        packing: Option<Packing>,
        mode: Mode<'_>,
    ) -> Tensor<2> {
        let ([rows, tokens, _], config) = (embedded.dims(), self.config);
        let table = self.wpe.weight.val();
        let positions = match &packing {
            Some(packing) => ops::embedding(table, packing.positions.clone()),
            None => table.narrow(0, mode.start(), tokens).unsqueeze(),
        };
        let forward = move |block: &Block, index, hidden, past: Option<&mut Past>| {
            block.forward(&config, rows, index, hidden, packing.as_ref(), past)
        };
        self.ln_f
            .forward(mode.run(&self.h, (embedded + positions).flatten(0, 1), forward))
    }
}

impl Block {
    fn forward(
        &self,
        config: &Gpt2Config,
        rows: usize,
        index: usize,
        hidden: Tensor<2>,
        packing: Option<&Packing>,
        past: Option<&mut Past>,
    ) -> Tensor<2> {
        let width = hidden.dims()[1];
        let (head_dim, mut scale) = (width / config.heads, 1.0);
        if config.scale_by_width {
            scale /= (head_dim as f64).sqrt();
        }
        if config.scale_by_depth {
            scale /= (index + 1) as f64;
        }
        let qkv = self.attn.c_attn.forward(self.ln_1.forward(hidden.clone()));
        let qkv = [0, 1, 2]
            .map(|part| by_head(qkv.clone().narrow(1, part * width, width), rows, head_dim));
        let hidden = hidden + self.attn.c_proj.forward(attend(qkv, scale, packing, past));

        let inner = self.mlp.c_fc.forward(self.ln_2.forward(hidden.clone()));
        hidden + self.mlp.c_proj.forward(config.activation.apply(inner))
    }
}
