//! What makes two commands the same run. `run.json` and every checkpoint store it.
//!
//! It holds resolved values, and the [`Choices`] that stood in for missing settings, so that a new
//! default cannot change a stopped run. A field of its three compared parts has the name of its
//! [`Setting`](crate::Setting), unless [`comparison`] calls it otherwise. To change what it stores,
//! raise [`VERSION`] and extend [`migration`]. The perturbations' default sizes are not stored, so a
//! change to one of them needs that too.

mod choices;
mod comparison;
mod migration;

use std::collections::BTreeSet;

use serde::{Deserialize, Deserializer, Serialize, de::Error as _};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

pub(crate) use choices::Choices;

use super::settings::{Method, RunRecipe, Schedule};
use crate::{Error, Objective, Precision, Pretrained, Quantization, data::Dataset, hf::Adapter};

pub(crate) const VERSION: u64 = 1;

/// Hashes are in hexadecimal, since many readers of JSON would round a number of 64 bits.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Identity {
    version: u64,
    pub fixed: Fixed,
    read: Reading,
    tunable: Tunable,
    /// Whether the run's release recorded no option of its perturbation but the size.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    has_only_eps: bool,
    pub origin: Provenance,
    pub choices: Choices,
}

/// Another value would be another run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Fixed {
    add_tokens: Vec<String>,
    batch_size: usize,
    eval_fraction: Option<f64>,
    /// `None` once the best step is lost, so that a resume may do without it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keep_best: Option<bool>,
    lora_alpha: Option<f64>,
    lora_rank: Option<usize>,
    lora_targets: Option<String>,
    no_shuffle: bool,
    pub quantize: Option<Quantization>,
    seed: u64,
    adapter_weights: Option<String>,
    loss: String,
    /// `None` if it is in the [`Reading`].
    #[serde(skip_serializing_if = "Option::is_none")]
    model_config: Option<String>,
    /// `None` if the run's release took no hash.
    #[serde(skip_serializing_if = "Option::is_none")]
    model_weights: Option<String>,
}

/// Hashes of what was made of the files. A resume changes these only if it is allowed to.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Reading {
    data: String,
    /// Only if the run keeps its best step, whose loss could not be compared with one on other rows.
    #[serde(skip_serializing_if = "Option::is_none")]
    eval_data: Option<String>,
    /// Only if the run's release read some configs differently.
    #[serde(skip_serializing_if = "Option::is_none")]
    model_config: Option<String>,
}

/// A resume may change these, and says so.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Tunable {
    clip: f64,
    lr: f64,
    lr_scales: Vec<String>,
    perturb: Option<Method>,
    perturb_alpha: Option<f64>,
    perturb_eps: Option<f64>,
    perturb_init: Option<f64>,
    perturb_params: Option<String>,
    perturb_steps: Option<usize>,
    precision: Precision,
    schedule: Schedule,
    /// In steps. Without it, the warm-up takes [`Choices::warmup_share`].
    warmup: Option<usize>,
    weight_decay: f64,
    /// `None` if the run's release did not record them.
    #[serde(skip_serializing_if = "Option::is_none")]
    freeze_slices: Option<Vec<String>>,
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
        let eval_data = sources.eval_data.filter(|_| recipe.keep_best);
        let default_lr = match recipe.perturb {
            Some(Method::Mezo) => choices.default_lr.mezo,
            _ if recipe.has_adapters() => choices.default_lr.adapters,
            _ => choices.default_lr.full,
        };
        let lora = recipe.lora.as_ref();
        Ok(Self {
            version: VERSION,
            fixed: Fixed {
                add_tokens: recipe.add_tokens.clone(),
                batch_size: recipe.batch_size,
                eval_fraction: recipe.eval_fraction,
                keep_best: Some(recipe.keep_best),
                lora_alpha: lora.map(|lora| lora.alpha),
                lora_rank: lora.map(|lora| lora.rank),
                lora_targets: lora.map(|lora| sorted(lora.targets.iter().map(String::as_str))),
                no_shuffle: !recipe.shuffle,
                quantize: sources.quantize,
                seed: recipe.seed,
                model_weights: Some(hex(model.fingerprint()?)),
                model_config: Some(hex(xxh3_64(config.as_bytes()))),
                adapter_weights: adapter.transpose()?.map(hex),
                loss: sources.objective.name(),
            },
            read: Reading {
                data: hex(sources.data.fingerprint),
                eval_data: eval_data.map(|data| hex(data.fingerprint)),
                model_config: None,
            },
            tunable: Tunable {
                clip: recipe.clip,
                lr: recipe.lr.unwrap_or(default_lr),
                lr_scales: texts(&recipe.lr_scales),
                perturb: recipe.perturb,
                perturb_alpha: recipe.perturb_alpha,
                perturb_eps: recipe.perturb_eps,
                perturb_init: recipe.perturb_init,
                perturb_params: recipe.perturb_params.clone(),
                perturb_steps: recipe.perturb_steps,
                precision: recipe.precision,
                schedule: recipe.schedule,
                warmup: recipe.warmup,
                weight_decay: recipe.weight_decay,
                freeze_slices: Some(texts(&recipe.freeze_slices)),
            },
            has_only_eps: false,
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
        let Tunable { lr, schedule, .. } = self.tunable;
        let default = schedule.default_warmup(steps, self.choices.warmup_share);
        lr * schedule.factor(step, steps, self.tunable.warmup.unwrap_or(default))
    }

    /// Whether only the lengths of the two runs could give them different learning rates.
    pub fn has_rates_of(&self, other: &Self) -> bool {
        let [own, other] = [&self.tunable, &other.tunable];
        own.lr == other.lr && own.schedule == other.schedule && own.warmup == other.warmup
    }
}

/// Returns LoRA's targets as one text, which their order does not change.
fn sorted<'a>(targets: impl Iterator<Item = &'a str>) -> String {
    Vec::from_iter(BTreeSet::from_iter(targets)).join(",")
}

fn hex(hash: u64) -> String {
    format!("{hash:016x}")
}

fn texts(values: &[impl ToString]) -> Vec<String> {
    values.iter().map(ToString::to_string).collect()
}
