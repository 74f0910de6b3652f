//! The model card of a run's export, in the Hugging Face hub's form.

use std::{fs, path::Path};

use super::{Finetune, FrozenSlice, identity::Identity, inputs::Inputs};
use crate::{
    Error, Objective,
    data::files,
    hf::{CARD_FILE, write_synced},
};

/// It has only what decides the weights, so that equal runs have equal folders.
pub(super) struct Card {
    /// The lines of metadata that name a base model on the hub.
    base_model: String,
    body: String,
}

impl Card {
    pub fn new(
        settings: &Finetune,
        objective: &dyn Objective,
        inputs: &Inputs,
        identity: &Identity,
    ) -> Self {
        let (base, plan) = (&inputs.pretrained, &inputs.plan);
        let model = settings.model.to_string_lossy();
        let mut facts = vec![("base model", model.to_string())];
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
            ("steps", plan.steps.to_string()),
            (
                "trained",
                format!("{} of {} parameters", plan.trainable, plan.parameters),
            ),
        ]);

        let name = |path: &Path| {
            path.file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned()
        };
        let data = files(Some(&settings.data), &settings.more_data).into_iter();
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
        for FrozenSlice { name, dim, range } in &settings.freeze_slices {
            flags.push(("--freeze-slice", format!("{name}:{dim}:{range:?}")));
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
            body: format!(
                "Fine-tuned with burn-shard {}.\n\n{}\n## Settings\n\n{}",
                env!("CARGO_PKG_VERSION"),
                code_block(&facts),
                code_block(&flags)
            ),
        }
    }

    pub fn of_model(&self) -> String {
        self.text("transformers", "A fine-tuned language model")
    }

    pub fn of_adapter(&self) -> String {
        self.text("peft", "A LoRA adapter")
    }

    fn text(&self, library: &str, title: &str) -> String {
        let Self { base_model, body } = self;
        format!(
            "---\n{base_model}library_name: {library}\npipeline_tag: text-generation\ntags:\n- burn-shard\n---\n\n\
             # {title}\n\n{body}"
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
