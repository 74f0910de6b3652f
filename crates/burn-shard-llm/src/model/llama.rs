//! Llama 2 and 3, SmolLM2 and Qwen2, which differ only in their configuration.

use burn::{
    nn::{Embedding, Linear, LinearConfig, RmsNorm, RmsNormConfig},
    prelude::*,
};

use super::{Activation, ModelConfig, RotaryConfig, attention::CausalAttention, rotary::Rotary};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LlamaConfig {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub inner_width: usize,
    pub norm_epsilon: f64,
    pub activation: Activation,
    pub rotary: RotaryConfig,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
}

#[derive(Module, Debug)]
pub(super) struct Llama {
    embed_tokens: Embedding,
    layers: Vec<Block>,
    norm: RmsNorm,
    #[module(skip)]
    config: LlamaConfig,
}

#[derive(Module, Debug)]
struct Block {
    input_layernorm: RmsNorm,
    self_attn: Attention,
    post_attention_layernorm: RmsNorm,
    mlp: Mlp,
}

#[derive(Module, Debug)]
struct Attention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
}

#[derive(Module, Debug)]
struct Mlp {
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
}

impl LlamaConfig {
    pub(super) fn init(
        &self,
        model: &ModelConfig,
        embed_tokens: Embedding,
        device: &Device,
    ) -> Llama {
        let (width, inner) = (model.width, self.inner_width);
        let (queries, keys) = (self.heads * self.head_dim, self.kv_heads * self.head_dim);
        let linear = |from, to, bias| LinearConfig::new(from, to).with_bias(bias).init(device);
        let norm = || {
            RmsNormConfig::new(width)
                .with_epsilon(self.norm_epsilon)
                .init(device)
        };
        let block = |_| Block {
            input_layernorm: norm(),
            self_attn: Attention {
                q_proj: linear(width, queries, self.qkv_bias),
                k_proj: linear(width, keys, self.qkv_bias),
                v_proj: linear(width, keys, self.qkv_bias),
                o_proj: linear(queries, width, self.output_bias),
            },
            post_attention_layernorm: norm(),
            mlp: Mlp {
                gate_proj: linear(width, inner, self.mlp_bias),
                up_proj: linear(width, inner, self.mlp_bias),
                down_proj: linear(inner, width, self.mlp_bias),
            },
        };
        Llama {
            embed_tokens,
            layers: (0..model.layers).map(block).collect(),
            norm: norm(),
            config: self.clone(),
        }
    }
}

impl Llama {
    /// The final hidden states, as `[rows × tokens, width]`.
    pub fn forward(&self, ids: Tensor<2, Int>) -> Tensor<2> {
        let (config, device) = (&self.config, ids.device());
        let attention = CausalAttention::new(ids.dims(), &device);
        let rotary = Rotary::new(&config.rotary, attention.tokens, config.head_dim, &device);
        let scale = (config.head_dim as f64).sqrt().recip();

        let mut hidden: Tensor<2> = self.embed_tokens.forward(ids).flatten(0, 1);
        for block in &self.layers {
            let Attention {
                q_proj,
                k_proj,
                v_proj,
                o_proj,
            } = &block.self_attn;
            let x = block.input_layernorm.forward(hidden.clone());
            let q = rotary.forward(q_proj.forward(x.clone()));
            let k = rotary.forward(k_proj.forward(x.clone()));
            let mixed = attention.forward([q, k, v_proj.forward(x)], config.head_dim, scale);
            hidden = hidden + o_proj.forward(mixed);

            let Mlp {
                gate_proj,
                up_proj,
                down_proj,
            } = &block.mlp;
            let x = block.post_attention_layernorm.forward(hidden.clone());
            let gate = config.activation.apply(gate_proj.forward(x.clone()));
            hidden = hidden + down_proj.forward(gate * up_proj.forward(x));
        }
        self.norm.forward(hidden)
    }
}
