//! The tensors of a file, not yet read.

use std::{
    collections::HashMap,
    fmt,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
};

use burn::store::bridge;
use burn_pack::{Reader, Tensor as Stored};
use burn_shard_backend::zeroed;
use burn_shard_format::{INDEX_FILE, WEIGHTS_FILE, Weights};
use parking_lot::Mutex;

use super::adapter::{DIFFUSERS_FILE, PEFT_FILE};
use crate::{Error, checkpoint::convert};

/// What transformers, diffusers and PEFT call their weights. The first that a folder has is opened.
const FILE_NAMES: [&str; 6] = [
    WEIGHTS_FILE,
    INDEX_FILE,
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    PEFT_FILE,
    DIFFUSERS_FILE,
];

/// The error of the latest read that failed. On its way through Burn's adapters, only its text survives.
type ReadFailure = Arc<Mutex<Option<Error>>>;

#[derive(Clone, Default)]
pub(super) struct Content {
    /// Each is read only when its data is asked for.
    pub tensors: Vec<Stored>,
    pub failure: ReadFailure,
    /// The texts in the headers of safetensors files.
    pub metadata: HashMap<String, String>,
    /// Whether Burn or `burn-store` wrote it.
    pub is_from_burn: bool,
}

/// Returns the file in a folder that holds or lists its weights.
pub(super) fn find(path: &Path) -> Result<PathBuf, Error> {
    if !path.is_dir() {
        return Ok(path.to_owned());
    }
    let mut files = FILE_NAMES.iter().map(|name| path.join(name));
    files.find(|file| file.exists()).ok_or_else(|| {
        let names = FILE_NAMES.join(", ");
        in_file(path, format!("has none of {names}: name the file"))
    })
}

pub(super) fn in_file(path: &Path, problem: impl fmt::Display) -> Error {
    Error::Checkpoint(format!("{}: {problem}", path.display()))
}

pub(super) fn open(path: &Path) -> Result<Content, Error> {
    // Burn's `save_file` adds the extension to a path that has none.
    let with_extension = path.with_extension(burn_pack::EXTENSION);
    let is_implied = !path.exists() && path.extension().is_none() && with_extension.exists();
    if is_implied || is_burnpack(path) {
        let tensors = Reader::from_file(path).and_then(Reader::into_tensors);
        return Ok(Content {
            tensors: tensors.map_err(|error| in_file(path, error))?,
            is_from_burn: true,
            ..Content::default()
        });
    }
    path.metadata().map_err(|error| Error::io(path, error))?;
    open_safetensors(path)
}

fn open_safetensors(path: &Path) -> Result<Content, Error> {
    let failure = ReadFailure::default();
    let weights = Arc::new(Weights::open(path)?);
    let mut tensors = Vec::new();
    for (name, shape) in weights.shapes() {
        let stored = weights.dtype(name).expect("it is listed");
        let Some(dtype) = convert::known_dtype(stored) else {
            let problem = format!("`{name}` is {stored:?}, which Burn has no dtype for");
            return Err(in_file(path, problem));
        };
        let weights = weights.clone();
        let failure = failure.clone();
        let key = name.to_owned();
        let dims = shape.to_vec();
        let read = move || {
            let mut bytes = zeroed(&dims, dtype);
            if let Err(error) = weights.read_into(&key, &mut bytes) {
                let text = failure.lock().insert(error.into()).to_string();
                return Err(burn_pack::Error::IoError(text));
            }
            Ok(convert::loaded_data(bytes, &dims, dtype))
        };
        let tensor = bridge::deferred(name.to_owned(), dtype, shape.into(), None, read);
        tensors.push(tensor);
    }
    let metadata = weights.metadata().clone();
    Ok(Content {
        tensors,
        failure,
        is_from_burn: metadata.get("producer").is_some_and(|name| name == "burn"),
        metadata,
    })
}

fn is_burnpack(path: &Path) -> bool {
    let mut start = [0; 4];
    let read = File::open(path).and_then(|mut file| file.read_exact(&mut start));
    read.is_ok() && start == burn_pack::MAGIC_NUMBER.to_le_bytes()
}
