//! A model as a folder for transformers, by way of a checkpoint.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::Path,
};

use burn::prelude::*;
use burn_shard::{Checkpoint, Checkpoints, Consolidation, Export, NamedParams, Snapshot};

use super::{COMPANION_FILES, CONFIG_FILE, Pretrained};
use crate::{CausalLm, Error, error::InFile};

impl Pretrained {
    /// A snapshot that consolidates into a folder like this one, with any adapters merged at this scale.
    pub(crate) fn snapshot(
        &self,
        model: &CausalLm,
        lora_scale: Option<f64>,
    ) -> Result<Snapshot, Error> {
        if *model.config() != self.config.model {
            return Err(Error::Setting(
                "the model to export has another config".to_owned(),
            ));
        }
        let (mut export, table) = (Export::new(), model.param_table()?);
        export.add_file(
            CONFIG_FILE,
            format!("{:#}\n", self.config.exported()).into_bytes(),
        );
        for name in COMPANION_FILES {
            let path = self.folder.join(name);
            match fs::read(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                content => export.add_file(name, content.in_file(&path)?),
            }
        }
        for weight in &self.tensors.weights {
            let scale =
                lora_scale.filter(|_| table.get(&format!("{}.lora.a", weight.param)).is_some());
            for stored in &weight.stored {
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
}

pub(super) fn export(source: &Pretrained, model: &CausalLm, folder: &Path) -> Result<(), Error> {
    if folder.exists() {
        return Err(Error::file(folder, "already exists"));
    }
    let table = model.param_table()?;
    let is_adapted = |name: &String| table.get(&format!("{name}.lora.a")).is_some();
    let mut tied = table.iter().filter(|row| !row.aliases.is_empty());
    if let Some(row) = tied.find(|row| is_adapted(&row.name) || row.aliases.iter().any(is_adapted))
    {
        return Err(Error::Setting(format!(
            "`{}` is tied, so its adapters cannot be merged",
            row.name
        )));
    }
    // The folder has no place for an adapter's factors, so they are merged into their weights.
    consolidate(source.snapshot(&model.valid().materialize(), None)?, folder)
}

/// Writes a snapshot's folder through a checkpoint that is deleted afterwards.
pub(crate) fn consolidate(snapshot: Snapshot, folder: &Path) -> Result<(), Error> {
    let absolute = std::path::absolute(folder).in_file(folder)?;
    let parent = absolute.parent().unwrap_or(&absolute);
    fs::create_dir_all(parent).in_file(parent)?;
    let prefix = absolute.with_added_extension("staging-");
    let mut builder = tempfile::Builder::new();
    let staging = builder
        .prefix(prefix.file_name().unwrap_or_default())
        .tempdir_in(parent)
        .in_file(parent)?;
    let saved = Checkpoints::new(staging.path()).write(0, snapshot)?;
    Ok(Checkpoint::open(saved)?.consolidate(folder, Consolidation::new())?)
}

pub(crate) fn write_synced(path: &Path, content: &[u8]) -> Result<(), Error> {
    let mut file = File::create_new(path).in_file(path)?;
    file.write_all(content)
        .and_then(|()| file.sync_all())
        .in_file(path)
}
