//! Hugging Face model folders: finding, reading and writing them.

mod config;
mod export;
mod hub;
mod load;
mod tensors;

use std::path::{Path, PathBuf};

use burn::tensor::Device;
use burn_shard_format::Weights;

pub(crate) use config::Config;
use tensors::Tensors;

use crate::{CausalLm, Error};

const CONFIG_FILE: &str = "config.json";
pub(crate) const TOKENIZER_FILE: &str = "tokenizer.json";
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
        Ok(Self {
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

    /// The number of weights' elements, counting a tied weight once.
    pub fn parameters(&self) -> usize {
        self.tensors.parameters()
    }

    /// Loads the model in `f32`, one weight at a time. On a mesh, each member keeps only its slices.
    pub fn load(&self, device: &Device) -> Result<CausalLm, Error> {
        self.load_noting(device, &mut |_| ())
    }

    /// Like [`Pretrained::load`], and names each tensor that holds a NaN or an infinity.
    pub(crate) fn load_noting(
        &self,
        device: &Device,
        non_finite: &mut dyn FnMut(&str),
    ) -> Result<CausalLm, Error> {
        load::load(self, device, non_finite)
    }

    /// Writes a model that was loaded from here as a new folder for transformers, in `f32` and under
    /// this folder's tensor names. The folder appears only once it is complete.
    pub fn export(&self, model: &CausalLm, folder: impl AsRef<Path>) -> Result<(), Error> {
        export::export(self, model, folder.as_ref())
    }
}
