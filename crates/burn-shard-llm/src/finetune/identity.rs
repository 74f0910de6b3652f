//! What makes two commands the same run.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use super::Finetune;
use crate::{
    Error, Objective, Precision, Pretrained, data::Dataset, hf::Adapter, objective::CrossEntropy,
};

const ADAPTER: &str = "the adapter's hash";
const ADD_TOKENS: &str = "--add-tokens";
const CONFIG: &str = "the model's config";
const DATA: &str = "the data's tokens";
const EVAL_FRACTION: &str = "--eval-fraction";
const KEEP_BEST: &str = "--keep-best";
const LORA_TARGETS: &str = "--lora-targets";
const LOSS: &str = "the loss";
const LR_SCALE: &str = "--lr-scale";
const PRECISION: &str = "--precision";
const QUANTIZE: &str = "--quantize";

/// Settings in words, by their name. One that only a side has is not compared, so that a later
/// release can add more.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Identity {
    /// Another value would be another run.
    fixed: BTreeMap<String, String>,
    /// A resume may change these, and says so.
    tunable: BTreeMap<String, String>,
    /// The first release recorded none.
    pub origin: Option<Origin>,
}

/// What a resume takes over from the start of the run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Origin {
    /// A hub id or a folder.
    pub model: String,
    /// The commit of a model from the hub.
    pub revision: Option<String>,
    /// What the chat template takes for the present.
    pub date: Option<String>,
}

fn or_none(value: Option<impl ToString>) -> String {
    value.map_or("none".to_owned(), |value| value.to_string())
}

fn listed(values: &[impl ToString]) -> String {
    let texts: Vec<_> = values.iter().map(ToString::to_string).collect();
    or_none((!texts.is_empty()).then(|| format!("{texts:?}")))
}

fn hex(hash: u64) -> String {
    format!("{hash:016x}")
}

fn hash_of(config: &Value) -> String {
    hex(xxh3_64(config.to_string().as_bytes()))
}

fn by_name<const N: usize>(pairs: [(&str, String); N]) -> BTreeMap<String, String> {
    pairs.map(|(name, value)| (name.to_owned(), value)).into()
}

impl Identity {
    /// It reads all of the model's weights.
    pub fn new(
        settings: &Finetune,
        objective: &dyn Objective,
        model: &Pretrained,
        data: &Dataset,
        eval_data: Option<&Dataset>,
        origin: Origin,
    ) -> Result<Self, Error> {
        let lora = settings.lora.as_ref();
        let targets = lora.map(|lora| lora.targets.join(","));
        let adapter = model
            .adapter
            .as_ref()
            .map(Adapter::fingerprint)
            .transpose()?;
        let mut fixed = by_name([
            (CONFIG, hash_of(&model.config.exported())),
            ("the model's weights' hash", hex(model.fingerprint()?)),
            (DATA, hex(data.fingerprint)),
            (ADD_TOKENS, listed(&settings.add_tokens)),
            (LOSS, objective.name()),
            ("--batch-size", settings.batch_size.to_string()),
            ("--seed", settings.seed.to_string()),
            ("--no-shuffle", (!settings.shuffle).to_string()),
            ("--lora-rank", or_none(lora.map(|lora| lora.rank))),
            ("--lora-alpha", or_none(lora.map(|lora| lora.alpha))),
            (LORA_TARGETS, or_none(targets)),
            (ADAPTER, or_none(adapter.map(hex))),
            (QUANTIZE, or_none(settings.quantize)),
            (EVAL_FRACTION, or_none(settings.eval_fraction)),
            (KEEP_BEST, settings.keep_best.to_string()),
        ]);
        // Losses on other rows could not be compared with the best so far.
        if let Some(eval_data) = eval_data.filter(|_| settings.keep_best) {
            fixed.insert(
                "the evaluation data's tokens".into(),
                hex(eval_data.fingerprint),
            );
        }
        let tunable = by_name([
            ("--lr", settings.peak_lr().to_string()),
            (LR_SCALE, listed(&settings.lr_scales)),
            ("--schedule", settings.schedule.to_string()),
            ("--warmup", or_none(settings.warmup)),
            ("--weight-decay", settings.weight_decay.to_string()),
            ("--clip", settings.clip.to_string()),
            (PRECISION, settings.precision.to_string()),
            ("--perturb", or_none(settings.perturb)),
            (
                "--perturb-params",
                or_none(settings.perturb_params.as_ref()),
            ),
            ("--perturb-eps", or_none(settings.perturb_eps)),
            ("--perturb-alpha", or_none(settings.perturb_alpha)),
            ("--perturb-steps", or_none(settings.perturb_steps)),
            ("--perturb-init", or_none(settings.perturb_init)),
        ]);
        Ok(Self {
            fixed,
            tunable,
            origin: Some(origin),
        })
    }

