//! Llama 2 and 3, SmolLM2, Mistral, Qwen2 and Qwen3, which differ only in their configuration.

use burn::prelude::*;
use serde_json::{Map, Value};

use super::{
    attention::{Attention, AttentionConfig, Windows, check_heads},
    mlp::GatedMlp,
};
use crate::family::{
    Activation, Architecture, BlockPass, ConfigError, ConfigJson, Family, Norm, Pass, RotaryConfig,
    Table,
};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LlamaConfig {
    attention: AttentionConfig,
    inner_width: usize,
    norm_epsilon: f64,
    activation: Activation,
    rotary: RotaryConfig,
    mlp_bias: bool,
    /// Whether each head of the queries and keys is normalised.
    head_norms: bool,
}

#[derive(Module, Debug)]
pub(crate) struct Llama {
    embed_tokens: Table,
    layers: Vec<Block>,
    norm: Norm,
}

#[derive(Module, Debug)]
struct Block {
    input_layernorm: Norm,
    self_attn: Attention,
    post_attention_layernorm: Norm,
    mlp: GatedMlp,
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
        let usual_head_dim = if kind == "qwen3" { 128 } else { width / heads };
        let head_dim = json.size("head_dim", usual_head_dim)?;
        check_heads(heads, kv_heads, head_dim)?;
        let mut architecture = Architecture::new(
            "model.embed_tokens.weight",
            json.size("vocab_size", pick(32000, 32000, 151_936))?,
            width,
            json.size("num_hidden_layers", 32)?,
            json.size("max_position_embeddings", pick(2048, 131_072, 32768))?,
        );
        let bias = matches!(kind, "llama" | "qwen3") && json.flag("attention_bias", false)?;
        let config = Self {
            attention: AttentionConfig {
                heads,
                kv_heads,
                head_dim,
                scale: (head_dim as f64).sqrt().recip(),
                qkv_bias: kind == "qwen2" || bias,
                output_bias: bias,
                windows: windows(json, kind, architecture.layers)?,
            },
            inner_width: json.size("intermediate_size", pick(11008, 14336, 22016))?,
            norm_epsilon: json.number("rms_norm_eps")?.unwrap_or(1e-6),
            activation: json.activation("hidden_act", "silu")?,
            rotary: RotaryConfig::read(json, architecture.context, 10_000.0)?,
            mlp_bias: kind == "llama" && json.flag("mlp_bias", false)?,
            head_norms: kind == "qwen3",
        };
        architecture.tied = json.flag("tie_word_embeddings", false)?;
        architecture.context = config.rotary.context(architecture.context);
        config.attention.describe(&mut architecture);
        architecture.activations =
            4 * width + 2 * (heads + kv_heads) * head_dim + 3 * config.inner_width;
        Ok((architecture, config))
    }

    fn init(&self, architecture: &Architecture, device: &Device) -> Llama {
        let width = architecture.width;
        let norm = |width| Norm::rms(width, self.norm_epsilon, device);
        let head_norm = || self.head_norms.then(|| norm(self.attention.head_dim));
        let block = |_| Block {
            input_layernorm: norm(width),
            self_attn: self.attention.init(width, head_norm, device),
            post_attention_layernorm: norm(width),
            mlp: GatedMlp::new(width, self.inner_width, self.mlp_bias, device),
        };
        Llama {
            embed_tokens: Table::new(architecture.vocab_size, width, device),
            layers: (0..architecture.layers).map(block).collect(),
            norm: norm(width),
        }
    }

    fn forward(&self, model: &Llama, pass: Pass<'_>) -> Tensor<2> {
        let config = self.clone();
        let embedded = pass.embed(&model.embed_tokens);
        let rotary = pass.rotary(&self.rotary, self.attention.head_dim);
        let forward = move |block: &Block, hidden: Tensor<2>, pass: BlockPass<'_>| {
            let x = block.input_layernorm.forward(hidden.clone());
            let hidden = hidden + block.self_attn.forward(x, &config.attention, &rotary, pass);
            let x = block.post_attention_layernorm.forward(hidden.clone());
            hidden + block.mlp.forward(x, config.activation)
        };
        let hidden = pass.blocks(&model.layers, embedded, forward);
        model.norm.forward(hidden)
    }

    fn export(&self, json: &mut Map<String, Value>) {
        self.rotary.export(json);
    }
}

fn windows(json: ConfigJson<'_>, kind: &str, layers: usize) -> Result<Windows, ConfigError> {
    match kind {
        "llama" => Ok(Windows::default()),
        "mistral" => Windows::read(json, layers, |_| true),
        _ => {
            let first = json.get("max_window_layers").and_then(Value::as_u64);
            let windows = Windows::read(json, layers, |layer| layer as u64 >= first.unwrap_or(28))?;
            let is_used = json.flag("use_sliding_window", false)?;
            Ok(if is_used { windows } else { Windows::default() })
        }
    }
}
