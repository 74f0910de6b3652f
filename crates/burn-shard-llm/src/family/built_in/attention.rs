//! The attention of Llama and Gemma: rotary, with grouped keys and an optional sliding window.

use std::sync::Arc;

use burn::prelude::*;
use serde_json::Value;

use crate::family::{Architecture, BlockPass, ConfigError, ConfigJson, Linear, Norm, Rotary};

#[derive(Clone, Debug, PartialEq)]
pub(super) struct AttentionConfig {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// Multiplies the scores.
    pub scale: f64,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub windows: Windows,
}

#[derive(Module, Debug)]
pub(super) struct Attention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
    q_norm: Option<Norm>,
    k_norm: Option<Norm>,
}

impl AttentionConfig {
    pub fn describe(&self, architecture: &mut Architecture) {
        architecture.attention_width = self.heads * self.head_dim;
        architecture.window = self.windows.size;
        architecture.applies_window = true;
    }

    /// `head_norm` makes the norm for each head of the queries or the keys, if they have one.
    pub fn init(
        &self,
        width: usize,
        head_norm: impl Fn() -> Option<Norm>,
        device: &Device,
    ) -> Attention {
        let queries = self.heads * self.head_dim;
        let keys = self.kv_heads * self.head_dim;
        Attention {
            q_proj: Linear::new(width, queries, self.qkv_bias, device),
            k_proj: Linear::new(width, keys, self.qkv_bias, device),
            v_proj: Linear::new(width, keys, self.qkv_bias, device),
            o_proj: Linear::new(queries, width, self.output_bias, device),
            q_norm: head_norm(),
            k_norm: head_norm(),
        }
    }
}

impl Attention {
    pub fn forward(
        &self,
        x: Tensor<2>,
        config: &AttentionConfig,
        rotary: &Rotary,
        pass: BlockPass<'_>,
    ) -> Tensor<2> {
        let slides = config.windows.slides(pass.index());
        let pass = pass.with_window(config.windows.size.filter(|_| slides));
        let heads = |linear: &Linear| pass.split_heads(linear.forward(x.clone()), config.head_dim);
        let turned = |linear, norm: &Option<Norm>| match norm {
            Some(norm) => rotary.apply(norm.forward(heads(linear))),
            None => rotary.apply(heads(linear)),
        };
        let q = turned(&self.q_proj, &self.q_norm);
        let k = turned(&self.k_proj, &self.k_norm);
        let v = heads(&self.v_proj);
        self.o_proj.forward(pass.attend(q, k, v, config.scale))
    }
}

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
