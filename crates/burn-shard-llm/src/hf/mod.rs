//! Hugging Face model folders: finding, reading and writing them.

mod added_tokens;
mod chat;
mod config;
mod export;
mod hub;
mod load;
mod stops;
mod tensors;
mod tokenizer;

use std::{
    borrow::Borrow,
    fs, io,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use burn::tensor::Device;
use burn_shard_format::Weights;
use jiff::civil::DateTime;
use serde_json::Value;

use added_tokens::AddedTokens;
pub(crate) use chat::{ChatTemplate, Conversation, Omission, REASONING_FIELDS};
pub(crate) use config::Config;
pub(crate) use export::{consolidate, write_synced};
pub(crate) use stops::end_of_turn;
use tensors::Tensors;
pub(crate) use tokenizer::Tokenizer;

use crate::{CausalLm, Error, error::InFile, family::Architecture};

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
    /// The hub id, or the folder's absolute path.
    source: PathBuf,
    folder: PathBuf,
    commit: Option<String>,
    pub(crate) config: Config,
    weights: Weights,
    tensors: Tensors,
    added_tokens: AddedTokens,
    /// What an export holds beside the weights, by name.
    exported_files: OnceLock<Vec<(String, Vec<u8>)>>,
}

impl Pretrained {
    /// Opens a folder, or else fetches a model by its hub id into the usual cache. A model that is in
    /// the cache opens whatever the hub answers.
    pub fn open(folder_or_id: impl AsRef<Path>) -> Result<Self, Error> {
        Self::open_at(folder_or_id.as_ref(), None)
    }

    /// Like [`Pretrained::open`], for a branch, a tag or a commit of a model on the hub.
    pub fn open_revision(id: &str, revision: &str) -> Result<Self, Error> {
        Self::open_at(id.as_ref(), Some(revision))
    }

    pub(crate) fn open_at(given: &Path, revision: Option<&str>) -> Result<Self, Error> {
        let (folder, source, commit);
        if given.exists() {
            if revision.is_some() {
                let problem = "is on the disk, but a revision needs a hub id";
                return Err(Error::file(given, problem));
            }
            folder = model_in(given)?;
            source = folder.canonicalize().in_file(&folder)?;
            commit = None;
        } else if let Some(id) = given.to_str().filter(|id| hub::is_hub_id(id)) {
            folder = hub::fetch(id, revision.unwrap_or("main"))?;
            source = given.to_owned();
            commit = folder.file_name().map(|name| name.to_string_lossy().into());
        } else {
            return Err(Error::file(given, "is neither a folder nor a hub id"));
        }
        let config = Config::read(&folder.join(CONFIG_FILE))?;
        let weights = Weights::open(&folder)?;
        let tensors = Tensors::match_up(&config.model, &weights, &folder)?;
        Ok(Self {
            source,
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

    /// `date` is what a template takes for the present.
    pub(crate) fn chat_template(
        &self,
        date: Option<DateTime>,
    ) -> Result<Option<ChatTemplate>, Error> {
        ChatTemplate::read(&self.folder, date)
    }

    /// The folder on disk.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub(crate) fn architecture(&self) -> &Architecture {
        &self.config.model.architecture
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

fn model_in(path: &Path) -> Result<PathBuf, Error> {
    let has = |name: &str| path.join(name).exists();
    let problem = match has(CONFIG_FILE) {
        _ if !path.is_dir() => "is a file: name the model's folder",
        // A run's folder means the model that it made.
        false if has("model/config.json") => return Ok(path.join("model")),
        false if has("adapter_config.json") => "is an adapter: name a merged model",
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

/// The local time, which transformers gives to templates.
pub(crate) fn now() -> DateTime {
    jiff::ZonedDateTime::now().datetime()
}
