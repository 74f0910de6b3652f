use burn::{
    nn::{Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, Linear, LinearConfig},
    prelude::*,
};

use super::{Activation, ModelConfig, attention::CausalAttention};

#[derive(Clone, Debug, PartialEq)]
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
    wte: Embedding,
    wpe: Embedding,
    h: Vec<Block>,
    ln_f: LayerNorm,
    #[module(skip)]
    config: Gpt2Config,
}

#[derive(Module, Debug)]
struct Block {
    ln_1: LayerNorm,
    attn: Attention,
    ln_2: LayerNorm,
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
    pub(super) fn init(&self, model: &ModelConfig, wte: Embedding, device: &Device) -> Gpt2 {
        let width = model.width;
        let linear = |from, to| LinearConfig::new(from, to).init(device);
        let norm = || {
            LayerNormConfig::new(width)
                .with_epsilon(self.norm_epsilon)
                .init(device)
        };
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
            wpe: EmbeddingConfig::new(model.context, width).init(device),
            h: (0..model.layers).map(block).collect(),
            ln_f: norm(),
            config: self.clone(),
        }
    }
}

impl Gpt2 {
    /// The final hidden states, as `[rows × tokens, width]`.
    pub fn forward(&self, ids: Tensor<2, Int>) -> Tensor<2> {
        let (config, device) = (&self.config, ids.device());
        let attention = CausalAttention::new(ids.dims(), &device);
        let [context, width] = self.wpe.weight.dims();
        let (tokens, head_dim) = (attention.tokens, width / config.heads);
        assert!(
            tokens <= context,
            "a row has {tokens} tokens, but GPT-2 has {context} positions"
        );

        let positions = self.wpe.weight.val().narrow(0, 0, tokens).unsqueeze();
        let mut hidden: Tensor<2> = (self.wte.forward(ids) + positions).flatten(0, 1);
        for (block, depth) in self.h.iter().zip(1u32..) {
            let mut scale = 1.0;
            if config.scale_by_width {
                scale /= (head_dim as f64).sqrt();
            }
            if config.scale_by_depth {
                scale /= f64::from(depth);
            }
            let qkv = block
                .attn
                .c_attn
                .forward(block.ln_1.forward(hidden.clone()));
            let qkv = [0, 1, 2].map(|part| qkv.clone().narrow(1, part * width, width));
            hidden = hidden
                + block
                    .attn
                    .c_proj
                    .forward(attention.forward(qkv, head_dim, scale));

            let inner = block.mlp.c_fc.forward(block.ln_2.forward(hidden.clone()));
            hidden = hidden + block.mlp.c_proj.forward(config.activation.apply(inner));
        }
        self.ln_f.forward(hidden)
    }
}
