//! How two identities differ, in terms that a user knows.

use std::{collections::BTreeSet, path::Path};

use super::{Identity, Rates};
use crate::{
    Error, Setting, Warning,
    finetune::settings::{Perturb, Resume},
};

#[derive(Clone, Copy, PartialEq)]
enum Subject {
    Setting(Setting),
    Input(&'static str),
}

/// A value as a message shows it, or `None` if it is unknown, and so is not compared.
type Compared = (Subject, Option<String>);

const MODEL_CONFIG: &str = "the model's config";
const NONE: &str = "none";

impl Identity {
    /// Returns a warning for each change since `earlier`, or an error if one makes it another run.
    pub fn check_continues(
        &self,
        earlier: &Self,
        resume: Resume,
        out: &Path,
    ) -> Result<Vec<Warning>, Error> {
        if let Some(change) = self.changes(earlier.fixed_entries()).first() {
            return Err(Error::file(out, format!("holds another run: {change}")));
        }
        let mut changes = self.changes(earlier.read_entries());
        if let Some(change) = changes.first()
            && resume != Resume::WithAnyData
        {
            let problem = format!(
                "holds a run on other data, or on data that was read otherwise: {change}; to go on \
                 all the same, add {}",
                Setting::AllowChangedData
            );
            return Err(Error::file(out, problem));
        }
        changes.extend(self.changes(earlier.tunable_entries()));
        Ok(changes)
    }

    /// Returns the settings that are in use, with their values.
    pub fn settings(&self) -> Vec<(Setting, String)> {
        let entries = [self.fixed_entries(), self.tunable_entries()].concat();
        let in_use = entries.into_iter().filter_map(|entry| match entry {
            (Subject::Setting(setting), Some(value)) if ![NONE, "false", ""].contains(&&*value) => {
                Some((setting, value))
            }
            _ => None,
        });
        in_use.collect()
    }

    fn changes(&self, earlier: Vec<Compared>) -> Vec<Warning> {
        let entries = [
            self.fixed_entries(),
            self.read_entries(),
            self.tunable_entries(),
        ]
        .concat();
        let change = |(subject, was): Compared| {
            let was = was?;
            let mut alike = entries.iter().filter(|(other, _)| *other == subject);
            let now = alike.find_map(|(_, now)| now.clone())?;
            (now != was).then_some(match subject {
                Subject::Setting(setting) => Warning::SettingChanged { setting, was, now },
                Subject::Input(input) => Warning::InputChanged { input, was, now },
            })
        };
        earlier.into_iter().filter_map(change).collect()
    }

    fn fixed_entries(&self) -> Vec<Compared> {
        use Setting::*;
        let fixed = &self.fixed;
        let lora = fixed.lora.as_ref();
        // The order of the targets changes nothing.
        let targets = lora.map(|lora| BTreeSet::from_iter(lora.targets.clone()));
        let targets = targets.map(|targets| Vec::from_iter(targets).join(","));
        let keep_best = fixed.keep_best.map(|keeps| keeps.to_string());
        let adapter = or_none(fixed.adapter_weights.as_ref());
        vec![
            setting(AddTokens, listed(&fixed.add_tokens)),
            setting(BatchSize, fixed.batch_size),
            setting(EvalFraction, or_none(fixed.eval_fraction)),
            (Subject::Setting(KeepBest), keep_best),
            setting(LoraAlpha, or_none(lora.map(|lora| lora.alpha))),
            setting(LoraRank, or_none(lora.map(|lora| lora.rank))),
            setting(LoraTargets, or_none(targets)),
            setting(NoShuffle, !fixed.shuffle),
            setting(Quantize, or_none(fixed.quantize)),
            setting(Seed, fixed.seed),
            input("the adapter's hash", Some(adapter)),
            input("the loss", Some(fixed.loss.clone())),
            input(MODEL_CONFIG, fixed.model_config.clone()),
            input("the model's weights' hash", fixed.model_weights.clone()),
        ]
    }

    fn read_entries(&self) -> Vec<Compared> {
        vec![
            input("the data's tokens", Some(self.read.data.clone())),
            input("the evaluation data's tokens", self.read.eval_data.clone()),
            input(MODEL_CONFIG, self.read.model_config.clone()),
        ]
    }

    fn tunable_entries(&self) -> Vec<Compared> {
        let tunable = &self.tunable;
        let Rates {
            peak,
            schedule,
            warmup,
        } = tunable.rates;
        let perturb = tunable.perturb.as_ref();
        let ascent = perturb.and_then(Perturb::ascent);
        let alpha = ascent.and_then(|ascent| ascent.alpha);
        let steps = ascent.and_then(|ascent| ascent.steps);
        let params = perturb.and_then(Perturb::params);
        let init = perturb.and_then(Perturb::init);
        let eps = perturb.and_then(Perturb::eps);
        let slices = tunable.freeze_slices.as_deref().map(listed);
        let option = |name, value| {
            let value = Some(value).filter(|_| !tunable.has_only_eps);
            (Subject::Setting(name), value)
        };
        vec![
            setting(Setting::Clip, tunable.clip),
            setting(Setting::Lr, peak),
            setting(Setting::LrScales, listed(&tunable.lr_scales)),
            setting(Setting::Perturb, or_none(perturb.map(Perturb::method))),
            option(Setting::PerturbAlpha, or_none(alpha)),
            setting(Setting::PerturbEps, or_none(eps)),
            option(Setting::PerturbInit, or_none(init)),
            option(Setting::PerturbParams, or_none(params)),
            option(Setting::PerturbSteps, or_none(steps)),
            setting(Setting::Precision, tunable.precision),
            setting(Setting::Schedule, schedule),
            setting(Setting::Warmup, or_none(warmup)),
            setting(Setting::WeightDecay, tunable.weight_decay),
            input("the list of frozen slices", slices),
        ]
    }
}

fn setting(setting: Setting, value: impl ToString) -> Compared {
    (Subject::Setting(setting), Some(value.to_string()))
}

fn input(name: &'static str, value: Option<String>) -> Compared {
    (Subject::Input(name), value)
}

fn or_none(value: Option<impl ToString>) -> String {
    value.map_or(NONE.to_owned(), |value| value.to_string())
}

fn listed(texts: &[String]) -> String {
    or_none((!texts.is_empty()).then(|| format!("{texts:?}")))
}
