//! A model as a folder for transformers, by way of a checkpoint.

use std::{borrow::Borrow, collections::BTreeSet, fs, io, path::Path};

use burn::prelude::*;
use burn_shard::{Checkpoint, Checkpoints, Consolidation, Export, NamedParams, Snapshot};
use serde_json::Value;
use tempfile::TempDir;

use super::{
    CARD_FILE, COMPANION_FILES, CONFIG_FILE, GENERATION_FILE, Pretrained,
    chat::{TEMPLATE_FILE, TEMPLATE_FOLDER},
    tokenizer_files::drop_local_paths,
    write_synced,
};
use crate::{CausalLm, Error, Lora, error::InFile};

impl Pretrained {
    /// Returns an export's files but the weights. They are read once, so that a run's saves do not
    /// need the model's folder.
    pub(super) fn exported_files(&self) -> Result<&[(String, Vec<u8>)], Error> {
        if let Some(files) = self.exported_files.get() {
            return Ok(files);
        }
        let mut names = BTreeSet::from(COMPANION_FILES.map(str::to_owned));
        let templates = fs::read_dir(self.tokenizer_folder.join(TEMPLATE_FOLDER));
        for entry in templates.into_iter().flatten() {
            let name = entry.in_file(&self.tokenizer_folder)?.file_name();
            let name = name.to_str().filter(|name| name.ends_with(".jinja"));
            names.extend(name.map(|name| format!("{TEMPLATE_FOLDER}/{name}")));
        }
        let as_file = |name: &str, json: Value| (name.to_owned(), format!("{json:#}\n").into());
        let mut config = self.config.exported();
        drop_local_paths(&mut config);
        let mut files = vec![as_file(CONFIG_FILE, config)];
        let mut amended = self.amended_tokenizer_files()?;
        if let Some(generation) = self.amended_generation_config() {
            amended.insert(GENERATION_FILE, generation);
        }
        if let Some(template) = &self.own_template {
            names.retain(|name| !name.contains("chat_template"));
            files.push((TEMPLATE_FILE.to_owned(), template.clone().into()));
        }
        for (name, json) in amended {
            names.remove(name);
            files.push(as_file(name, json));
        }
        for name in names {
            let path = match name.as_str() {
                GENERATION_FILE => self.generation_file(),
                _ => self.tokenizer_folder.join(&name),
            };
            match fs::read(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                content => files.push((name, content.in_file(&path)?)),
            }
        }
        Ok(self.exported_files.get_or_init(|| files))
    }

    /// Writes an export's tokenizer, chat template and stop tokens into an adapter's folder.
    pub(super) fn write_tokenizer(&self, folder: &Path) -> Result<(), Error> {
        for (name, content) in self.exported_files()? {
            if name != CONFIG_FILE {
                let path = folder.join(name);
                fs::create_dir_all(path.parent().unwrap_or(folder)).in_file(folder)?;
                write_synced(&path, content)?;
            }
        }
        Ok(())
    }

    /// The elements of an export's weights, and the bytes of its other files.
    pub(crate) fn export_size(&self) -> Result<[u64; 2], Error> {
        let stored = self.tensors.weights.iter().flat_map(|own| &own.stored);
        let elements: usize = stored.map(|s| s.shape.iter().product::<usize>()).sum();
        let files = self.exported_files()?.iter();
        let files: usize = files.map(|(_, content)| content.len()).sum();
        Ok([elements as u64, files as u64])
    }

    /// A snapshot that consolidates into a folder like this one, with a model card if there is one. It
    /// merges the factors that `lora` has added, or else those of this model's adapter.
    pub(crate) fn snapshot(
        &self,
        model: &CausalLm,
        lora: Option<&Lora>,
        card: Option<&str>,
    ) -> Result<Snapshot, Error> {
        if model.config != self.config.model {
            return Err(Error::Invalid(
                "the model to export has another config".to_owned(),
            ));
        }
        let mut export = Export::new();
        let table = model.param_table()?;
        for (name, content) in self.exported_files()? {
            export.add_file(name, content.clone());
        }
        if let Some(card) = card {
            export.add_file(CARD_FILE, card.into());
        }
        let scales = self.adapter.as_ref().map(|adapter| adapter.scales());
        for weight in &self.tensors.weights {
            let scale = match &scales {
                Some(scales) => scales.get(&weight.param).copied(),
                None => lora.map(Lora::scale),
            };
            let scale = scale.filter(|_| table.get(&format!("{}.lora.a", weight.param)).is_some());
            let row = table.get(&weight.param);
            for stored in &weight.stored {
                if let Some(row) = row.filter(|row| row.shape != stored.shape) {
                    return Err(Error::Invalid(format!(
                        "`{}` has the shape {:?}, but the config gives {:?}: to export a larger \
                         vocabulary, use `Pretrained::with_added_tokens`",
                        row.name, row.shape, stored.shape
                    )));
                }
                match scale {
                    Some(scale) => export.add_merged(stored.unwrapped_name(), &weight.param, scale),
                    None => export.add_param(stored.unwrapped_name(), &weight.param),
                }
            }
        }
        for extra in &self.tensors.extras {
            let values = TensorData::new(self.weights.read_f32(&extra.name)?, extra.shape.clone());
            export.add_constant(extra.unwrapped_name(), values);
        }
        Ok(Snapshot::of(model)?.with_export(export)?)
    }

    /// Writes a model that was loaded from here as a new folder for transformers, in `f32` and under
    /// this folder's tensor names, with any adapters merged. The folder appears only once it is complete.
    // Not `&CausalLm`, to which a perturbed model would coerce.
    pub fn export(
        &self,
        model: &impl Borrow<CausalLm>,
        folder: impl AsRef<Path>,
    ) -> Result<(), Error> {
        let model: &CausalLm = model.borrow();
        let folder = folder.as_ref();
        if folder.exists() {
            return Err(Error::file(folder, "already exists"));
        }
        let table = model.param_table()?;
        let is_adapted = |name: &String| table.get(&format!("{name}.lora.a")).is_some();
        let mut tied = table.iter().filter(|row| !row.aliases.is_empty());
        if let Some(row) =
            tied.find(|row| is_adapted(&row.name) || row.aliases.iter().any(is_adapted))
        {
            return Err(Error::Invalid(format!(
                "`{}` is tied, so its adapters cannot be merged",
                row.name
            )));
        }
        // The folder has no place for an adapter's factors, so they are merged into their weights.
        let snapshot = self.snapshot(&model.valid().materialize(), None, None)?;
        consolidate(snapshot, folder, Consolidation::new())
    }
}

/// Writes a snapshot's folder through a checkpoint that is deleted afterwards.
pub(crate) fn consolidate(
    snapshot: Snapshot,
    folder: &Path,
    options: Consolidation,
) -> Result<(), Error> {
    let absolute = std::path::absolute(folder).in_file(folder)?;
    let parent = absolute.parent().unwrap_or(&absolute);
    fs::create_dir_all(parent).in_file(parent)?;
    let prefix = absolute.with_added_extension("staging-");
    let staging = TempDir::with_prefix_in(prefix.file_name().unwrap_or_default(), parent);
    let staging = staging.in_file(parent)?;
    let saved = Checkpoints::new(staging.path()).write(0, snapshot)?;
    Ok(Checkpoint::open(saved)?.consolidate(folder, options)?)
}
