//! Llama 2 and 3, SmolLM2, Mistral, Qwen2 and Qwen3, which differ only in their configuration.

use burn::prelude::*;
use burn_shard::ops;

use super::{
    Activation, ModelConfig, Packing, RotaryConfig, Table,
    blocks::{Mode, Past, attend, by_head},
    layers::{Layout, Linear, Norm},
};

#[derive(Clone, Copy, Debug, PartialEq)]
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
    /// Whether each head of the queries and keys is normalised.
    pub head_norms: bool,
}

#[derive(Module, Debug)]
pub(super) struct Llama {
    pub embed_tokens: Table,
    layers: Vec<Block>,
    norm: Norm,
    #[module(skip)]
    config: LlamaConfig,
}

#[derive(Module, Debug)]
struct Block {
    input_layernorm: Norm,
    self_attn: Attention,
    post_attention_layernorm: Norm,
    mlp: Mlp,
}

#[derive(Module, Debug)]
struct Attention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
    q_norm: Option<Norm>,
    k_norm: Option<Norm>,
}

#[derive(Module, Debug)]
struct Mlp {
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
}

impl LlamaConfig {
    pub(super) fn init(self, model: &ModelConfig, embed_tokens: Table, device: &Device) -> Llama {
        let (width, inner) = (model.width, self.inner_width);
        let (queries, keys) = (self.heads * self.head_dim, self.kv_heads * self.head_dim);
        let linear = |from, to, bias| Linear::new([from, to], Layout::OutIn, bias, device);
        let norm = |width| Norm::rms(width, self.norm_epsilon, device);
        let block = |_| Block {
            input_layernorm: norm(width),
            self_attn: Attention {
                q_proj: linear(width, queries, self.qkv_bias),
                k_proj: linear(width, keys, self.qkv_bias),
                v_proj: linear(width, keys, self.qkv_bias),
                o_proj: linear(queries, width, self.output_bias),
                q_norm: self.head_norms.then(|| norm(self.head_dim)),
                k_norm: self.head_norms.then(|| norm(self.head_dim)),
            },
            post_attention_layernorm: norm(width),
            mlp: Mlp {
                gate_proj: linear(width, inner, self.mlp_bias),
                up_proj: linear(width, inner, self.mlp_bias),
                down_proj: linear(inner, width, self.mlp_bias),
            },
        };
        Llama {
            embed_tokens,
            layers: (0..model.layers).map(block).collect(),
            norm: norm(width),
            config: self,
        }
    }
}

impl Llama {
    /// From embedded tokens to the final hidden states, as `[rows × tokens, width]`.
    pub fn forward(
        &self,
        embedded: Tensor<3>,
        packing: Option<Packing>,
        mode: Mode<'_>,
    ) -> Tensor<2> {
        let ([rows, tokens, _], config) = (embedded.dims(), self.config);
        let longest = packing.as_ref().map_or(tokens, |packing| packing.longest);
        let positions = mode.start()..mode.start() + longest;
        let mut angles = config
            .rotary
            .tables(positions, config.head_dim, &embedded.device());
        if let Some(Packing { positions, .. }) = &packing {
            angles = angles.map(|table| ops::embedding(table, positions.clone()).flatten(0, 1));
        }
        let forward = move |block: &Block, _, hidden: Tensor<2>, past: Option<&mut Past>| {
            let x = block.input_layernorm.forward(hidden.clone());
            let hidden = hidden
                + block.self_attn.forward(
                    x,
                    rows,
                    config.head_dim,
                    &angles,
                    packing.as_ref(),
                    past,
                );
            let x = block.post_attention_layernorm.forward(hidden.clone());
            hidden + block.mlp.forward(x, config.activation)
        };
        self.norm
            .forward(mode.run(&self.layers, embedded.flatten(0, 1), forward))
    }
}

impl Attention {
    fn forward(
        &self,
        x: Tensor<2>,
        rows: usize,
        head_dim: usize,
        [cos, sin]: &[Tensor<2>; 2],
        packing: Option<&Packing>,
        past: Option<&mut Past>,
    ) -> Tensor<2> {
        let heads = |linear: &Linear| by_head(linear.forward(x.clone()), rows, head_dim);
        let turned = |linear, norm: &Option<Norm>| {
            let mut x = heads(linear);
            if let Some(norm) = norm {
                x = norm.forward(x);
            }
            let turn = |x| ops::rotary(x, cos.clone(), sin.clone());
            let shape @ [_, tokens, heads, _] = x.dims();
            match packing {
                // Each token has angles of its own.
                Some(_) => turn(x.reshape([1, rows * tokens, heads, head_dim])).reshape(shape),
                None => turn(x),
            }
        };
        let qkv = [
            turned(&self.q_proj, &self.q_norm),
            turned(&self.k_proj, &self.k_norm),
            heads(&self.v_proj),
        ];
        self.o_proj
            .forward(attend(qkv, (head_dim as f64).sqrt().recip(), packing, past))
    }
}

impl Mlp {
    fn forward(&self, x: Tensor<2>, activation: Activation) -> Tensor<2> {
        let (gate, up) = (self.gate_proj.forward(x.clone()), self.up_proj.forward(x));
        match activation {
            Activation::Silu => self.down_proj.forward_gated(gate, up),
            other => self.down_proj.forward(other.apply(gate) * up),
        }
    }
}
