//! Typed access to `config.json`.

use serde_json::{Map, Value, json};

use super::Activation;

/// Far above any real size, and low enough that products of sizes cannot overflow.
const MAX_SIZE: u64 = 1 << 28;

/// Why a config is refused. The file's name is put before it. The [module](crate::family) has an example.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

impl ConfigError {
    /// The problem should name the key.
    pub fn new(problem: impl Into<String>) -> Self {
        Self(problem.into())
    }
}

/// A model's `config.json`, in which `null` is the same as a missing key. A value of the wrong type is
/// an error that names its key. The [module](crate::family) has an example.
///
/// ```
/// # use burn_shard_llm::family::{ConfigError, ConfigJson};
/// fn check(json: ConfigJson<'_>) -> Result<(), ConfigError> {
///     let is_bounded = json.get("clip_qkv").is_some();
///     // For this key, a null means "no window" and a missing key means 4096.
///     let slides = json.object().get("sliding_window").is_none_or(|size| !size.is_null());
///     if is_bounded || slides || json.text("norm_type")? == Some("batch") {
///         return Err(ConfigError::new("`clip_qkv`, a window and batch norms are not supported"));
///     }
///     Ok(())
/// }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct ConfigJson<'a>(pub(crate) &'a Map<String, Value>);

impl<'a> ConfigJson<'a> {
    /// All its keys, including those that are `null`.
    pub fn object(self) -> &'a Map<String, Value> {
        self.0
    }

    /// A value of any type.
    pub fn get(self, key: &str) -> Option<&'a Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    /// A whole number from 1 to 2²⁸.
    pub fn size(self, key: &str, default: usize) -> Result<usize, ConfigError> {
        let size = |value: &Value| value.as_u64().filter(|size| (1..=MAX_SIZE).contains(size));
        let size = self.typed(key, "a whole number from 1 to 2^28", size)?;
        Ok(size.map_or(default, |size| size as usize))
    }

    /// A positive number.
    pub fn number(self, key: &str) -> Result<Option<f64>, ConfigError> {
        let positive = |value: &Value| value.as_f64().filter(|number| *number > 0.0);
        self.typed(key, "a positive number", positive)
    }

    /// True or false.
    pub fn flag(self, key: &str, default: bool) -> Result<bool, ConfigError> {
        let flag = self.typed(key, "true or false", Value::as_bool)?;
        Ok(flag.unwrap_or(default))
    }

    /// A string.
    pub fn text(self, key: &str) -> Result<Option<&'a str>, ConfigError> {
        self.typed(key, "a string", Value::as_str)
    }

    /// An activation function, by transformers' name for it.
    pub fn activation(self, key: &str, default: &'a str) -> Result<Activation, ConfigError> {
        match self.text(key)?.unwrap_or(default) {
            "silu" | "swish" => Ok(Activation::Silu),
            "gelu" => Ok(Activation::Gelu),
            "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Ok(Activation::GeluTanh),
            "relu" => Ok(Activation::Relu),
            other => Err(ConfigError::new(format!(
                "the activation `{other}` in `{key}` is not supported"
            ))),
        }
    }

    /// Like `get`, but an empty object counts as missing too.
    pub(crate) fn filled(self, key: &str) -> Option<&'a Value> {
        self.get(key).filter(|value| **value != json!({}))
    }

    pub(crate) fn typed<T>(
        self,
        key: &str,
        expected: &str,
        convert: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, ConfigError> {
        let wrong = |value| ConfigError::new(format!("`{key}` is {value}, not {expected}"));
        let convert = |value| convert(value).ok_or_else(|| wrong(value));
        self.get(key).map(convert).transpose()
    }
}