    /// Returns a warning for each thing that has changed, but leaves it the same run.
    pub fn check_continues(
        &self,
        earlier: &Self,
        model: &Pretrained,
        data: &Dataset,
        out: &Path,
    ) -> Result<Vec<String>, Error> {
        let earlier = &earlier.with_later_settings();
        let is_first_release = earlier.origin.is_none();
        let mut warnings = Vec::new();
        for [name, was, now] in differences(&earlier.fixed, &self.fixed) {
            let set = |list: &str| BTreeSet::from_iter(list.split(',').map(str::to_owned));
            warnings.push(match name {
                LORA_TARGETS if set(was) == set(now) => continue,
                CONFIG
                    if is_first_release
                        && was == hash_of(&model.config.exported_by_first_release()) =>
                {
                    "the release that began this run misread the config's rotary settings: it goes \
                     on with the corrected ones"
                }
                DATA if is_first_release && was == hex(data.last_fingerprint) => {
                    "the release that began this run read only the last data file: it goes on with \
                     the rows of all"
                }
                DATA if is_first_release && data.is_corrected => {
                    "the data's tokens have changed: the tokenization of such rows was corrected \
                     after the release that began this run, which goes on with the corrected rows"
                }
                _ => {
                    let problem = format!("holds another run: {}", change([name, was, now]));
                    return Err(Error::file(out, problem));
                }
            });
        }
        if is_first_release && self.tunable[PRECISION] == Precision::Bf16.to_string() {
            warnings.push(
                "the release that began this run rounded sums of gradients to bf16: it goes on with \
                 sums in f32, so its losses may differ a little from that release's",
            );
        }
        let warnings = warnings.into_iter().map(str::to_owned);
        let changes = differences(&earlier.tunable, &self.tunable).map(change);
        Ok(warnings.chain(changes).collect())
    }

    /// With what a run had in effect for the settings that its release lacked.
    fn with_later_settings(&self) -> Self {
        let mut all = self.clone();
        let none = || or_none(None::<&str>);
        for name in [ADD_TOKENS, ADAPTER, QUANTIZE, EVAL_FRACTION] {
            all.fixed.entry(name.into()).or_insert_with(none);
        }
        all.fixed
            .entry(KEEP_BEST.into())
            .or_insert(false.to_string());
        all.fixed.entry(LOSS.into()).or_insert(CrossEntropy.name());
        all.tunable.entry(LR_SCALE.into()).or_insert_with(none);
        all
    }

    /// The flags among its settings that are in use, with their values.
    pub fn flags(&self) -> impl Iterator<Item = (&str, &str)> {
        let all = self.fixed.iter().chain(&self.tunable);
        all.map(|(name, value)| (name.as_str(), value.as_str()))
            .filter(|(name, value)| {
                name.starts_with("--") && !["none", "false", ""].contains(value)
            })
    }

    /// Whether both ask for the same learning rates, given the same number of steps.
    pub fn has_rates_of(&self, earlier: &Self) -> bool {
        differences(&earlier.tunable, &self.tunable)
            .all(|[name, ..]| !["--lr", "--schedule", "--warmup"].contains(&name))
    }
}

/// Each is a name, what it was, and what it is now.
fn differences<'a>(
    earlier: &'a BTreeMap<String, String>,
    now: &'a BTreeMap<String, String>,
) -> impl Iterator<Item = [&'a str; 3]> {
    now.iter().filter_map(|(name, now)| {
        let was = earlier.get(name).filter(|was| *was != now)?;
        Some([name, was, now].map(String::as_str))
    })
}

fn change([name, was, now]: [&str; 3]) -> String {
    format!("{name} was {was}, and is now {now}")
}
