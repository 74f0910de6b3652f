//! What makes two commands the same run. `run.json` and every checkpoint store it.
//!
//! It holds resolved values, and the [`Choices`] that stood in for missing settings, so that a new
//! default cannot change a stopped run. To change what it stores, raise [`VERSION`] and extend
//! [`migration`].

mod choices;
mod comparison;
mod migration;

use serde::{Deserialize, Deserializer, Serialize, de::Error as _};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

pub(crate) use choices::{Choices, Passes};

use super::settings::{Method, Perturb, RunRecipe, Schedule};
use crate::{
    Error, Lora, Objective, Precision, Pretrained, Quantization, data::Dataset, hf::Adapter,
};

pub(crate) const VERSION: u64 = 1;

/// Hashes are in hexadecimal, since many readers of JSON would round a number of 64 bits.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Identity {
    version: u64,
    pub fixed: Fixed,
    read: Reading,
    pub tunable: Tunable,
    pub origin: Provenance,
    pub choices: Choices,
}

/// Another value would be another run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Fixed {
    /// `None` if it is in the [`Reading`].
    model_config: Option<String>,
    /// `None` if the run's release took no hash.
    model_weights: Option<String>,
    adapter_weights: Option<String>,
    loss: String,
    add_tokens: Vec<String>,
    batch_size: usize,
    seed: u64,
    shuffle: bool,
    lora: Option<Lora>,
    pub quantize: Option<Quantization>,
    eval_fraction: Option<f64>,
    /// `None` once the best step is lost, so that a resume may do without it.
    pub keep_best: Option<bool>,
}

/// Hashes of what was made of the files. A resume changes these only if it is allowed to.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Reading {
    data: String,
    /// Only if the run keeps its best step, whose loss could not be compared with one on other rows.
    eval_data: Option<String>,
    /// Only if the run's release read some configs differently.
    model_config: Option<String>,
}

/// A resume may change these, and says so.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Tunable {
    pub rates: Rates,
    lr_scales: Vec<String>,
    weight_decay: f64,
    clip: f64,
    precision: Precision,
    perturb: Option<Perturb>,
    /// Whether the run's release recorded no option of `perturb` but its size.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    has_only_eps: bool,
    /// `None` if the run's release did not record them.
    freeze_slices: Option<Vec<String>>,
}

/// What decides the learning rates, beside the run's length.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rates {
    peak: f64,
    schedule: Schedule,
    /// In steps. Without it, the warm-up takes [`Choices::warmup_share`].
    warmup: Option<usize>,
}

/// What a resume takes over from the start of the run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Provenance {
    /// A hub id or a folder.
    pub model: String,
    /// The commit of a model from the hub.
    pub revision: Option<String>,
    /// What the chat template takes for the present.
    pub date: Option<String>,
}

/// What a run has opened and read.
pub(crate) struct Sources<'a> {
    pub objective: &'a dyn Objective,
    pub model: &'a Pretrained,
    pub quantize: Option<Quantization>,
    pub data: &'a Dataset,
    pub eval_data: Option<&'a Dataset>,
}

impl Identity {
    /// Makes the identity of a run, for which it hashes all of the model's weights.
    pub fn new(
        recipe: &RunRecipe,
        sources: &Sources<'_>,
        origin: Provenance,
        choices: Choices,
    ) -> Result<Self, Error> {
        let model = sources.model;
        let config = model.config.exported().to_string();
        let adapter = model.adapter.as_ref().map(Adapter::fingerprint);
        let eval_data = sources.eval_data.filter(|_| recipe.keeps_best());
        let default_lr = match recipe.method() {
            Some(Method::Mezo) => choices.default_lr.mezo,
            _ if recipe.has_adapters() => choices.default_lr.adapters,
            _ => choices.default_lr.full,
        };
        let update = &recipe.update;
        Ok(Self {
            version: VERSION,
            fixed: Fixed {
                model_config: Some(hex(xxh3_64(config.as_bytes()))),
                model_weights: Some(hex(model.fingerprint()?)),
                adapter_weights: adapter.transpose()?.map(hex),
                loss: sources.objective.name(),
                add_tokens: recipe.tuning.add_tokens().to_vec(),
                batch_size: recipe.batching.batch_size,
                seed: recipe.seed,
                shuffle: recipe.data.shuffle,
                lora: recipe.tuning.lora().cloned(),
                quantize: sources.quantize,
                eval_fraction: recipe.eval_fraction(),
                keep_best: Some(recipe.keeps_best()),
            },
            read: Reading {
                data: hex(sources.data.fingerprint),
                eval_data: eval_data.map(|data| hex(data.fingerprint)),
                model_config: None,
            },
            tunable: Tunable {
                rates: Rates {
                    peak: update.lr.unwrap_or(default_lr),
                    schedule: update.schedule,
                    warmup: update.warmup,
                },
                lr_scales: texts(&update.lr_scales),
                weight_decay: update.weight_decay,
                clip: update.clip,
                precision: recipe.compute.precision,
                perturb: update.perturb.clone(),
                has_only_eps: false,
                freeze_slices: Some(texts(&recipe.freeze_slices)),
            },
            origin,
            choices,
        })
    }

    /// Reads an identity that this release or any earlier one has stored.
    pub fn read<'de, D: Deserializer<'de>>(stored: D) -> Result<Self, D::Error> {
        let current = migration::to_current(Value::deserialize(stored)?);
        let current =
            current.ok_or_else(|| D::Error::custom("its identity has an unknown form"))?;
        serde_json::from_value(current).map_err(D::Error::custom)
    }

    /// Returns the learning rate of a step, from 1, in a run of `steps`.
    pub fn lr_at(&self, step: usize, steps: usize) -> f64 {
        let Rates {
            peak,
            schedule,
            warmup,
        } = self.tunable.rates;
        let warmup = warmup.unwrap_or(schedule.default_warmup(steps, self.choices.warmup_share));
        peak * schedule.factor(step, steps, warmup)
    }
}

fn hex(hash: u64) -> String {
    format!("{hash:016x}")
}

fn texts(values: &[impl ToString]) -> Vec<String> {
    values.iter().map(ToString::to_string).collect()
}
