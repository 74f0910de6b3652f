//! The `config.json` of diffusers' `FluxTransformer2DModel`.

use std::{error::Error, fs, path::Path};

use burn::serde::Deserialize;
use serde_json::{Map, Value};

/// A field that this does not know could change the model, and so is an error.
#[derive(Debug, Deserialize)]
#[serde(crate = "burn::serde", default, deny_unknown_fields)]
pub struct FluxConfig {
    pub patch_size: usize,
    pub in_channels: usize,
    pub out_channels: Option<usize>,
    pub num_layers: usize,
    pub num_single_layers: usize,
    pub attention_head_dim: usize,
    pub num_attention_heads: usize,
    pub joint_attention_dim: usize,
    pub pooled_projection_dim: usize,
    pub guidance_embeds: bool,
    /// How many of a head's elements turn with each axis of a token's position.
    pub axes_dims_rope: [usize; 3],
}

/// Diffusers' defaults, on which the published configs rely.
impl Default for FluxConfig {
    fn default() -> Self {
        Self {
            patch_size: 1,
            in_channels: 64,
            out_channels: None,
            num_layers: 19,
            num_single_layers: 38,
            attention_head_dim: 128,
            num_attention_heads: 24,
            joint_attention_dim: 4096,
            pooled_projection_dim: 768,
            guidance_embeds: false,
            axes_dims_rope: [16, 56, 56],
        }
    }
}

impl FluxConfig {
    pub fn read(folder: &Path) -> Result<Self, Box<dyn Error>> {
        let text = fs::read(folder.join("config.json"))?;
        let mut fields: Map<String, Value> = serde_json::from_slice(&text)?;
        // These only say what wrote the file.
        fields.retain(|name, _| !name.starts_with('_'));
        let config: Self = serde_json::from_value(fields.into())?;
        let axes = config.axes_dims_rope;
        let are_even = axes.iter().all(|dim| dim.is_multiple_of(2));
        if !are_even || axes.iter().sum::<usize>() != config.attention_head_dim {
            return Err("`axes_dims_rope` must be even, and add up to `attention_head_dim`".into());
        }
        Ok(config)
    }

    pub fn width(&self) -> usize {
        self.num_attention_heads * self.attention_head_dim
    }
}
