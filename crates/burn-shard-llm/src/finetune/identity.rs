//! What makes two commands the same run.

use std::{collections::BTreeMap, path::Path};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::Finetune;
use crate::{Error, Pretrained, data::Dataset};

/// Settings in words, by their name. One that only a side has is not compared, so that a later
/// release can add more.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Identity {
    /// Another value would be another run.
    fixed: BTreeMap<String, String>,
    /// A resume may change these, and says so.
    tunable: BTreeMap<String, String>,
}

fn or_none(value: Option<impl ToString>) -> String {
    value.map_or("none".to_owned(), |value| value.to_string())
}

impl Identity {
    pub fn new(settings: &Finetune, model: &Pretrained, data: &Dataset) -> Self {
        let lora = settings.lora.as_ref();
        let fixed = [
            (
                "the model's config",
                format!(
                    "{:016x}",
                    xxh3_64(model.config.exported().to_string().as_bytes())
                ),
            ),
            ("the data's tokens", format!("{:016x}", data.fingerprint)),
            ("--batch-size", settings.batch_size.to_string()),
            ("--seed", settings.seed.to_string()),
            ("--no-shuffle", (!settings.shuffle).to_string()),
            ("--lora-rank", or_none(lora.map(|lora| lora.rank))),
            ("--lora-alpha", or_none(lora.map(|lora| lora.alpha))),
            (
                "--lora-targets",
                or_none(lora.map(|lora| lora.targets.join(","))),
            ),
        ];
        let tunable = [
            ("--lr", settings.peak_lr().to_string()),
            ("--schedule", settings.schedule.to_string()),
            ("--warmup", or_none(settings.warmup)),
            ("--weight-decay", settings.weight_decay.to_string()),
            ("--clip", settings.clip.to_string()),
            ("--precision", settings.precision.to_string()),
            ("--perturb", or_none(settings.perturb)),
            ("--perturb-eps", or_none(settings.perturb_eps)),
        ];
        let owned =
            |pairs: [(&str, String); 8]| pairs.map(|(name, value)| (name.to_owned(), value)).into();
        Self {
            fixed: owned(fixed),
            tunable: owned(tunable),
        }
    }

    pub fn check_continues(&self, earlier: &Self, out: &Path) -> Result<(), Error> {
        match differences(&earlier.fixed, &self.fixed).next() {
            Some(difference) => Err(Error::file(out, format!("holds another run: {difference}"))),
            None => Ok(()),
        }
    }

    pub fn changes_since<'a>(&'a self, earlier: &'a Self) -> impl Iterator<Item = String> {
        differences(&earlier.tunable, &self.tunable)
    }
}

fn differences<'a>(
    earlier: &'a BTreeMap<String, String>,
    now: &'a BTreeMap<String, String>,
) -> impl Iterator<Item = String> {
    now.iter().filter_map(|(name, now)| {
        let earlier = earlier.get(name).filter(|earlier| *earlier != now)?;
        Some(format!("{name} was {earlier}, and is now {now}"))
    })
}
