use std::{f64::consts::TAU, ops::Range};

use burn::{prelude::*, tensor::DType};
use burn_shard::ops;
use rayon::prelude::*;
use serde_json::{Map, Value, json};

use super::{ConfigError, ConfigJson, Packing, yarn::Yarn};

/// The settings of a rotary position embedding, from which a [pass](super::Pass::rotary) makes one.
/// The [module](crate::family) has an example.
///
/// ```
/// # use burn_shard_llm::family::RotaryConfig;
/// # struct Config { rotary: RotaryConfig }
/// # impl Config {
/// /// In `Family`: lets transformers 4 read the export of a config that version 5 wrote.
/// fn export(&self, json: &mut serde_json::Map<String, serde_json::Value>) {
///     self.rotary.export(json);
/// }
/// # }
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RotaryConfig {
    theta: f64,
    scaling: RotaryScaling,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum RotaryScaling {
    None,
    /// Slows every pair by this factor.
    Linear(f64),
    Llama3(Llama3),
    Yarn(Yarn),
}

/// Slows the pairs that turn fewer than `low` times in the original context by `factor`, leaves those
/// that turn more than `high` times, and blends in between.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Llama3 {
    factor: f64,
    low: f64,
    high: f64,
    original_context: f64,
}

impl RotaryConfig {
    /// Reads them in the spelling of transformers 4 or 5, for a model of this many positions. The types
    /// `default`, `linear`, `llama3` and `yarn` are supported, on whole heads.
    pub fn read(
        json: ConfigJson<'_>,
        context: usize,
        default_theta: f64,
    ) -> Result<Self, ConfigError> {
        let refused = |problem: &str| Err(ConfigError::new(problem));
        let none = Map::new();
        // Where a config has both spellings, transformers 5 takes `rope_scaling` too.
        let rope = match json.filled("rope_scaling").or(json.get("rope_parameters")) {
            Some(Value::Object(rope)) => ConfigJson(rope),
            Some(other) => {
                return refused(&format!("the rotary settings are {other}, not an object"));
            }
            None => ConfigJson(&none),
        };
        if rope.0.values().any(Value::is_object) {
            return refused("rotary settings that differ by layer type are not supported");
        }
        let either = |key| Ok::<_, ConfigError>(rope.number(key)?.or(json.number(key)?));
        if either("partial_rotary_factor")?.is_some_and(|share| share != 1.0) {
            return refused("a `partial_rotary_factor` other than 1 is not supported");
        }
        let required = |key| {
            let missing = || ConfigError::new(format!("the rotary settings lack `{key}`"));
            rope.number(key)?.ok_or_else(missing)
        };
        // For this key alone, transformers prefers the top level to the rotary settings.
        let original_context = || {
            let key = "original_max_position_embeddings";
            let original = json.number(key)?.or(rope.number(key)?);
            Ok::<_, ConfigError>(original.unwrap_or(context as f64))
        };
        let scaling = match rope.text("rope_type")?.or(rope.text("type")?) {
            None | Some("default") => RotaryScaling::None,
            Some("linear") => RotaryScaling::Linear(required("factor")?),
            Some("llama3") => {
                let low = required("low_freq_factor")?;
                let high = required("high_freq_factor")?;
                if high <= low {
                    return refused("`high_freq_factor` must be above `low_freq_factor`");
                }
                RotaryScaling::Llama3(Llama3 {
                    factor: required("factor")?,
                    low,
                    high,
                    original_context: original_context()?,
                })
            }
            Some("yarn") => RotaryScaling::Yarn(Yarn::read(rope, original_context()?, context)?),
            Some(other) => {
                return refused(&format!(
                    "the rotary type `{other}` is not supported; `default`, `linear`, `llama3` and `yarn` are"
                ));
            }
        };
        let theta = either("rope_theta")?.unwrap_or(default_theta);
        Ok(Self { theta, scaling })
    }

    /// Writes them into a config in both spellings.
    pub fn export(&self, config: &mut Map<String, Value>) {
        let mut parameters = match self.scaling {
            RotaryScaling::None => json!({"rope_type": "default"}),
            RotaryScaling::Linear(factor) => json!({"rope_type": "linear", "factor": factor}),
            RotaryScaling::Llama3(llama3) => json!({
                "rope_type": "llama3",
                "factor": llama3.factor,
                "low_freq_factor": llama3.low,
                "high_freq_factor": llama3.high,
                "original_max_position_embeddings": llama3.original_context as u64,
            }),
            RotaryScaling::Yarn(yarn) => yarn.exported(),
        };
        let is_scaled = self.scaling != RotaryScaling::None;
        let scaling = json!(is_scaled.then_some(&parameters));
        config.insert("rope_scaling".into(), scaling);
        config.insert("rope_theta".into(), json!(self.theta));
        parameters["rope_theta"] = json!(self.theta);
        config.insert("rope_parameters".into(), parameters);
    }

