use std::path::{Path, PathBuf};

use burn_shard_format::{INDEX_FILE, WEIGHTS_FILE, indexed_files};
use hf_hub::{HFClientSync, HFError, split_id};

use super::{COMPANION_FILES, CONFIG_FILE, Config};
use crate::Error;

/// The folder itself, or the cache's folder for a hub id.
pub(super) fn locate(folder_or_id: &Path) -> Result<PathBuf, Error> {
    if folder_or_id.is_dir() {
        let has = |path: &str| folder_or_id.join(path).exists();
        return match has(CONFIG_FILE) {
            // A run's folder means the model that it made.
            false if has("model/config.json") => Ok(folder_or_id.join("model")),
            false if has("adapter_config.json") => Err(Error::file(
                folder_or_id,
                "is an adapter: name a merged model",
            )),
            false if has("manifest.json") || has("checkpoints") => Err(Error::file(
                folder_or_id,
                "holds checkpoints, but no model: `burn-shard consolidate` makes one",
            )),
            _ => Ok(folder_or_id.to_owned()),
        };
    }
    if folder_or_id.exists() {
        return Err(Error::file(
            folder_or_id,
            "is a file: name the model's folder",
        ));
    }
    match folder_or_id.to_str().filter(|id| is_hub_id(id)) {
        Some(id) => fetch(id),
        None => Err(Error::file(
            folder_or_id,
            "is neither a folder nor a hub id",
        )),
    }
}

fn is_hub_id(text: &str) -> bool {
    let is_name = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    text.splitn(2, '/').all(is_name)
}

fn fetch(id: &str) -> Result<PathBuf, Error> {
    let failed = |file: &str, error: HFError| Error::Hub {
        id: id.to_owned(),
        file: file.to_owned(),
        problem: error.to_string(),
    };
    let offline = std::env::var("HF_HUB_OFFLINE")
        .is_ok_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()));
    let (owner, name) = split_id(id);
    let client = HFClientSync::new().map_err(|error| failed(CONFIG_FILE, error))?;
    let repository = client.model(owner, name);
    let download = |file: &str, revision: Option<&str>, offline: bool| {
        let request = repository.download_file().filename(file);
        let request = request.maybe_revision(revision.map(str::to_owned));
        request.local_files_only(offline).send()
    };

    let config = download(CONFIG_FILE, None, offline).map_err(|e| failed(CONFIG_FILE, e))?;
    // Refuse a model that cannot be trained before downloading its weights.
    Config::read(&config)?;
    let folder = config.parent().expect("a cached file is in a snapshot");
    // The snapshot's name is its commit. Asking for that keeps all files of one version.
    let commit = folder.file_name().and_then(|name| name.to_str());
    let required = |file: &str| download(file, commit, offline).map_err(|e| failed(file, e));
    let optional = |file: &str, is_cached: bool| match download(file, commit, offline) {
        Ok(path) => Ok(Some(path)),
        Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
        // A model that is in the cache stays usable without a network.
        Err(HFError::Request { .. }) if is_cached => Ok(None),
        Err(error) => Err(failed(file, error)),
    };

    let is_cached = [WEIGHTS_FILE, INDEX_FILE]
        .iter()
        .any(|file| folder.join(file).exists());
    // The weights come last, so that having them means that the rest was fetched too.
    for file in COMPANION_FILES {
        optional(file, is_cached)?;
    }
    if optional(WEIGHTS_FILE, is_cached)?.is_none()
        && let Some(index) = optional(INDEX_FILE, is_cached)?
    {
        for file in indexed_files(&index)? {
            required(&file)?;
        }
    }
    Ok(folder.to_owned())
}
