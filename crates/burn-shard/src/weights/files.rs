//! Finds the files that a path means, and lists their tensors without reading them.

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
use burn_shard_format::{INDEX_FILE, WEIGHTS_FILE, Weights, indexed_files};
use parking_lot::Mutex;

use super::{
    adapter::{DIFFUSERS_FILE, PEFT_FILE},
    pickle,
};
use crate::{Error, checkpoint::convert};

/// What transformers, diffusers and PEFT call their weights. The first that a folder has is opened.
const FILE_NAMES: [&str; 11] = [
    WEIGHTS_FILE,
    INDEX_FILE,
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin",
    "diffusion_pytorch_model.bin.index.json",
    PEFT_FILE,
    "adapter_model.bin",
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
    /// The files that are from `torch.save`.
    pub pickles: Vec<PathBuf>,
}

/// Returns the file in a folder that holds or lists its weights.
pub(super) fn find(path: &Path) -> Result<PathBuf, Error> {
    if !path.is_dir() {
        return Ok(path.to_owned());
    }
    let mut files = FILE_NAMES.iter().map(|name| path.join(name));
    files.find(|file| file.exists()).ok_or_else(|| {
        let problem =
            format!("has no {WEIGHTS_FILE}, pytorch_model.bin or the like: name the file itself");
        in_file(path, problem)
    })
}

pub(super) fn in_file(path: &Path, problem: impl fmt::Display) -> Error {
    Error::Checkpoint(format!("{}: {problem}", path.display()))
}

/// `key` is where a pickle has its state dict.
pub(super) fn open(path: &Path, key: Option<&str>) -> Result<Content, Error> {
    // Burn's `save_file` adds the extension to a path that has none.
    let with_extension = path.with_extension(burn_pack::EXTENSION);
    let is_implied = !path.exists() && path.extension().is_none() && with_extension.exists();
    let files = match path.extension() {
        _ if is_implied => vec![with_extension],
        Some(extension) if extension.eq_ignore_ascii_case("json") => {
            let names = indexed_files(path)?.into_iter();
            names.map(|name| path.with_file_name(name)).collect()
        }
        _ => vec![path.to_owned()],
    };
    let first = files
        .first()
        .ok_or_else(|| in_file(path, "lists no files"))?;
    match (Format::of(first)?, key) {
        (Format::Pickle, _) => open_pickles(&files, key),
        (_, Some(key)) if !key.is_empty() => Err(in_file(
            path,
            format!(
                "has no key `{key}`, since it is not from `torch.save`: remove a prefix with \
                 `with_key_remapping`"
            ),
        )),
        (Format::Burnpack, _) => {
            let tensors = Reader::from_file(path).and_then(Reader::into_tensors);
            Ok(Content {
                tensors: tensors.map_err(|error| in_file(path, error))?,
                is_from_burn: true,
                ..Content::default()
            })
        }
        (Format::Safetensors, _) => open_safetensors(path),
    }
}

fn open_pickles(files: &[PathBuf], key: Option<&str>) -> Result<Content, Error> {
    let mut content = Content::default();
    let mut homes = HashMap::new();
    for file in files {
        for tensor in pickle::open(file, key)? {
            if let Some(other) = homes.insert(tensor.name.clone(), file) {
                let problem = format!("`{}` is also in {}", tensor.name, other.display());
                return Err(in_file(file, problem));
            }
            content.tensors.push(tensor);
        }
        content.pickles.push(file.clone());
    }
    Ok(content)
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
        pickles: Vec::new(),
    })
}

enum Format {
    Burnpack,
    Pickle,
    Safetensors,
}

impl Format {
    /// Goes by a file's first bytes. If they say nothing, its extension chooses whose error it gets.
    fn of(path: &Path) -> Result<Self, Error> {
        let mut start = Vec::new();
        let read = File::open(path).and_then(|file| file.take(9).read_to_end(&mut start));
        read.map_err(|error| Error::io(path, error))?;
        let extension = path.extension().unwrap_or_default();
        let is_named_so = |own: &&str| extension.eq_ignore_ascii_case(own);
        Ok(match &start[..] {
            _ if start.starts_with(&burn_pack::MAGIC_NUMBER.to_le_bytes()) => Self::Burnpack,
            // That reader also explains a pointer of Git LFS.
            [_, _, _, _, _, _, _, _, b'{'] | b"version h" => Self::Safetensors,
            [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..] => Self::Pickle,
            _ if ["pt", "pth", "bin"].iter().any(is_named_so) => Self::Pickle,
            _ => Self::Safetensors,
        })
    }
}
