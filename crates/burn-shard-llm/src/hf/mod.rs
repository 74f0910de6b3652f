//! Hugging Face model folders: finding, reading and writing them.

mod adapter;
mod added_tokens;
mod chat;
mod config;
mod export;
mod hub;
mod load;
mod stops;
mod storage;
mod tensors;
mod tokenizer;
mod tokenizer_files;
mod tokens;

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    sync::OnceLock,
};

use burn::tensor::Device;
use burn_shard_format::Weights;
use jiff::civil::DateTime;
use serde_json::Value;

pub(crate) use adapter::Adapter;
use added_tokens::AddedTokens;
pub(crate) use chat::{ChatTemplate, Conversation, Markup, Omission, Passage, REASONING_FIELDS};
pub(crate) use config::Config;
pub(crate) use export::consolidate;
pub(crate) use stops::end_of_turn;
pub(crate) use storage::Storages;
use tensors::TensorMap;
pub(crate) use tokens::{Token, Tokenizer};

use crate::{CausalLm, Error, Setting, error::InFile, family::Architecture};

pub(crate) const CARD_FILE: &str = "README.md";
const GENERATION_FILE: &str = "generation_config.json";
const CONFIG_FILE: &str = "config.json";
const TOKENIZER_FILE: &str = "tokenizer.json";
/// The files that go with the weights, where a model has them.
const COMPANION_FILES: [&str; 11] = [
    TOKENIZER_FILE,
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    GENERATION_FILE,
];

/// A model's folder, whose config and tensor headers have been checked against each other.
///
/// ```no_run
/// use burn_shard::Mesh;
/// use burn_shard_llm::Pretrained;
///
/// let id = "HuggingFaceTB/SmolLM2-135M-Instruct";
/// let base = Pretrained::open(id)?; // or `Pretrained::open_revision(id, "main")?`
/// println!("{} parameters in {}, at {:?}", base.parameters(), base.folder().display(), base.commit());
///
/// let base = base.with_added_tokens(["<tool>"])?;
/// assert_eq!(base.tokenize("<tool>")?, [49152]);
/// let mesh = Mesh::cpu(2)?;
/// let model = base.load(&mesh.device().autodiff())?;
/// // Train it here.
/// base.export(&model, "runs/tools")?;
/// # Ok::<(), burn_shard_llm::Error>(())
/// ```
#[derive(Debug)]
pub struct Pretrained {
    /// The hub id, or the folder as it was given.
    source: PathBuf,
    folder: PathBuf,
    commit: Option<String>,
    pub(crate) config: Config,
    weights: Weights,
    tensors: TensorMap,
    added_tokens: AddedTokens,
    /// The model's folder, or an adapter's that has a tokenizer.
    tokenizer_folder: PathBuf,
    /// The source of a template that replaces the model's.
    own_template: Option<String>,
    pub(crate) adapter: Option<Adapter>,
    /// What an export holds beside the weights, by name.
    exported_files: OnceLock<Vec<(String, Vec<u8>)>>,
}

impl Pretrained {
    /// Opens a folder, or else fetches a model by its hub id into the usual cache. A model that is in
    /// the cache opens whatever the hub answers.
    pub fn open(folder_or_id: impl AsRef<Path>) -> Result<Self, Error> {
        Self::open_at(folder_or_id.as_ref(), None)?.with_adapter(None)
    }

    /// Like [`Pretrained::open`], for a branch, a tag or a commit of a model on the hub.
    pub fn open_revision(id: &str, revision: &str) -> Result<Self, Error> {
        Self::open_at(id.as_ref(), Some(revision))?.with_adapter(None)
    }

