//! Gemma 3's text model. Most of its blocks slide, with a rotary embedding of their own.

use burn::prelude::*;
use serde_json::{Map, Value, json};

use super::{
    attention::{Attention, AttentionConfig, Windows, check_heads},
    mlp::GatedMlp,
};
use crate::family::{
    Activation, Architecture, BlockPass, ConfigError, ConfigJson, Family, Norm, Pass, RotaryConfig,
    Table,
};

const GLOBAL: &str = "full_attention";
const LOCAL: &str = "sliding_attention";

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Gemma3Config {
    attention: AttentionConfig,
    inner_width: usize,
    norm_epsilon: f64,
    activation: Activation,
    global_rotary: RotaryConfig,
    local_rotary: RotaryConfig,
}

#[derive(Module, Debug)]
pub(crate) struct Gemma3 {
    embed_tokens: Table,
    layers: Vec<Block>,
    norm: Norm,
}

#[derive(Module, Debug)]
struct Block {
    input_layernorm: Norm,
    self_attn: Attention,
    post_attention_layernorm: Norm,
    pre_feedforward_layernorm: Norm,
    mlp: GatedMlp,
    post_feedforward_layernorm: Norm,
}

impl Family for Gemma3Config {
    const MODEL_TYPES: &[&str] = &["gemma3_text"];
    type Backbone = Gemma3;

    fn read(json: ConfigJson<'_>) -> Result<(Architecture, Self), ConfigError> {
        for key in [
            "attn_logit_softcapping",
            "final_logit_softcapping",
            "use_bidirectional_attention",
        ] {
            if json.get(key).is_some_and(|value| value != false) {
                return Err(ConfigError::new(format!("`{key}` is not supported")));
            }
        }
        let mut architecture = Architecture::new(
            "model.embed_tokens.weight",
            json.size("vocab_size", 262_208)?,
            json.size("hidden_size", 2304)?,
            json.size("num_hidden_layers", 26)?,
            json.size("max_position_embeddings", 131_072)?,
        );
        let period = json.size("sliding_window_pattern", 6)?;
        let slides = |layer: usize| !(layer + 1).is_multiple_of(period);
        let bias = json.flag("attention_bias", false)?;
        let query_scalar = json.number("query_pre_attn_scalar")?.unwrap_or(256.0);
        let heads = json.size("num_attention_heads", 8)?;
        let kv_heads = json.size("num_key_value_heads", 4)?;
        let head_dim = json.size("head_dim", 256)?;
        let config = Self {
            attention: AttentionConfig {
                heads,
                kv_heads,
                head_dim,
                scale: query_scalar.powf(-0.5),
                qkv_bias: bias,
                output_bias: bias,
                windows: Windows::read(json, architecture.layers, slides)?,
            },
            inner_width: json.size("intermediate_size", 9216)?,
            norm_epsilon: json.number("rms_norm_eps")?.unwrap_or(1e-6),
            activation: json.activation("hidden_activation", "gelu_pytorch_tanh")?,
            global_rotary: rotary(json, GLOBAL, architecture.context)?,
            local_rotary: rotary(json, LOCAL, architecture.context)?,
        };
        check_heads(heads, kv_heads, head_dim)?;
        architecture.context = config.global_rotary.context(architecture.context);
        config.attention.describe(&mut architecture);
        architecture.tied = json.flag("tie_word_embeddings", true)?;
        architecture.activations =
            6 * architecture.width + 3 * (heads + kv_heads) * head_dim + 10 * config.inner_width;
        Ok((architecture, config))
    }

    fn init(&self, architecture: &Architecture, device: &Device) -> Gemma3 {
        let width = architecture.width;
        let norm = |width| Norm::rms_plus_one(width, self.norm_epsilon, device);
        let head_norm = || Some(norm(self.attention.head_dim));
        let block = |_| Block {
            input_layernorm: norm(width),
            self_attn: self.attention.init(width, head_norm, device),
            post_attention_layernorm: norm(width),
            pre_feedforward_layernorm: norm(width),
            mlp: GatedMlp::new(width, self.inner_width, false, device),
            post_feedforward_layernorm: norm(width),
        };
        Gemma3 {
            embed_tokens: Table::new(architecture.vocab_size, width, device),
            layers: (0..architecture.layers).map(block).collect(),
            norm: norm(width),
        }
    }

    fn forward(&self, model: &Gemma3, pass: Pass<'_>) -> Tensor<2> {
        let config = self.clone();
        let embedded = pass.embed(&model.embed_tokens);
        let [_, _, width] = embedded.dims();
        let embedded = embedded * (width as f64).sqrt();
        let global = pass.rotary(&self.global_rotary, self.attention.head_dim);
        let local = pass.rotary(&self.local_rotary, self.attention.head_dim);
        let forward = move |block: &Block, hidden: Tensor<2>, pass: BlockPass<'_>| {
            let slides = config.attention.windows.slides(pass.index());
            let rotary = if slides { &local } else { &global };
            let x = block.input_layernorm.forward(hidden.clone());
            let x = block.self_attn.forward(x, &config.attention, rotary, pass);
            let hidden = hidden + block.post_attention_layernorm.forward(x);
            let x = block.pre_feedforward_layernorm.forward(hidden.clone());
            let x = block.mlp.forward(x, config.activation);
            hidden + block.post_feedforward_layernorm.forward(x)
        };
        let hidden = pass.blocks(&model.layers, embedded, forward);
        model.norm.forward(hidden)
    }

    fn has_class(_model_type: &str, class: &str) -> bool {
        matches!(class, "Gemma3ForCausalLM" | "Gemma3TextModel")
    }

    /// transformers 4 reads only the flat keys, and version 5 takes them too.
    fn export(&self, json: &mut Map<String, Value>) {
        let [mut global, mut local] = [Map::new(), Map::new()];
        self.global_rotary.export(&mut global);
        self.local_rotary.export(&mut local);
        let by_type = json!({GLOBAL: global["rope_parameters"], LOCAL: local["rope_parameters"]});
        json.extend(global);
        json.insert("rope_parameters".into(), by_type);
        json.insert("rope_local_base_freq".into(), local["rope_theta"].clone());
    }
}

/// The settings for one type of layer. transformers 5 keeps them under that type's name, and version 4
/// in flat keys.
fn rotary(json: ConfigJson<'_>, kind: &str, context: usize) -> Result<RotaryConfig, ConfigError> {
    let by_type = json.typed("rope_parameters", "an object", Value::as_object)?;
    if by_type.is_some_and(|all| all.keys().any(|key| key != GLOBAL && key != LOCAL)) {
        return Err(ConfigError::new(format!(
            "`rope_parameters` may have only `{GLOBAL}` and `{LOCAL}`"
        )));
    }
    let own = by_type.map(|all| ConfigJson(all).typed(kind, "an object", Value::as_object));
    let mut own = own.transpose()?.flatten().cloned().unwrap_or_default();
    let theta = if kind == GLOBAL {
        let scaling = json.typed("rope_scaling", "an object", Value::as_object)?;
        own.extend(scaling.cloned().unwrap_or_default());
        json.number("rope_theta")?.unwrap_or(1e6)
    } else {
        json.number("rope_local_base_freq")?.unwrap_or(1e4)
    };
    let mut alone = Map::from_iter([("rope_parameters".to_owned(), own.into())]);
    let partial = json.object().get_key_value("partial_rotary_factor");
    alone.extend(partial.map(|(key, share)| (key.clone(), share.clone())));
    RotaryConfig::read(ConfigJson(&alone), context, theta)
}
