//! GPT-2.

use burn::prelude::*;

use crate::family::{
    Activation, Architecture, BlockPass, ConfigError, ConfigJson, Conv1D, Family, Norm, Pass, Table,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Gpt2Config {
    heads: usize,
    inner_width: usize,
    norm_epsilon: f64,
    activation: Activation,
    /// Whether scores are divided by the root of the head's width.
    scale_by_width: bool,
    /// Whether they are divided by the number of the block, from 1.
    scale_by_depth: bool,
}

#[derive(Module, Debug)]
pub(crate) struct Gpt2 {
    wte: Table,
    wpe: Table,
    h: Vec<Block>,
    ln_f: Norm,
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
    c_attn: Conv1D,
    c_proj: Conv1D,
}

#[derive(Module, Debug)]
struct Mlp {
    c_fc: Conv1D,
    c_proj: Conv1D,
}

impl Family for Gpt2Config {
    const MODEL_TYPES: &[&str] = &["gpt2"];
    type Backbone = Gpt2;

    fn read(json: ConfigJson<'_>) -> Result<(Architecture, Self), ConfigError> {
        // transformers accepts Llama's names for these.
        let size = |key, alias, default| json.size(alias, json.size(key, default)?);
        let width = size("n_embd", "hidden_size", 768)?;
        let heads = size("n_head", "num_attention_heads", 12)?;
        if !width.is_multiple_of(heads) {
            return Err(ConfigError::new(format!(
                "`n_embd` ({width}) is no multiple of `n_head` ({heads})"
            )));
        }
        if json.flag("add_cross_attention", false)? {
            return Err(ConfigError::new("`add_cross_attention` is not supported"));
        }
        let config = Self {
            heads,
            inner_width: json.size("n_inner", 4 * width)?,
            norm_epsilon: json.number("layer_norm_epsilon")?.unwrap_or(1e-5),
            activation: json.activation("activation_function", "gelu_new")?,
            scale_by_width: json.flag("scale_attn_weights", true)?,
            scale_by_depth: json.flag("scale_attn_by_inverse_layer_idx", false)?,
        };
        let mut architecture = Architecture::new(
            "transformer.wte.weight",
            json.size("vocab_size", 50257)?,
            width,
            size("n_layer", "num_hidden_layers", 12)?,
            size("n_positions", "max_position_embeddings", 1024)?,
        );
        architecture.tied = json.flag("tie_word_embeddings", true)?;
        architecture.activations = 12 * width + 6 * config.inner_width;
        Ok((architecture, config))
    }

    fn init(&self, architecture: &Architecture, device: &Device) -> Gpt2 {
        let width = architecture.width;
        let norm = || Norm::layer(width, self.norm_epsilon, device);
        let block = |_| Block {
            ln_1: norm(),
            attn: Attention {
                c_attn: Conv1D::new(width, 3 * width, device),
                c_proj: Conv1D::new(width, width, device),
            },
            ln_2: norm(),
            mlp: Mlp {
                c_fc: Conv1D::new(width, self.inner_width, device),
                c_proj: Conv1D::new(self.inner_width, width, device),
            },
        };
        Gpt2 {
            wte: Table::new(architecture.vocab_size, width, device),
            wpe: Table::new(architecture.context, width, device),
            h: (0..architecture.layers).map(block).collect(),
            ln_f: norm(),
        }
    }

    fn forward(&self, model: &Gpt2, pass: Pass<'_>) -> Tensor<2> {
        let config = *self;
        let embedded = pass.embed(&model.wte) + pass.embed_positions(&model.wpe);
        let hidden = pass.blocks(&model.h, embedded, move |block, hidden, pass| {
            block.forward(&config, hidden, pass)
        });
        model.ln_f.forward(hidden)
    }

    /// Old files store their causal masks.
    fn ignores(tensor: &str) -> bool {
        tensor.ends_with(".attn.bias") || tensor.ends_with(".attn.masked_bias")
    }
}

impl Block {
    fn forward(&self, config: &Gpt2Config, hidden: Tensor<2>, pass: BlockPass<'_>) -> Tensor<2> {
        let width = hidden.dims()[1];
        let head_dim = width / config.heads;
        let mut scale = 1.0;
        if config.scale_by_width {
            scale /= (head_dim as f64).sqrt();
        }
        if config.scale_by_depth {
            scale /= (pass.index() + 1) as f64;
        }
        let qkv = self.attn.c_attn.forward(self.ln_1.forward(hidden.clone()));
        let part = |index: usize| qkv.clone().narrow(1, index * width, width);
        let [q, k, v] = [0, 1, 2].map(|index| pass.split_heads(part(index), head_dim));
        let hidden = hidden + self.attn.c_proj.forward(pass.attend(q, k, v, scale));

        let inner = self.mlp.c_fc.forward(self.ln_2.forward(hidden.clone()));
        hidden + self.mlp.c_proj.forward(config.activation.apply(inner))
    }
}
