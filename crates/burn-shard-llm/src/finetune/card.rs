//! The model card of a run's export, in the Hugging Face hub's form.

use std::{fs, path::Path};

use super::{identity::Identity, inputs::Inputs};
use crate::{
    Error, Objective,
    hf::{CARD_FILE, write_synced},
};

/// It has only what decides the weights, so that equal runs have equal folders.
pub(super) struct Card {
    /// The lines of metadata that name a base model on the hub.
    base_model: String,
    facts: Vec<(&'static str, String)>,
    steps: usize,
    settings: String,
}

impl Card {
    pub fn new(objective: &dyn Objective, inputs: &Inputs, identity: &Identity) -> Self {
        let (settings, base, plan) = (&inputs.settings, &inputs.pretrained, &inputs.plan);
        // A card is published, so it has only the last part of any local path.
        let name = |path: &Path| {
            path.file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned()
        };
        let model = match base.commit() {
            Some(_) => settings.model.to_string_lossy().into_owned(),
            None => name(&settings.model),
        };
        let mut facts = vec![("base model", model.clone())];
        facts.extend(base.commit().map(|commit| ("revision", commit.to_owned())));
        if settings.quantize.is_some() {
            facts.push((
                "base weights",
                "quantized; a merged model has them expanded again".into(),
            ));
        }
        facts.extend([
            ("loss", objective.name()),
            (
                "rows",
                format!("{}, with {} target tokens", plan.rows, plan.tokens),
            ),
            (
                "trained",
                format!("{} of {} parameters", plan.trainable, plan.parameters),
            ),
        ]);

        let data = settings.data.iter();
        let mut flags: Vec<_> = data.map(|path| ("--data", name(path))).collect();
        flags.extend(
            settings
                .columns
                .iter()
                .map(|own| ("--column", own.to_string())),
        );
        flags.extend(
            settings
                .chat_template
                .iter()
                .map(|path| ("--chat-template", name(path))),
        );
        flags.extend(
            settings
                .adapter
                .iter()
                .map(|path| ("--adapter", name(path))),
        );
        flags.extend(
            settings
                .seq_len
                .map(|tokens| ("--seq-len", tokens.to_string())),
        );
        flags.extend(
            settings
                .freeze
                .iter()
                .map(|pattern| ("--freeze", pattern.clone())),
        );
        flags.extend(
            identity
                .choices
                .long_rows
                .map(|own| ("--long-rows", own.to_string())),
        );
        flags.extend(
            identity
                .choices
                .allow_dropped
                .then(|| ("--allow-dropped", true.to_string())),
        );
        for slice in &settings.freeze_slices {
            flags.push(("--freeze-slice", slice.to_string()));
        }
        flags.extend(
            identity
                .flags()
                .map(|(flag, value)| (flag, value.to_owned())),
        );

        Self {
            // A hub id has no character that YAML would act on, and the hub refuses a folder's name.
            base_model: base
                .commit()
                .map_or(String::new(), |_| format!("base_model: \"{model}\"\n")),
            facts,
            steps: plan.steps,
            settings: code_block(&flags),
        }
    }

    /// `step` is that of the weights, if it is to be named.
    pub fn of_model(&self, step: Option<usize>) -> String {
        self.text("transformers", "A fine-tuned language model", step)
    }

    pub fn of_adapter(&self, step: usize) -> String {
        self.text("peft", "A LoRA adapter", Some(step))
    }

    fn text(&self, library: &str, title: &str, step: Option<usize>) -> String {
        let Self {
            base_model,
            steps,
            settings,
            ..
        } = self;
        let mut facts = self.facts.clone();
        facts.push(("steps", steps.to_string()));
        match step {
            None => facts.push(("weights", "from a checkpoint before the last step".into())),
            Some(step) if step < *steps => {
                facts.push(("weights", format!("from step {step}, which evaluated best")))
            }
            Some(_) => {}
        }
        format!(
            "---\n{base_model}library_name: {library}\npipeline_tag: text-generation\ntags:\n- burn-shard\n---\n\n\
             # {title}\n\nFine-tuned with burn-shard {}.\n\n{}\n## Settings\n\n{settings}",
            env!("CARGO_PKG_VERSION"),
            code_block(&facts),
        )
    }
}

/// An indented block, which Markdown shows as it is. Without line breaks, no value can leave it.
fn code_block(lines: &[(&str, String)]) -> String {
    let width = lines.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    let spelled = |c: char| {
        if c.is_control() {
            c.escape_default().to_string()
        } else {
            c.into()
        }
    };
    let line = |(name, value): &(&str, String)| {
        format!(
            "    {name:width$}  {}\n",
            value.chars().map(spelled).collect::<String>()
        )
    };
    lines.iter().map(line).collect()
}

/// Gives a folder this card, in place of any other.
pub(super) fn replace_card(folder: &Path, text: &str) -> Result<(), Error> {
    let path = folder.join(CARD_FILE);
    // If one stays, the write reports that.
    let _ = fs::remove_file(&path);
    write_synced(&path, text.as_bytes())
}
