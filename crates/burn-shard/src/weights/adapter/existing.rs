//! The files that a save finds in its place. It replaces an adapter, and nothing else.

use std::{
    collections::{BTreeMap, HashSet},
    fmt, fs, io,
    path::Path,
};

use burn_shard_format::{RawTensor, Weights};
use serde_json::{Map, Value};

use super::{CONFIG_FILE, METADATA_KEY, PEFT_PREFIX, parse, split_component, split_factor};
use crate::{Error, weights::files::in_file};

/// What stays of a file of diffusers when one component is saved into it.
#[derive(Default)]
pub(super) struct OtherComponents {
    pub tensors: Vec<RawTensor>,
    pub settings: Map<String, Value>,
    pub metadata: BTreeMap<String, String>,
}

impl OtherComponents {
    /// `prefix` is that of the component to be replaced.
    pub fn read(path: &Path, prefix: &str) -> Result<Self, Error> {
        let Some(file) = open_adapter(path, prefix)? else {
            return Ok(Self::default());
        };
        let mut settings = match file.metadata().get(METADATA_KEY) {
            Some(text) => parse(text).map_err(|e| refusal(path, format!("its metadata {e}")))?,
            None => Map::new(),
        };
        let mut tensors = Vec::new();
        let mut kept = HashSet::new();
        for (name, _) in file.shapes().filter(|(name, _)| !name.starts_with(prefix)) {
            let (component, _) = split_component(name);
            // Once a file has a config, diffusers takes every component's from it.
            let is_its_own = |key: &String| key.starts_with(component);
            if kept.insert(component) && (component.is_empty() || !settings.keys().any(is_its_own))
            {
                return Err(refusal(
                    path,
                    format!("`{name}` is of no component with a config"),
                ));
            }
            tensors.push(file.read_raw(name)?);
        }
        settings.retain(|key, _| kept.contains(split_component(key).0));
        let metadata = file.metadata().clone().into_iter().collect();
        Ok(Self {
            tensors,
            settings,
            metadata,
        })
    }
}

/// Checks that PEFT's file of weights and the config beside it are an adapter's, if they are there.
pub(super) fn check_peft_files(path: &Path) -> Result<(), Error> {
    if let Some(file) = open_adapter(path, "")?
        && let Some((name, _)) = file
            .shapes()
            .find(|(name, _)| !name.starts_with(PEFT_PREFIX))
    {
        return Err(refusal(path, format!("`{name}` is not named as in PEFT")));
    }
    let path = path.with_file_name(CONFIG_FILE);
    if has_content(&path)? {
        let bytes = fs::read(&path).map_err(|error| Error::io(&path, error))?;
        let settings = parse(&String::from_utf8_lossy(&bytes)).unwrap_or_default();
        if settings.get("peft_type").is_none_or(|kind| kind != "LORA") {
            return Err(refusal(&path, "it is not the config of a LoRA adapter"));
        }
    }
    Ok(())
}

/// Opens the file, if there is one, and checks that it has only factors under the prefix to be replaced.
fn open_adapter(path: &Path, prefix: &str) -> Result<Option<Weights>, Error> {
    if !has_content(path)? {
        return Ok(None);
    }
    let file = Weights::open(path).map_err(|error| refusal(path, error))?;
    let is_foreign = |name: &str| name.starts_with(prefix) && split_factor(name).is_none();
    if let Some((name, _)) = file.shapes().find(|(name, _)| is_foreign(name)) {
        return Err(refusal(
            path,
            format!("`{name}` is no factor of an adapter"),
        ));
    }
    Ok(Some(file))
}

fn has_content(path: &Path) -> Result<bool, Error> {
    match path.metadata() {
        Ok(metadata) => Ok(metadata.len() > 0),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        Err(error) => Err(Error::io(path, error)),
    }
}

fn refusal(path: &Path, reason: impl fmt::Display) -> Error {
    in_file(
        path,
        format!("already exists, and will not be replaced: {reason}"),
    )
}
