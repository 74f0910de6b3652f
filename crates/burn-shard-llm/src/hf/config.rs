//! `config.json`, in the spellings of transformers 4 and 5. A missing key has transformers' default,
//! and an option that would change the arithmetic is implemented or refused, never ignored.

use std::{fs, path::Path, slice};

use serde_json::{Map, Value, json};

use crate::{
    Error,
    error::InFile,
    family::{ConfigError, ConfigJson, read_config},
    model::ModelConfig,
};

type Object = Map<String, Value>;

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
        let source =
            serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| {
                Error::caused(path, format!("is not a JSON object: {error}"), error)
            })?;
        Self::parse(source).in_file(path)
    }

    fn parse(source: Object) -> Result<Self, ConfigError> {
        let refused = |problem| Err(ConfigError::new(problem));
        let json = ConfigJson(&source);
        if json.get("quantization_config").is_some() {
            return refused("the model is quantized; fine-tuning needs the unquantized one");
        }
        // transformers takes a null for false.
        if source.get("is_causal").is_some_and(|flag| flag != true) {
            return refused("`is_causal` is not true, but only causal attention is supported");
        }
        if json.filled("per_layer_config").is_some() {
            return refused("`per_layer_config` is not supported");
        }
        let (architecture, family) = read_config(json)?;
        Ok(Self {
            model: ModelConfig {
                architecture,
                family,
            },
            eos_tokens: json.get("eos_token_id").map(token_ids).unwrap_or_default(),
            source,
        })
    }

    pub(super) fn set_vocab_size(&mut self, size: usize) {
        self.model.architecture.vocab_size = size;
        self.source.insert("vocab_size".into(), json!(size));
    }

    pub fn untie(&mut self) {
        self.model.architecture.tied = false;
        self.source
            .insert("tie_word_embeddings".into(), json!(false));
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

    /// The config of an `f32` export, which both versions of transformers read alike.
    pub fn exported(&self) -> Value {
        let mut config = self.source.clone();
        for key in ["dtype", "torch_dtype"] {
            config.insert(key.into(), json!("float32"));
        }
        self.model.family.amend_export(&mut config);
        Value::Object(config)
    }
}

/// One id, or a list of them.
pub(super) fn token_ids(value: &Value) -> Vec<u32> {
    let id = |id: &Value| id.as_u64()?.try_into().ok();
    one_or_more(value).iter().filter_map(id).collect()
}

/// The items of a list, or any other value by itself.
pub(super) fn one_or_more(value: &Value) -> &[Value] {
    value.as_array().map_or(slice::from_ref(value), |all| all)
}
