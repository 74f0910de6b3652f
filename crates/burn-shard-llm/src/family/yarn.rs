//! YaRN (Peng et al., 2023), which stretches a rotary embedding over a longer context.

use std::f64::consts::TAU;

use serde_json::{Value, json};

use super::{ConfigError, ConfigJson};

/// Positions beyond this are not exact in `f32`.
const MAX_CONTEXT: f64 = (1 << 24) as f64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Yarn {
    factor: f64,
    original_context: f64,
    /// Pairs that turn more often than this in the original context keep their speed.
    beta_fast: f64,
    /// Those that turn less often than this are slowed by the whole factor.
    beta_slow: f64,
    /// Whether the blend between the two begins and ends at whole pairs.
    truncate: bool,
    /// Multiplies the cosines and the sines.
    pub attention_factor: f64,
}

impl Yarn {
    pub fn read(
        rope: ConfigJson<'_>,
        original_context: f64,
        context: usize,
    ) -> Result<Self, ConfigError> {
        // transformers takes a zero for a missing value.
        let optional = |key| match rope.get(key).and_then(Value::as_f64) {
            Some(0.0) => Ok(None),
            _ => rope.number(key),
        };
        let factor = rope.number("factor")?;
        let factor = factor.unwrap_or(context as f64 / original_context);
        let gain = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        let usual_gain = match (optional("mscale")?, optional("mscale_all_dim")?) {
            (Some(own), Some(all)) => gain(own) / gain(all),
            _ => gain(1.0),
        };
        Ok(Self {
            factor,
            original_context,
            beta_fast: optional("beta_fast")?.unwrap_or(32.0),
            beta_slow: optional("beta_slow")?.unwrap_or(1.0),
            truncate: rope.flag("truncate", true)?,
            attention_factor: rope.number("attention_factor")?.unwrap_or(usual_gain),
        })
    }

    pub fn exported(&self) -> Value {
        json!({
            "rope_type": "yarn",
            "factor": self.factor,
            "original_max_position_embeddings": self.original_context as u64,
            "beta_fast": self.beta_fast,
            "beta_slow": self.beta_slow,
            "truncate": self.truncate,
            "attention_factor": self.attention_factor,
        })
    }

    /// The positions that it is meant for.
    pub fn context(&self) -> usize {
        (self.original_context * self.factor).min(MAX_CONTEXT) as usize
    }

    /// What a pair's frequency is multiplied by.
    pub fn slowing(&self, pair: usize, head_dim: usize, theta: f64) -> f64 {
        let pair_that_turns =
            |times: f64| head_dim as f64 / 2.0 * (self.original_context / (times * TAU)).log(theta);
        let mut first = pair_that_turns(self.beta_fast);
        let mut last = pair_that_turns(self.beta_slow);
        if self.truncate {
            (first, last) = (first.floor(), last.ceil());
        }
        let (first, last) = (first.max(0.0), last.min(head_dim as f64 - 1.0));
        let width = if first == last { 0.001 } else { last - first };
        let slowed = ((pair as f64 - first) / width).clamp(0.0, 1.0);
        1.0 - slowed + slowed / self.factor
    }
}