    pub(crate) fn open_at(given: &Path, revision: Option<&str>) -> Result<Self, Error> {
        let folder;
        let mut source = given.to_owned();
        let mut commit = None;
        if given.exists() {
            if revision.is_some() {
                let problem = "is on the disk, but a revision needs a hub id";
                return Err(Error::file(given, problem));
            }
            folder = model_in(given)?;
            source = folder.clone();
        } else if let Some(id) = given.to_str().filter(|id| hub::is_hub_id(id)) {
            folder = hub::fetch(id, revision.unwrap_or("main"))?;
            commit = folder.file_name().map(|name| name.to_string_lossy().into());
        } else {
            return Err(Error::file(given, "is neither a folder nor a hub id"));
        }
        let config = Config::read(&folder.join(CONFIG_FILE))?;
        let weights = Weights::open(&folder)?;
        let tensors = TensorMap::match_up(&config.model, &weights, &folder)?;
        Ok(Self {
            source,
            tokenizer_folder: folder.clone(),
            own_template: None,
            adapter: None,
            folder,
            commit,
            config,
            weights,
            tensors,
            added_tokens: AddedTokens::default(),
            exported_files: OnceLock::new(),
        })
    }

    /// The commit of a model from the hub.
    pub fn commit(&self) -> Option<&str> {
        self.commit.as_deref()
    }

    /// The folder on disk.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub(crate) fn architecture(&self) -> &Architecture {
        &self.config.model.architecture
    }

    /// The number of weights' elements, counting a tied weight once.
    pub fn parameters(&self) -> usize {
        let stored = self.tensors.weights.iter().map(|own| &own.stored[0]);
        stored.map(|own| own.shape.iter().product::<usize>()).sum()
    }

    /// Loads the model in `f32`, one weight at a time. On a mesh, each member keeps only its slices.
    pub fn load(&self, device: &Device) -> Result<CausalLm, Error> {
        self.fill(self.lazy(device)?, &Storages::default(), &mut |_| ())
    }

    /// Loads the model with every weight frozen. Its large matrices stay in half precision if their files
    /// and a mesh or the CPU have that, and are widened at each use, so the results are those of
    /// [`load`](Pretrained::load) in half the memory. Unfreezing or changing one through
    /// [`NamedParams`](burn_shard::NamedParams) makes it `f32`.
    ///
    /// ```no_run
    /// # use burn_shard_llm::{Lora, Pretrained};
    /// # let device = burn::tensor::Device::flex().autodiff();
    /// let base = Pretrained::open("HuggingFaceTB/SmolLM2-360M")?;
    /// let model = Lora::new(8).apply(base.load_frozen(&device)?, 0)?;
    /// # Ok::<(), burn_shard_llm::Error>(())
    /// ```
    pub fn load_frozen(&self, device: &Device) -> Result<CausalLm, Error> {
        self.load_compact(device, None, &mut |_| ())
    }
}

fn model_in(path: &Path) -> Result<PathBuf, Error> {
    let has = |name: &str| path.join(name).exists();
    let problem = match has(CONFIG_FILE) {
        _ if !path.is_dir() => "is a file: name the model's folder",
        // A run's folder means the model that it made.
        false if has("model/config.json") => return Ok(path.join("model")),
        false if has("adapter_config.json") => &format!(
            "is an adapter: give it as {}, and its base model as {}",
            Setting::Adapter,
            Setting::Model
        ),
        false if has("manifest.json") || has("checkpoints") => {
            "holds checkpoints, but no model: `burn-shard consolidate` makes one"
        }
        _ => return Ok(path.to_owned()),
    };
    Err(Error::file(path, problem))
}

/// A JSON file that a model may lack.
fn optional_json(path: &Path) -> Result<Value, Error> {
    match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Value::Null),
        text => {
            serde_json::from_str(text.in_file(path)?.trim_start_matches('\u{feff}')).in_file(path)
        }
    }
}

pub(crate) fn write_synced(path: &Path, content: &[u8]) -> Result<(), Error> {
    let mut file = File::create_new(path).in_file(path)?;
    file.write_all(content)
        .and_then(|()| file.sync_all())
        .in_file(path)
}

/// The local time, which transformers gives to templates.
pub(crate) fn now() -> DateTime {
    jiff::ZonedDateTime::now().datetime()
}
