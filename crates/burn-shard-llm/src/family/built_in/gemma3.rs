//! Gemma 3's text model. Most of its blocks slide, with a rotary embedding of their own.

use burn::{module::Param, nn::Initializer, prelude::*, tensor::DType};
use burn_shard::ops;
use serde_json::{Map, Value, json};

use super::{
    attention::{Windows, check_heads},
    mlp::GatedMlp,
};
use crate::family::{
    Activation, Architecture, BlockPass, ConfigError, ConfigJson, Family, Linear, Pass, Rotary,
    RotaryConfig, Table,
};

const GLOBAL: &str = "full_attention";
const LOCAL: &str = "sliding_attention";

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Gemma3Config {
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    inner_width: usize,
    norm_epsilon: f64,
    activation: Activation,
    attention_bias: bool,
    /// Multiplies the scores.
    scale: f64,
    global_rotary: RotaryConfig,
    local_rotary: RotaryConfig,
    windows: Windows,
}

#[derive(Module, Debug)]
pub(crate) struct Gemma3 {
    embed_tokens: Table,
    layers: Vec<Block>,
    norm: GemmaNorm,
}

#[derive(Module, Debug)]
struct Block {
    input_layernorm: GemmaNorm,
    self_attn: Attention,
    post_attention_layernorm: GemmaNorm,
    pre_feedforward_layernorm: GemmaNorm,
    mlp: GatedMlp,
    post_feedforward_layernorm: GemmaNorm,
}

#[derive(Module, Debug)]
struct Attention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
    q_norm: GemmaNorm,
    k_norm: GemmaNorm,
}

/// RMSNorm that multiplies by one more than its weight.
#[derive(Module, Debug)]
struct GemmaNorm {
    weight: Param<Tensor<1>>,
    epsilon: f64,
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
        let config = Self {
            heads: json.size("num_attention_heads", 8)?,
            kv_heads: json.size("num_key_value_heads", 4)?,
            head_dim: json.size("head_dim", 256)?,
            inner_width: json.size("intermediate_size", 9216)?,
            norm_epsilon: json.number("rms_norm_eps")?.unwrap_or(1e-6),
            activation: json.activation("hidden_activation", "gelu_pytorch_tanh")?,
            attention_bias: json.flag("attention_bias", false)?,
            scale: json
                .number("query_pre_attn_scalar")?
                .unwrap_or(256.0)
                .powf(-0.5),
            global_rotary: rotary(json, GLOBAL, architecture.context)?,
            local_rotary: rotary(json, LOCAL, architecture.context)?,
            windows: Windows::read(json, architecture.layers, slides)?,
        };
        check_heads(config.heads, config.kv_heads, config.head_dim)?;
        architecture.context = config.global_rotary.context(architecture.context);
        architecture.attention_width = config.heads * config.head_dim;
        config.windows.describe(&mut architecture);
        architecture.tied = json.flag("tie_word_embeddings", true)?;
        architecture.activations = 6 * architecture.width
            + 3 * (config.heads + config.kv_heads) * config.head_dim
            + 10 * config.inner_width;
        Ok((architecture, config))
    }

    fn init(&self, architecture: &Architecture, device: &Device) -> Gemma3 {
        let width = architecture.width;
        let linear = |from, to| Linear::new(from, to, self.attention_bias, device);
        let norm = |width| GemmaNorm {
            weight: Initializer::Zeros.init([width], device),
            epsilon: self.norm_epsilon,
        };
        let block = |_| Block {
            input_layernorm: norm(width),
            self_attn: Attention {
                q_proj: linear(width, self.heads * self.head_dim),
                k_proj: linear(width, self.kv_heads * self.head_dim),
                v_proj: linear(width, self.kv_heads * self.head_dim),
                o_proj: linear(self.heads * self.head_dim, width),
                q_norm: norm(self.head_dim),
                k_norm: norm(self.head_dim),
            },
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
        let global = pass.rotary(&self.global_rotary, self.head_dim);
        let local = pass.rotary(&self.local_rotary, self.head_dim);
        let forward = move |block: &Block, hidden: Tensor<2>, pass: BlockPass<'_>| {
            let index = pass.index();
            let rotary = if config.windows.slides(index) {
                &local
            } else {
                &global
            };
            let pass = pass.with_window(config.windows.of(index));
            let x = block.input_layernorm.forward(hidden.clone());
            let x = block.self_attn.forward(x, &config, rotary, pass);
            let hidden = hidden + block.post_attention_layernorm.forward(x);
            let x = block.pre_feedforward_layernorm.forward(hidden.clone());
            let x = block.mlp.forward(x, config.activation);
            hidden + block.post_feedforward_layernorm.forward(x)
        };
        model
            .norm
            .forward(pass.blocks(&model.layers, embedded, forward))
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

impl Attention {
    fn forward(
        &self,
        x: Tensor<2>,
        config: &Gemma3Config,
        rotary: &Rotary,
        pass: BlockPass<'_>,
    ) -> Tensor<2> {
        let heads = |linear: &Linear| pass.split_heads(linear.forward(x.clone()), config.head_dim);
        let q = rotary.apply(self.q_norm.forward(heads(&self.q_proj)));
        let k = rotary.apply(self.k_norm.forward(heads(&self.k_proj)));
        let v = heads(&self.v_proj);
        self.o_proj.forward(pass.attend(q, k, v, config.scale))
    }
}

impl GemmaNorm {
    fn forward<const D: usize>(&self, x: Tensor<D>) -> Tensor<D> {
        // In bf16, adding 1 would round a small weight away.
        ops::rms_norm(x, self.weight.val().cast(DType::F32) + 1.0, self.epsilon)
    }
}
