//! Llama 2 and 3, SmolLM2, Mistral, Qwen2 and Qwen3, which differ only in their configuration.

use burn::prelude::*;
use serde_json::{Map, Value};

use crate::family::{
    Activation, Architecture, BlockPass, ConfigError, ConfigJson, Family, Linear, Norm, Pass,
    Rotary, RotaryConfig, Table,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct LlamaConfig {
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    inner_width: usize,
    norm_epsilon: f64,
    activation: Activation,
    rotary: RotaryConfig,
    qkv_bias: bool,
    output_bias: bool,
    mlp_bias: bool,
    /// Whether each head of the queries and keys is normalised.
    head_norms: bool,
}

#[derive(Module, Debug)]
pub(super) struct Llama {
    embed_tokens: Table,
    layers: Vec<Block>,
    norm: Norm,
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

impl Family for LlamaConfig {
    const MODEL_TYPES: &[&str] = &["llama", "mistral", "qwen2", "qwen3"];
    type Backbone = Llama;

    fn read(json: ConfigJson<'_>) -> Result<(Architecture, Self), ConfigError> {
        let kind = json.text("model_type")?.unwrap_or_default();
        let pick = |llama, mistral, qwen| match kind {
            "llama" => llama,
            "mistral" => mistral,
            _ => qwen,
        };
        let width = json.size("hidden_size", 4096)?;
        let heads = json.size("num_attention_heads", 32)?;
        let kv_heads = match json.object().get("num_key_value_heads") {
            Some(Value::Null) => heads,
            _ => json.size("num_key_value_heads", pick(heads, 8, 32))?,
        };
        let head_dim = json.size(
            "head_dim",
            if kind == "qwen3" { 128 } else { width / heads },
        )?;
        if !heads.is_multiple_of(kv_heads) {
            return Err(ConfigError::new(format!(
                "`num_attention_heads` ({heads}) is no multiple of `num_key_value_heads` ({kv_heads})"
            )));
        }
        if head_dim == 0 || !head_dim.is_multiple_of(2) {
            return Err(ConfigError::new(format!(
                "rotary embedding needs an even `head_dim`, not {head_dim}"
            )));
        }
        let mut architecture = Architecture::new(
            "model.embed_tokens.weight",
            json.size("vocab_size", pick(32000, 32000, 151_936))?,
            width,
            json.size("num_hidden_layers", 32)?,
            json.size("max_position_embeddings", pick(2048, 131_072, 32768))?,
        );
        let attention_bias =
            matches!(kind, "llama" | "qwen3") && json.flag("attention_bias", false)?;
        let config = Self {
            heads,
            kv_heads,
            head_dim,
            inner_width: json.size("intermediate_size", pick(11008, 14336, 22016))?,
            norm_epsilon: json.number("rms_norm_eps")?.unwrap_or(1e-6),
            activation: json.activation("hidden_act", "silu")?,
            rotary: RotaryConfig::read(json, architecture.context, 10_000.0)?,
            qkv_bias: kind == "qwen2" || attention_bias,
            output_bias: attention_bias,
            mlp_bias: kind == "llama" && json.flag("mlp_bias", false)?,
            head_norms: kind == "qwen3",
        };
        architecture.tied = json.flag("tie_word_embeddings", false)?;
        architecture.window = window(json, kind, architecture.layers)?;
        architecture.activations =
            4 * width + 2 * (heads + kv_heads) * head_dim + 3 * config.inner_width;
        Ok((architecture, config))
    }

    fn init(&self, architecture: &Architecture, device: &Device) -> Llama {
        let (width, inner) = (architecture.width, self.inner_width);
        let (queries, keys) = (self.heads * self.head_dim, self.kv_heads * self.head_dim);
        let linear = |from, to, bias| Linear::new(from, to, bias, device);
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
            embed_tokens: Table::new(architecture.vocab_size, width, device),
            layers: (0..architecture.layers).map(block).collect(),
            norm: norm(width),
        }
    }

    fn forward(&self, model: &Llama, pass: Pass<'_>) -> Tensor<2> {
        let config = *self;
        let embedded = pass.embed(&model.embed_tokens);
        let rotary = pass.rotary(&config.rotary, config.head_dim);
        let forward = move |block: &Block, hidden: Tensor<2>, pass: BlockPass<'_>| {
            let x = block.input_layernorm.forward(hidden.clone());
            let hidden = hidden + block.self_attn.forward(x, config.head_dim, &rotary, pass);
            let x = block.post_attention_layernorm.forward(hidden.clone());
            hidden + block.mlp.forward(x, config.activation)
        };
        model
            .norm
            .forward(pass.blocks(&model.layers, embedded, forward))
    }

    fn export(&self, json: &mut Map<String, Value>) {
        self.rotary.export(json);
    }
}

impl Attention {
    fn forward(
        &self,
        x: Tensor<2>,
        head_dim: usize,
        rotary: &Rotary,
        pass: BlockPass<'_>,
    ) -> Tensor<2> {
        let heads = |linear: &Linear| pass.split_heads(linear.forward(x.clone()), head_dim);
        let turned = |linear, norm: &Option<Norm>| {
            let mut x = heads(linear);
            if let Some(norm) = norm {
                x = norm.forward(x);
            }
            rotary.apply(x)
        };
        let q = turned(&self.q_proj, &self.q_norm);
        let k = turned(&self.k_proj, &self.k_norm);
        let v = heads(&self.v_proj);
        self.o_proj
            .forward(pass.attend(q, k, v, (head_dim as f64).sqrt().recip()))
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

/// The window of sliding attention, if any layer has one.
fn window(json: ConfigJson<'_>, kind: &str, layers: usize) -> Result<Option<usize>, ConfigError> {
    let may_slide = match kind {
        "llama" => false,
        "mistral" => has_sliding_layer(json)?.unwrap_or(true),
        _ => {
            let first_sliding = json.get("max_window_layers").and_then(Value::as_u64);
            let by_depth = first_sliding.unwrap_or(28) < layers as u64;
            has_sliding_layer(json)?.unwrap_or(by_depth)
                && json.flag("use_sliding_window", false)?
        }
    };
    // Here a null is not a missing key: it says that there is no window.
    let has_window = may_slide && json.object().get("sliding_window") != Some(&Value::Null);
    has_window
        .then(|| json.size("sliding_window", 4096))
        .transpose()
}

/// `None` if the config does not list its layers' types.
fn has_sliding_layer(json: ConfigJson<'_>) -> Result<Option<bool>, ConfigError> {
    let Some(types) = json.typed("layer_types", "a list", Value::as_array)? else {
        return Ok(None);
    };
    let is_known = |kind: &&Value| *kind == "full_attention" || *kind == "sliding_attention";
    match types.iter().find(|kind| !is_known(kind)) {
        Some(other) => Err(ConfigError::new(format!(
            "{other} in `layer_types` is not supported"
        ))),
        None => Ok(Some(types.iter().any(|kind| kind == "sliding_attention"))),
    }
}
