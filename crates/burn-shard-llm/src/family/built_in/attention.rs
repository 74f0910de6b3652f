//! What the configs of several families say about attention.

use std::sync::Arc;

use serde_json::Value;

use crate::family::{Architecture, ConfigError, ConfigJson};

/// Which layers have sliding attention.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Windows {
    size: Option<usize>,
    /// By layer.
    slides: Arc<[bool]>,
}

impl Windows {
    /// `by_default` says whether a layer slides, if the config does not list their types.
    pub fn read(
        json: ConfigJson<'_>,
        layers: usize,
        by_default: impl Fn(usize) -> bool,
    ) -> Result<Self, ConfigError> {
        let slides = |kind: &Value| match kind.as_str() {
            Some("sliding_attention") => Ok(true),
            Some("full_attention") => Ok(false),
            _ => Err(ConfigError::new(format!(
                "{kind} in `layer_types` is not supported"
            ))),
        };
        let listed = json.typed("layer_types", "a list", Value::as_array)?;
        let slides: Arc<[bool]> = match listed {
            Some(types) => types.iter().map(slides).collect::<Result<_, _>>()?,
            None => (0..layers).map(by_default).collect(),
        };
        // Here a null is not a missing key: it says that there is no window.
        if !slides.contains(&true) || json.object().get("sliding_window") == Some(&Value::Null) {
            return Ok(Self { size: None, slides });
        }
        if slides.len() != layers {
            return Err(ConfigError::new(format!(
                "`layer_types` lists {} layers, but there are {layers}",
                slides.len()
            )));
        }
        let size = Some(json.size("sliding_window", 4096)?);
        Ok(Self { size, slides })
    }

    pub fn slides(&self, layer: usize) -> bool {
        self.slides.get(layer) == Some(&true)
    }

    pub fn of(&self, layer: usize) -> Option<usize> {
        self.size.filter(|_| self.slides(layer))
    }

    pub fn describe(&self, architecture: &mut Architecture) {
        architecture.window = self.size;
        architecture.applies_window = true;
    }
}

pub(super) fn check_heads(
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
) -> Result<(), ConfigError> {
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
    Ok(())
}
