//! `config.json`, in the spellings of transformers 4 and 5. A missing key has transformers' default,
//! and an option that would change the arithmetic is implemented or refused, never ignored.

use std::{fs, path::Path};

use serde_json::{Map, Value, json};

use crate::{
    Error,
    error::InFile,
    model::{
        Activation, Family, Gpt2Config, LlamaConfig, ModelConfig, RotaryConfig, RotaryScaling,
    },
};

type Object = Map<String, Value>;

/// Far above any real size, and low enough that products of sizes cannot overflow.
const MAX_SIZE: u64 = 1 << 28;

#[derive(Debug)]
pub(crate) struct Config {
    pub model: ModelConfig,
    /// The first ends a text.
    pub eos_tokens: Vec<u32>,
    source: Object,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let text = fs::read_to_string(path).in_file(path)?;
        serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|error| format!("is not a JSON object: {error}"))
            .and_then(Self::parse)
            .in_file(path)
    }

    fn parse(source: Object) -> Result<Self, String> {
        let keys = Keys(&source);
        if keys.get("quantization_config").is_some() {
            return Err("the model is quantized; fine-tuning needs the unquantized one".into());
        }
        // transformers takes a null for false.
        if source.get("is_causal").is_some_and(|flag| flag != true) {
            return Err("`is_causal` is not true, but only causal attention is supported".into());
        }
        if keys.filled("per_layer_config").is_some() {
            return Err("`per_layer_config` is not supported".into());
        }
        let kind = keys.text("model_type")?.ok_or("has no `model_type`")?;
        let model = match kind {
            "llama" | "mistral" | "qwen2" | "qwen3" => llama(keys, kind)?,
            "gpt2" => gpt2(keys)?,
            other => {
                return Err(format!(
                    "the architecture `{other}` is not supported; `llama`, `mistral`, `qwen2`, `qwen3` and `gpt2` are"
                ));
            }
        };
        if let Some(class) = keys.get("architectures").and_then(|list| list[0].as_str()) {
            let known = ["ForCausalLM", "LMHeadModel", "Model"].map(|end| format!("{kind}{end}"));
            if !known.iter().any(|known| known.eq_ignore_ascii_case(class)) {
                return Err(format!(
                    "the architecture `{class}` is not a causal `{kind}` model"
                ));
            }
        }
        let eos_tokens = keys.get("eos_token_id").map(token_ids).unwrap_or_default();
        Ok(Self {
            model,
            eos_tokens,
            source,
        })
    }

    /// The keys that ask for dropout, which is always off.
    pub fn dropouts(&self) -> Vec<&'static str> {
        let keys = [
            "attention_dropout",
            "attn_pdrop",
            "embd_pdrop",
            "resid_pdrop",
        ]
        .into_iter();
        let rate = |key: &str| self.source.get(key).and_then(Value::as_f64);
        keys.filter(|key| rate(key) > Some(0.0)).collect()
    }

    /// What the first release exported. It took an empty `rope_scaling` for no rotary settings, and
    /// their own `original_max_position_embeddings` over the top level's.
    pub fn exported_by_first_release(&self) -> Value {
        const ORIGINAL: &str = "original_max_position_embeddings";
        let mut source = self.source.clone();
        let keys = Keys(&self.source);
        match keys.get("rope_scaling").or(keys.get("rope_parameters")) {
            Some(rope) if *rope == json!({}) => source.remove("rope_parameters"),
            Some(rope) if !rope[ORIGINAL].is_null() => source.remove(ORIGINAL),
            _ => None,
        };
        let Ok(mut former) = Self::parse(source) else {
            return self.exported();
        };
        former.source = self.source.clone();
        former.exported()
    }

    /// The config of an `f32` export, which both versions of transformers read alike.
    pub fn exported(&self) -> Value {
        let mut config = self.source.clone();
        for key in ["dtype", "torch_dtype"] {
            config.insert(key.into(), json!("float32"));
        }
        if let Family::Llama(LlamaConfig { rotary, .. }) = &self.model.family {
            let mut parameters = match rotary.scaling {
                RotaryScaling::None => json!({"rope_type": "default"}),
                RotaryScaling::Linear { factor } => {
                    json!({"rope_type": "linear", "factor": factor})
                }
                RotaryScaling::Llama3 {
                    factor,
                    low,
                    high,
                    original_context,
                } => json!({
                    "rope_type": "llama3",
                    "factor": factor,
                    "low_freq_factor": low,
                    "high_freq_factor": high,
                    "original_max_position_embeddings": original_context as u64,
                }),
            };
            let is_scaled = rotary.scaling != RotaryScaling::None;
            config.insert(
                "rope_scaling".into(),
                json!(is_scaled.then_some(&parameters)),
            );
            config.insert("rope_theta".into(), json!(rotary.theta));
            parameters["rope_theta"] = json!(rotary.theta);
            config.insert("rope_parameters".into(), parameters);
        }
        Value::Object(config)
    }
}

