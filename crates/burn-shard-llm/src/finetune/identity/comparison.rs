//! How two identities differ, in terms that a user knows.
//!
//! They are compared as they are stored, so a new field needs no line here. One that is not stored
//! is unknown, and is not compared.

use serde::Serialize;
use serde_json::{Value, json};

use super::Identity;
use crate::{Error, Finetune, Setting, Warning};

/// What `has_only_eps` leaves unknown.
const PERTURB_OPTIONS: [Setting; 4] = [
    Setting::PerturbAlpha,
    Setting::PerturbInit,
    Setting::PerturbParams,
    Setting::PerturbSteps,
];
const NONE: &str = "none";

#[derive(Clone, Copy, PartialEq)]
enum Subject {
    Setting(Setting),
    Input(&'static str),
}

impl Identity {
    /// Returns a warning for each change since `earlier`, or an error if one makes it another run.
    pub fn check_continues(&self, earlier: &Self, run: &Finetune) -> Result<Vec<Warning>, Error> {
        let refuse = |problem| Err(Error::file(&run.out, problem));
        if let Some(change) = self.changes(&earlier.fixed).first() {
            return refuse(format!("holds another run: {change}"));
        }
        let mut changes = self.changes(&earlier.read);
        if let Some(change) = changes.first().filter(|_| !run.allow_changed_data) {
            return refuse(format!(
                "holds a run on other data, or on data that was read otherwise: {change}; to go on \
                 all the same, add {}",
                Setting::AllowChangedData
            ));
        }
        changes.extend(self.changes(&earlier.tunable));
        changes.retain(|change| match change {
            Warning::SettingChanged { setting, .. } => {
                !earlier.has_only_eps || !PERTURB_OPTIONS.contains(setting)
            }
            _ => true,
        });
        Ok(changes)
    }

    /// Returns the settings that are in use, with their values.
    pub fn settings(&self) -> Vec<(Setting, String)> {
        let mut in_use = Vec::new();
        for (subject, value) in [entries(&self.fixed), entries(&self.tunable)].concat() {
            if let Subject::Setting(setting) = subject
                && ![NONE, "false", ""].contains(&value.as_str())
            {
                in_use.push((setting, value));
            }
        }
        in_use
    }

    /// Returns the changes since one part of an earlier identity.
    fn changes(&self, earlier: &impl Serialize) -> Vec<Warning> {
        let mut present = entries(&self.fixed);
        present.extend(entries(&self.read));
        present.extend(entries(&self.tunable));
        let change = |(subject, was)| {
            let (_, now) = present.iter().find(|(own, _)| *own == subject)?.clone();
            (now != was).then_some(match subject {
                Subject::Setting(setting) => Warning::SettingChanged { setting, was, now },
                Subject::Input(input) => Warning::InputChanged { input, was, now },
            })
        };
        entries(earlier).into_iter().filter_map(change).collect()
    }
}

/// Returns what each field of a part is about, and its value as a message shows it.
fn entries(part: &impl Serialize) -> Vec<(Subject, String)> {
    let part = json!(part);
    let fields = part.as_object().expect("a part is a struct");
    let entry = |(name, value): (&String, _)| (subject(name), shown(value));
    fields.iter().map(entry).collect()
}

fn subject(field: &str) -> Subject {
    match field {
        "adapter_weights" => Subject::Input("the adapter's hash"),
        "data" => Subject::Input("the data's tokens"),
        "eval_data" => Subject::Input("the evaluation data's tokens"),
        "freeze_slices" => Subject::Input("the list of frozen slices"),
        "loss" => Subject::Input("the loss"),
        "model_config" => Subject::Input("the model's config"),
        "model_weights" => Subject::Input("the model's weights' hash"),
        _ => Subject::Setting(serde_json::from_value(json!(field)).expect("it names a setting")),
    }
}

fn shown(value: &Value) -> String {
    match value {
        Value::Null => NONE.to_owned(),
        Value::String(text) => text.clone(),
        Value::Array(items) if items.is_empty() => NONE.to_owned(),
        Value::Array(items) => format!("{:?}", Vec::from_iter(items.iter().map(shown))),
        // JSON would write 1.0 and 5e-5, where a message has 1 and 0.00005.
        Value::Number(number) if number.is_f64() => number.as_f64().unwrap_or(0.0).to_string(),
        _ => value.to_string(),
    }
}
