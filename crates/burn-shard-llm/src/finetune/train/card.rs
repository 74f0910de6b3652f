//! The model card of a run's export, in the Hugging Face hub's form.

use std::{fs, path::Path};

use crate::{
    Error, Objective, Setting,
    finetune::{identity::Identity, prepare::PreparedRun},
    hf::{CARD_FILE, write_synced},
};

/// A card has only what decides the weights, so that equal runs have equal folders.
pub(crate) struct Card {
    /// The lines of metadata that name a base model on the hub.
    base_model: String,
    facts: Vec<(&'static str, String)>,
    steps: usize,
    settings: String,
}

impl Card {
    pub fn new(objective: &dyn Objective, prepared: &PreparedRun, identity: &Identity) -> Self {
        let recipe = &prepared.recipe;
        let base = &prepared.pretrained;
        let plan = &prepared.plan;
        let mut model = name(&recipe.model);
        let mut base_model = String::new();
        let mut facts = Vec::new();
        if let Some(commit) = base.commit() {
            model = recipe.model.to_string_lossy().into_owned();
            // A hub id has no character that YAML would act on, and the hub refuses a folder's name.
            base_model = format!("base_model: \"{model}\"\n");
            facts.push(("revision", commit.to_owned()));
        }
        facts.insert(0, ("base model", model));
        if identity.fixed.quantize.is_some() {
            let weights = "quantized; a merged model has them expanded again";
            facts.push(("base weights", weights.to_owned()));
        }
        let rows = format!("{}, with {} target tokens", plan.rows, plan.tokens);
        let trained = format!("{} of {} parameters", plan.trainable, plan.parameters);
        facts.push(("loss", objective.name()));
        facts.push(("rows", rows));
        facts.push(("trained", trained));
        facts.push(("steps", plan.steps.to_string()));

        let mut used = Vec::new();
        let mut list = |setting: Setting, value: String| used.push((setting.to_string(), value));
        for path in &recipe.data {
            list(Setting::Data, name(path));
        }
        for column in &recipe.columns {
            list(Setting::Columns, column.to_string());
        }
        if let Some(path) = &recipe.chat_template {
            list(Setting::ChatTemplate, name(path));
        }
        if let Some(path) = &recipe.adapter {
            list(Setting::Adapter, name(path));
        }
        if let Some(tokens) = recipe.seq_len {
            list(Setting::SeqLen, tokens.to_string());
        }
        for pattern in &recipe.freeze {
            list(Setting::Freeze, pattern.clone());
        }
        if let Some(long_rows) = identity.choices.long_rows {
            list(Setting::LongRows, long_rows.to_string());
        }
        if identity.choices.allow_dropped {
            list(Setting::AllowDropped, true.to_string());
        }
        for slice in &recipe.freeze_slices {
            list(Setting::FreezeSlices, slice.to_string());
        }
        for (setting, value) in identity.settings() {
            list(setting, value);
        }

        Self {
            base_model,
            facts,
            steps: plan.steps,
            settings: code_block(&used),
        }
    }

    /// Returns a model's card, which names the step of its weights if there is one.
    pub fn of_model(&self, step: Option<usize>) -> String {
        self.text("transformers", "A fine-tuned language model", step)
    }

    pub fn of_adapter(&self, step: usize) -> String {
        self.text("peft", "A LoRA adapter", Some(step))
    }

    fn text(&self, library: &str, title: &str, step: Option<usize>) -> String {
        let base_model = &self.base_model;
        let settings = &self.settings;
        let mut facts = self.facts.clone();
        match step {
            None => facts.push(("weights", "from a checkpoint before the last step".into())),
            Some(step) if step < self.steps => {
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

/// Returns the last part of a path. A card is published, so it has no more of any local one.
fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().display().to_string()
}

/// Returns an indented block, which Markdown shows as it is. Without line breaks, no value can leave it.
fn code_block(lines: &[(impl AsRef<str>, String)]) -> String {
    let widths = lines.iter().map(|(name, _)| name.as_ref().len());
    let width = widths.max().unwrap_or(0);
    let spelled = |c: char| match c.is_control() {
        true => c.escape_default().to_string(),
        false => c.into(),
    };
    let mut block = String::new();
    for (name, value) in lines {
        let value: String = value.chars().map(spelled).collect();
        block += &format!("    {:width$}  {value}\n", name.as_ref());
    }
    block
}

/// Gives a folder this card, in place of any other.
pub(crate) fn replace_card(folder: &Path, text: &str) -> Result<(), Error> {
    let path = folder.join(CARD_FILE);
    // If one stays, the write reports that.
    let _ = fs::remove_file(&path);
    write_synced(&path, text.as_bytes())
}