/// One id, or a list of them.
pub(super) fn token_ids(value: &Value) -> Vec<u32> {
    let listed = value
        .as_array()
        .map_or(std::slice::from_ref(value), Vec::as_slice);
    listed
        .iter()
        .filter_map(|id| id.as_u64()?.try_into().ok())
        .collect()
}

fn llama(keys: Keys<'_>, kind: &str) -> Result<ModelConfig, String> {
    let pick = |llama, mistral, qwen| match kind {
        "llama" => llama,
        "mistral" => mistral,
        _ => qwen,
    };
    let width = keys.size("hidden_size", 4096)?;
    let heads = keys.size("num_attention_heads", 32)?;
    let kv_heads = match keys.0.get("num_key_value_heads") {
        Some(Value::Null) => heads,
        _ => keys.size("num_key_value_heads", pick(heads, 8, 32))?,
    };
    let head_dim = keys.size(
        "head_dim",
        if kind == "qwen3" { 128 } else { width / heads },
    )?;
    if !heads.is_multiple_of(kv_heads) {
        return Err(format!(
            "`num_attention_heads` ({heads}) is no multiple of `num_key_value_heads` ({kv_heads})"
        ));
    }
    if head_dim == 0 || !head_dim.is_multiple_of(2) {
        return Err(format!(
            "rotary embedding needs an even `head_dim`, not {head_dim}"
        ));
    }
    let context = keys.size("max_position_embeddings", pick(2048, 131_072, 32768))?;
    let attention_bias = matches!(kind, "llama" | "qwen3") && keys.flag("attention_bias", false)?;
    let layers = keys.size("num_hidden_layers", 32)?;
    let may_slide = match kind {
        "llama" => false,
        "mistral" => has_sliding_layer(keys)?.unwrap_or(true),
        _ => {
            let first_sliding = keys.get("max_window_layers").and_then(Value::as_u64);
            let by_depth = first_sliding.unwrap_or(28) < layers as u64;
            has_sliding_layer(keys)?.unwrap_or(by_depth)
                && keys.flag("use_sliding_window", false)?
        }
    };
    // Here a null is not a missing key: it says that there is no window.
    let has_window = may_slide && keys.0.get("sliding_window") != Some(&Value::Null);
    Ok(ModelConfig {
        vocab_size: keys.size("vocab_size", pick(32000, 32000, 151_936))?,
        width,
        layers,
        context,
        window: has_window
            .then(|| keys.size("sliding_window", 4096))
            .transpose()?,
        tied: keys.flag("tie_word_embeddings", false)?,
        family: Family::Llama(LlamaConfig {
            heads,
            kv_heads,
            head_dim,
            inner_width: keys.size("intermediate_size", pick(11008, 14336, 22016))?,
            norm_epsilon: keys.number("rms_norm_eps")?.unwrap_or(1e-6),
            activation: keys.activation("hidden_act", "silu")?,
            rotary: rotary(keys, context)?,
            qkv_bias: kind == "qwen2" || attention_bias,
            output_bias: attention_bias,
            mlp_bias: kind == "llama" && keys.flag("mlp_bias", false)?,
            head_norms: kind == "qwen3",
        }),
    })
}

fn rotary(keys: Keys<'_>, context: usize) -> Result<RotaryConfig, String> {
    let none = Object::new();
    // Where a config has both spellings, transformers 5 takes `rope_scaling` too.
    let rope = match keys.filled("rope_scaling").or(keys.get("rope_parameters")) {
        Some(Value::Object(rope)) => Keys(rope),
        Some(other) => return Err(format!("the rotary settings are {other}, not an object")),
        None => Keys(&none),
    };
    if rope.0.values().any(Value::is_object) {
        return Err("rotary settings that differ by layer type are not supported".into());
    }
    let either = |key| Ok::<_, String>(rope.number(key)?.or(keys.number(key)?));
    if either("partial_rotary_factor")?.is_some_and(|share| share != 1.0) {
        return Err("a `partial_rotary_factor` other than 1 is not supported".into());
    }
    let required = |key| {
        rope.number(key)?
            .ok_or(format!("the rotary settings lack `{key}`"))
    };
    let scaling = match rope.text("rope_type")?.or(rope.text("type")?) {
        None | Some("default") => RotaryScaling::None,
        Some("linear") => RotaryScaling::Linear {
            factor: required("factor")?,
        },
        Some("llama3") => {
            let (low, high) = (required("low_freq_factor")?, required("high_freq_factor")?);
            if high <= low {
                return Err("`high_freq_factor` must be above `low_freq_factor`".into());
            }
            // Here alone, the top level comes first.
            let key = "original_max_position_embeddings";
            let original = keys.number(key)?.or(rope.number(key)?);
            let original_context = original.unwrap_or(context as f64);
            RotaryScaling::Llama3 {
                factor: required("factor")?,
                low,
                high,
                original_context,
            }
        }
        Some(other) => {
            return Err(format!(
                "the rotary type `{other}` is not supported; `default`, `linear` and `llama3` are"
            ));
        }
    };
    let theta = either("rope_theta")?.unwrap_or(10_000.0);
    Ok(RotaryConfig { theta, scaling })
}

