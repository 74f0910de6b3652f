//! What our adapters say about the model that they were trained on, to find the mix-ups that shapes do
//! not show. It is in the metadata of their weights, so it goes wherever those are copied.

use std::path::Path;

use burn::prelude::*;
use burn_shard::{NamedParams, ParamInfo};
use burn_shard_format::{Weights, nf4};
use serde::{Deserialize, Serialize};

use super::factors::AdaptedLayer;
use crate::{CausalLm, Error, Pretrained, family::WeightLayout, hf::optional_json};

const SAMPLED_WEIGHTS: usize = 4;
/// One block of quantization.
const SAMPLED_VALUES: usize = 64;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct BaseNote {
    pub is_nf4: bool,
    samples: Vec<Probe>,
}

/// The first elements that make a linear layer's first output.
#[derive(Debug, Serialize, Deserialize)]
struct Probe {
    weight: String,
    /// The distance between two of them in the weight.
    stride: usize,
    before: Vec<f32>,
    merged: Vec<f32>,
}

impl BaseNote {
    /// `factors` are `a` and `b` of each target.
    pub fn of(
        model: &CausalLm,
        base: &Pretrained,
        targets: &[AdaptedLayer],
        factors: &[[TensorData; 2]],
    ) -> Result<Self, Error> {
        let table = model.param_table()?;
        let layouts = model.linear_weights();
        let is_nf4 = |row: &ParamInfo| {
            layouts
                .get(&row.name)
                .is_some_and(|own| row.storage == Some(own.nf4()))
        };
        let is_trained = |factor: &TensorData| factor.iter::<f32>().any(|value| value != 0.0);
        let changed = targets.iter().zip(factors).filter(|(target, pair)| {
            layouts.contains_key(&target.weight()) && pair.iter().all(is_trained)
        });
        let mut samples = Vec::new();
        for (target, [a, b]) in changed.take(SAMPLED_WEIGHTS) {
            let weight = target.weight();
            let row = table.get(&weight).expect("it has factors");
            let shape = &row.shape;
            let (stride, inputs) = match layouts[&weight] {
                WeightLayout::OutIn => (1, shape[0] * shape[1]),
                WeightLayout::InOut => (shape[1], shape[0]),
            };
            let mut before = sample(base, &weight, stride, inputs.min(SAMPLED_VALUES))?;
            if is_nf4(row) {
                before = nf4::expand(&nf4::quantize(&before), before.len());
            }
            let a = Vec::from_iter(a.iter::<f32>());
            let b = Vec::from_iter(b.iter::<f32>());
            let rank = a.len() / shape[0];
            let merge = |(index, value): (usize, &f32)| {
                let row = index * stride / shape[1];
                let column = index * stride % shape[1];
                let product = (0..rank).map(|k| a[row * rank + k] * b[k * shape[1] + column]);
                value + target.scale as f32 * product.sum::<f32>()
            };
            let merged = before.iter().enumerate().map(merge).collect();
            samples.push(Probe {
                weight,
                stride,
                before,
                merged,
            });
        }
        Ok(Self {
            is_nf4: table.iter().any(is_nf4),
            samples,
        })
    }

    /// An adapter without a note may still lie in the folder of the run that made it.
    pub fn read(weights: &Weights, folder: &Path) -> Self {
        if let Some(Ok(note)) = weights.note().map(serde_json::from_str) {
            return note;
        }
        let run = optional_json(&folder.join("../run.json")).unwrap_or_default();
        // The second key is that of an identity without a version.
        let is_nf4 = run["fixed"]["quantize"] == "nf4" || run["fixed"]["--quantize"] == "nf4";
        Self {
            is_nf4: is_nf4 && folder.ends_with("adapter"),
            samples: Vec::new(),
        }
    }

    /// Whether the model has the adapter in its weights already, in whatever precision.
    pub fn is_merged_into(&self, model: &Pretrained, folder: &Path) -> Result<bool, Error> {
        let mut from_before = 0.0;
        let mut from_merged = 0.0;
        let mut size = 0.0;
        for probe in &self.samples {
            let values = sample(model, &probe.weight, probe.stride, probe.merged.len())?;
            for ((value, before), merged) in values.iter().zip(&probe.before).zip(&probe.merged) {
                from_before += (value - before).powi(2);
                from_merged += (value - merged).powi(2);
                size += merged.powi(2);
            }
        }
        let rounding = size * f32::powi(2.0, -16);
        let of_run = folder.join("../model").canonicalize().ok();
        let is_of_run = folder.ends_with("adapter") && folder.join("../run.json").exists();
        Ok(from_merged < 0.5 * from_before && from_merged <= rounding
            || is_of_run && of_run == model.folder().canonicalize().ok())
    }
}

fn sample(
    model: &Pretrained,
    weight: &str,
    stride: usize,
    count: usize,
) -> Result<Vec<f32>, Error> {
    let data = model.held(weight, None)?;
    let values = data.iter().flat_map(|data| data.iter::<f32>());
    Ok(values.step_by(stride.max(1)).take(count).collect())
}
