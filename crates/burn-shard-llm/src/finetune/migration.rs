//! From the identity that any release has stored to today's. Nothing else knows of earlier releases.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::choices::Choices;
use crate::{LongRows, data::HoldOut};

pub(super) type Settings = BTreeMap<String, String>;

/// The texts here are those in stored files, and must not follow any renaming.
#[derive(Deserialize)]
pub(super) struct Stored<Origin> {
    pub fixed: Settings,
    #[serde(default)]
    pub read: Settings,
    pub tunable: Settings,
    pub origin: Option<Origin>,
    pub choices: Option<Choices>,
}

impl<Origin> Stored<Origin> {
    pub fn migrated(mut self) -> Self {
        if self.choices.is_some() {
            return self;
        }
        let mut read = vec!["the data's tokens", "the evaluation data's tokens"];
        if self.origin.is_none() {
            // With checkpoint format 1, some rotary settings were read otherwise.
            read.push("the model's config");
        }
        for name in read {
            self.read.extend(self.fixed.remove_entry(name));
        }
        for (name, value) in [
            ("--add-tokens", "none"),
            ("the adapter's hash", "none"),
            ("--quantize", "none"),
            ("--eval-fraction", "none"),
            ("--keep-best", "false"),
            ("the loss", "cross-entropy"),
        ] {
            self.fixed.entry(name.into()).or_insert(value.into());
        }
        self.tunable
            .entry("--lr-scale".into())
            .or_insert("none".into());
        self.choices = Some(Choices {
            long_rows: Some(LongRows::Truncate),
            allow_dropped: true,
            hold_out: HoldOut::Rows,
            has_fixed_eps: true,
            stop_rows: Some(Vec::new()),
            passes: None,
        });
        self
    }
}