/// `None` if the config does not list its layers' types.
fn has_sliding_layer(keys: Keys<'_>) -> Result<Option<bool>, String> {
    let Some(types) = keys.typed("layer_types", "a list", Value::as_array)? else {
        return Ok(None);
    };
    let is_known = |kind: &&Value| *kind == "full_attention" || *kind == "sliding_attention";
    match types.iter().find(|kind| !is_known(kind)) {
        Some(other) => Err(format!("{other} in `layer_types` is not supported")),
        None => Ok(Some(types.iter().any(|kind| kind == "sliding_attention"))),
    }
}

fn gpt2(keys: Keys<'_>) -> Result<ModelConfig, String> {
    // transformers accepts Llama's names for these.
    let size = |key, alias, default| keys.size(alias, keys.size(key, default)?);
    let width = size("n_embd", "hidden_size", 768)?;
    let heads = size("n_head", "num_attention_heads", 12)?;
    if !width.is_multiple_of(heads) {
        return Err(format!(
            "`n_embd` ({width}) is no multiple of `n_head` ({heads})"
        ));
    }
    if keys.flag("add_cross_attention", false)? {
        return Err("`add_cross_attention` is not supported".into());
    }
    Ok(ModelConfig {
        vocab_size: keys.size("vocab_size", 50257)?,
        width,
        layers: size("n_layer", "num_hidden_layers", 12)?,
        context: size("n_positions", "max_position_embeddings", 1024)?,
        window: None,
        tied: keys.flag("tie_word_embeddings", true)?,
        family: Family::Gpt2(Gpt2Config {
            heads,
            inner_width: keys.size("n_inner", 4 * width)?,
            norm_epsilon: keys.number("layer_norm_epsilon")?.unwrap_or(1e-5),
            activation: keys.activation("activation_function", "gelu_new")?,
            scale_by_width: keys.flag("scale_attn_weights", true)?,
            scale_by_depth: keys.flag("scale_attn_by_inverse_layer_idx", false)?,
        }),
    })
}

/// Typed access to an object, in which `null` is the same as a missing key.
#[derive(Clone, Copy)]
struct Keys<'a>(&'a Object);

impl<'a> Keys<'a> {
    fn get(self, key: &str) -> Option<&'a Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    /// An empty object is missing too.
    fn filled(self, key: &str) -> Option<&'a Value> {
        self.get(key).filter(|value| **value != json!({}))
    }

    fn typed<T>(
        self,
        key: &str,
        expected: &str,
        convert: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, String> {
        let wrong = |value| format!("`{key}` is {value}, not {expected}");
        let convert = |value| convert(value).ok_or_else(|| wrong(value));
        self.get(key).map(convert).transpose()
    }

    fn size(self, key: &str, default: usize) -> Result<usize, String> {
        let size = |value: &Value| value.as_u64().filter(|size| (1..=MAX_SIZE).contains(size));
        let size = self.typed(key, "a whole number from 1 to 2^28", size)?;
        Ok(size.map_or(default, |size| size as usize))
    }

    fn number(self, key: &str) -> Result<Option<f64>, String> {
        self.typed(key, "a positive number", |value| {
            value.as_f64().filter(|n| *n > 0.0)
        })
    }

    fn flag(self, key: &str, default: bool) -> Result<bool, String> {
        Ok(self
            .typed(key, "true or false", Value::as_bool)?
            .unwrap_or(default))
    }

    fn text(self, key: &str) -> Result<Option<&'a str>, String> {
        self.typed(key, "a string", Value::as_str)
    }

    fn activation(self, key: &str, default: &'a str) -> Result<Activation, String> {
        match self.text(key)?.unwrap_or(default) {
            "silu" | "swish" => Ok(Activation::Silu),
            "gelu" => Ok(Activation::Gelu),
            "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Ok(Activation::GeluTanh),
            "relu" => Ok(Activation::Relu),
            other => Err(format!(
                "the activation `{other}` in `{key}` is not supported"
            )),
        }
    }
}
