//! What makes two commands the same run.

use std::{collections::BTreeSet, path::Path};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    Finetune,
    choices::Choices,
    migration::{Settings, Stored},
};
use crate::{Error, Objective, Pretrained, Quantization, data::Dataset, hf::Adapter};

const KEEP_BEST: &str = "--keep-best";
const LORA_TARGETS: &str = "--lora-targets";
const QUANTIZE: &str = "--quantize";

/// Settings in words, by their name. One that only a side has is not compared, so that a later
/// release can add more.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(from = "Stored<Origin>")]
pub(super) struct Identity {
    /// Another value would be another run.
    fixed: Settings,
    /// What was made of the files. A resume changes these only if it is allowed to.
    read: Settings,
    /// A resume may change these, and says so.
    tunable: Settings,
    pub origin: Origin,
    pub choices: Choices,
}

impl From<Stored<Origin>> for Identity {
    fn from(stored: Stored<Origin>) -> Self {
        let stored = stored.migrated();
        Self {
            fixed: stored.fixed,
            read: stored.read,
            tunable: stored.tunable,
            origin: stored.origin.unwrap_or_default(),
            choices: stored.choices.unwrap_or_default(),
        }
    }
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

fn by_name<const N: usize>(pairs: [(&str, String); N]) -> Settings {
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
        choices: Choices,
    ) -> Result<Self, Error> {
        let lora = settings.lora.as_ref();
        let targets = lora.map(|lora| lora.targets.join(","));
        let adapter = model
            .adapter
            .as_ref()
            .map(Adapter::fingerprint)
            .transpose()?;
        let fixed = by_name([
            ("the model's config", hash_of(&model.config.exported())),
            ("the model's weights' hash", hex(model.fingerprint()?)),
            ("--add-tokens", listed(&settings.add_tokens)),
            ("the loss", objective.name()),
            ("--batch-size", settings.batch_size.to_string()),
            ("--seed", settings.seed.to_string()),
            ("--no-shuffle", (!settings.shuffle).to_string()),
            ("--lora-rank", or_none(lora.map(|lora| lora.rank))),
            ("--lora-alpha", or_none(lora.map(|lora| lora.alpha))),
            (LORA_TARGETS, or_none(targets)),
            ("the adapter's hash", or_none(adapter.map(hex))),
            (QUANTIZE, or_none(settings.quantize)),
            ("--eval-fraction", or_none(settings.eval_fraction)),
            (KEEP_BEST, settings.keep_best.to_string()),
        ]);
        let mut read = by_name([("the data's tokens", hex(data.fingerprint))]);
        // Losses on other rows could not be compared with the best so far.
        if let Some(eval_data) = eval_data.filter(|_| settings.keep_best) {
            read.insert(
                "the evaluation data's tokens".into(),
                hex(eval_data.fingerprint),
            );
        }
        let tunable = by_name([
            ("--lr", settings.peak_lr().to_string()),
            ("--lr-scale", listed(&settings.lr_scales)),
            ("--schedule", settings.schedule.to_string()),
            ("--warmup", or_none(settings.warmup)),
            ("--weight-decay", settings.weight_decay.to_string()),
            ("--clip", settings.clip.to_string()),
            ("--precision", settings.precision.to_string()),
            ("--perturb", or_none(settings.perturb)),
            (
                "--perturb-params",
                or_none(settings.perturb_params.as_ref()),
            ),
            ("--perturb-eps", or_none(settings.perturb_eps)),
            ("--perturb-alpha", or_none(settings.perturb_alpha)),
            ("--perturb-steps", or_none(settings.perturb_steps)),
            ("--perturb-init", or_none(settings.perturb_init)),
            ("the list of frozen slices", listed(&settings.freeze_slices)),
        ]);
        Ok(Self {
            fixed,
            read,
            tunable,
            origin,
            choices,
        })
    }

    /// Returns a warning for each thing that has changed, but leaves it the same run.
    pub fn check_continues(
        &self,
        earlier: &Self,
        allows_changed_data: bool,
        out: &Path,
    ) -> Result<Vec<String>, Error> {
        let set = |list: &str| BTreeSet::from_iter(list.split(',').map(str::to_owned));
        let is_reordered =
            |[name, was, now]: &[&str; 3]| *name == LORA_TARGETS && set(was) == set(now);
        if let Some(difference) =
            differences(&earlier.fixed, &self.fixed).find(|own| !is_reordered(own))
        {
            return Err(Error::file(
                out,
                format!("holds another run: {}", change(difference)),
            ));
        }
        let read =
            differences(&earlier.read, &self.read).chain(differences(&earlier.read, &self.fixed));
        let mut changes = Vec::from_iter(read.map(change));
        if let Some(first) = changes.first().filter(|_| !allows_changed_data) {
            let problem = format!(
                "holds a run on other data, or on data that was read otherwise: {first}; to go on \
                 all the same, add --allow-changed-data"
            );
            return Err(Error::file(out, problem));
        }
        changes.extend(differences(&earlier.tunable, &self.tunable).map(change));
        Ok(changes)
    }

    pub fn quantization(&self) -> Option<Quantization> {
        self.fixed.get(QUANTIZE)?.parse().ok()
    }

    pub fn keeps_best(&self) -> bool {
        self.fixed
            .get(KEEP_BEST)
            .is_some_and(|value| value == "true")
    }

    /// Lets a resume do without the best step.
    pub fn release_best(&mut self) {
        self.fixed.remove(KEEP_BEST);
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
fn differences<'a>(earlier: &'a Settings, now: &'a Settings) -> impl Iterator<Item = [&'a str; 3]> {
    now.iter().filter_map(|(name, now)| {
        let was = earlier.get(name).filter(|was| *was != now)?;
        Some([name, was, now].map(String::as_str))
    })
}

fn change([name, was, now]: [&str; 3]) -> String {
    format!("{name} was {was}, and is now {now}")
}