    /// The positions of a model whose config gives this many. YaRN is often added to a config without
    /// raising that number.
    pub(crate) fn context(&self, stated: usize) -> usize {
        match self.scaling {
            RotaryScaling::Yarn(yarn) => stated.max(yarn.context()),
            _ => stated,
        }
    }

    /// Radians per position for one pair of a head's elements.
    fn frequency(&self, pair: usize, head_dim: usize) -> f64 {
        let base = self.theta.powf(-2.0 * pair as f64 / head_dim as f64);
        match self.scaling {
            RotaryScaling::None => base,
            RotaryScaling::Linear(factor) => base / factor,
            RotaryScaling::Llama3(llama3) => {
                let turns = llama3.original_context * base / TAU;
                let kept = ((turns - llama3.low) / (llama3.high - llama3.low)).clamp(0.0, 1.0);
                base * (kept + (1.0 - kept) / llama3.factor)
            }
            RotaryScaling::Yarn(yarn) => base * yarn.slowing(pair, head_dim, self.theta),
        }
    }

    /// The cosines and the sines at these positions, as `[positions, head_dim / 2]`. They are `f32` in
    /// any precision, like the angles that the models were trained with.
    pub(super) fn tables(
        &self,
        positions: Range<usize>,
        head_dim: usize,
        device: &Device,
    ) -> [Tensor<2>; 2] {
        let frequencies: Vec<_> = (0..head_dim / 2)
            .map(|pair| self.frequency(pair, head_dim) as f32)
            .collect();
        let length = match self.scaling {
            RotaryScaling::Yarn(yarn) => yarn.attention_factor as f32,
            _ => 1.0,
        };
        [f32::cos, f32::sin].map(|function| {
            let row = |position: usize| {
                let angles = frequencies.iter().map(move |f| position as f32 * f);
                angles.map(move |angle| function(angle) * length)
            };
            // A GPU waits for these at the start of a step.
            let rows = positions.clone().into_par_iter().with_min_len(256);
            let values = rows.flat_map_iter(row).collect();
            let table = TensorData::new(values, [positions.len(), head_dim / 2]);
            Tensor::from_data(table, (device, DType::F32))
        })
    }
}

/// The rotary embedding of one [pass](super::Pass::rotary). The [module](crate::family) has an example.
#[derive(Clone, Debug)]
pub struct Rotary {
    /// The cosines and the sines: by position, or if rows are packed, by token.
    tables: [Tensor<2>; 2],
    is_by_token: bool,
}

impl Rotary {
    pub(super) fn new(mut tables: [Tensor<2>; 2], packing: Option<&Packing>) -> Self {
        if let Some(Packing { positions, .. }) = packing {
            tables = tables.map(|table| ops::embedding(table, positions.clone()).flatten(0, 1));
        }
        Self {
            tables,
            is_by_token: packing.is_some(),
        }
    }

    /// Turns queries or keys of `[rows, tokens, heads, head_dim]`. Element `i` of a head is paired with
    /// element `i + head_dim / 2`, as in transformers' Llama.
    pub fn apply(&self, x: Tensor<4>) -> Tensor<4> {
        let [cos, sin] = self.tables.clone();
        if !self.is_by_token {
            return ops::rotary(x, cos, sin);
        }
        let shape @ [rows, tokens, heads, head_dim] = x.dims();
        ops::rotary(x.reshape([1, rows * tokens, heads, head_dim]), cos, sin).reshape(shape)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// huggingface/transformers#29496: positions were rounded to bf16, so 256 and 257 were the same.
    #[test]
    fn angles_are_computed_in_f32_under_bf16() {
        let (config, device) = (
            RotaryConfig {
                theta: 1e4,
                scaling: RotaryScaling::None,
            },
            Device::flex(),
        );
        let [cos, sin] = config.tables(0..4096, 2, &device);
        let units = Tensor::<1>::from_floats([1.0, 0.0], &device)
            .expand([1, 4096, 1, 2])
            .cast(DType::BF16);
        let turned: Vec<f64> = burn_shard::ops::rotary(units, cos, sin)
            .into_data()
            .iter()
            .collect();
        for position in [256, 257, 4095] {
            let (sin, cos) = (position as f64).sin_cos();
            assert!(
                (turned[2 * position] - cos).hypot(turned[2 * position + 1] - sin) < 1.0 / 256.0
            );
        }
    }
}
