//! Hugging Face model folders: finding, reading and writing them.

mod chat;
mod config;
mod export;
mod hub;
mod load;
mod tensors;
mod text;

use std::{
    borrow::Borrow,
    path::{Path, PathBuf},
};

use burn::tensor::Device;
use burn_shard_format::Weights;

pub(crate) use chat::{ChatTemplate, Conversation};
pub(crate) use config::Config;
pub(crate) use export::{consolidate, write_synced};
use tensors::Tensors;

use crate::{CausalLm, Error};

const CONFIG_FILE: &str = "config.json";
const TOKENIZER_FILE: &str = "tokenizer.json";
/// The files that go with the weights, where a model has them.
const COMPANION_FILES: [&str; 10] = [
    TOKENIZER_FILE,
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
];

/// A model's folder, whose config and tensor headers have been checked against each other.
#[derive(Debug)]
pub struct Pretrained {
    /// The hub id, or the folder's absolute path.
    source: PathBuf,
    folder: PathBuf,
    pub(crate) config: Config,
    weights: Weights,
    tensors: Tensors,
}

impl Pretrained {
    /// Opens a folder, or else fetches a model by its hub id into the usual cache.
    pub fn open(folder_or_id: impl AsRef<Path>) -> Result<Self, Error> {
        let folder = hub::locate(folder_or_id.as_ref())?;
        let config = Config::read(&folder.join(CONFIG_FILE))?;
        let weights = Weights::open(&folder)?;
        let tensors = Tensors::match_up(&config.model, &weights, &folder)?;
        let given = folder_or_id.as_ref();
        let source = given.canonicalize().map_or(given.to_owned(), |_| {
            folder.canonicalize().unwrap_or(folder.clone())
        });
        Ok(Self {
            source,
            folder,
            config,
            weights,
            tensors,
        })
    }

    /// The folder on disk.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub(crate) fn source(&self) -> &Path {
        &self.source
    }

    /// The number of weights' elements, counting a tied weight once.
    pub fn parameters(&self) -> usize {
        self.tensors.parameters()
    }

    /// Loads the model in `f32`, one weight at a time. On a mesh, each member keeps only its slices.
    pub fn load(&self, device: &Device) -> Result<CausalLm, Error> {
        self.load_warning(device, &mut |_| ())
    }

    /// Like [`Pretrained::load`], and warns of each tensor that holds a NaN or an infinity.
    pub(crate) fn load_warning(
        &self,
        device: &Device,
        warn: &mut dyn FnMut(&str),
    ) -> Result<CausalLm, Error> {
        load::load(self, device, &mut |name| {
            warn(&format!("`{name}` holds a NaN or an infinity"))
        })
    }

    /// Writes a model that was loaded from here as a new folder for transformers, in `f32` and under
    /// this folder's tensor names, with any adapters merged. The folder appears only once it is complete.
    // Not `&CausalLm`, to which a perturbed model would coerce.
    pub fn export(
        &self,
        model: &impl Borrow<CausalLm>,
        folder: impl AsRef<Path>,
    ) -> Result<(), Error> {
        export::export(self, model.borrow(), folder.as_ref())
    }
}
