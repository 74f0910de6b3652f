//! Plain safetensors weights, as Hugging Face folders have them.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
    fs::{self, File},
    io::{Read, Seek, SeekFrom},
    path::{Path, PathBuf},
};

use half::{bf16, f16};
use safetensors::{Dtype, tensor::Metadata};
use serde::Deserialize;

use crate::{
    Error,
    disk::Disk,
    header::{element_bytes, header},
    validate::is_float,
};

/// The name of a folder's weights when they are in one file.
pub const WEIGHTS_FILE: &str = "model.safetensors";
/// The name of the list of files when there are several.
pub const INDEX_FILE: &str = "model.safetensors.index.json";

/// The key in a file's metadata under which we keep a note about it.
const NOTE: &str = "burn_shard";
/// The limit that the safetensors format sets.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// A multiple of every element size.
const BLOCK_BYTES: usize = 1 << 20;

/// The tensors of a folder of safetensors files. Opening it checks every header and every file's
/// length, and reads no values.
#[derive(Debug)]
pub struct Weights {
    folder: PathBuf,
    tensors: BTreeMap<String, StoredTensor>,
    metadata: HashMap<String, String>,
}

#[derive(Debug)]
struct StoredTensor {
    file: PathBuf,
    dtype: Dtype,
    shape: Vec<usize>,
    start: u64,
    bytes: usize,
}

/// A tensor in memory, as a file has it.
#[derive(Debug)]
pub struct RawTensor {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

impl RawTensor {
    /// Takes row-major values.
    pub fn from_f32(name: String, shape: Vec<usize>, values: &[f32]) -> Self {
        Self {
            name,
            dtype: Dtype::F32,
            shape,
            bytes: bytemuck::cast_slice(values).to_vec(),
        }
    }
}

impl Weights {
    /// Opens one file, the files that an index in JSON lists, or a folder's [`WEIGHTS_FILE`] or else its
    /// [`INDEX_FILE`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let extension = path.extension().unwrap_or_default();
        let is_json = extension.eq_ignore_ascii_case("json");
        let mut weights = Self {
            folder: path.to_owned(),
            tensors: BTreeMap::new(),
            metadata: HashMap::new(),
        };
        let files = if path.is_file() && is_json {
            weights.folder.pop();
            indexed_files(path)?
        } else if path.is_file() {
            return read_header(path);
        } else if path.join(WEIGHTS_FILE).exists() {
            BTreeSet::from([WEIGHTS_FILE.to_owned()])
        } else if path.join(INDEX_FILE).exists() {
            indexed_files(&path.join(INDEX_FILE))?
        } else {
            let mut problem = format!("has neither {WEIGHTS_FILE} nor {INDEX_FILE}");
            let pickles = ["pytorch_model.bin", "pytorch_model.bin.index.json"];
            if pickles.iter().any(|name| path.join(name).exists()) {
                problem +=
                    "; its pickled weights cannot be read, so save them again as safetensors";
            }
            return Err(Error::invalid(path, problem));
        };
        for file in files {
            let own = read_header(&weights.folder.join(file))?;
            weights.metadata.extend(own.metadata);
            for (name, entry) in own.tensors {
                if let Some(other) = weights.tensors.get(&name) {
                    let problem = format!("`{name}` is also in {}", other.file.display());
                    return Err(Error::invalid(&entry.file, problem));
                }
                weights.tensors.insert(name, entry);
            }
        }
        Ok(weights)
    }

    /// What [`write_noted_weights`] has put in the metadata.
    pub fn note(&self) -> Option<&str> {
        self.metadata.get(NOTE).map(String::as_str)
    }

    /// The texts in the files' headers, by their keys.
    pub fn metadata(&self) -> &HashMap<String, String> {
        &self.metadata
    }

    /// Every tensor's name and shape, sorted by name.
    pub fn shapes(&self) -> impl ExactSizeIterator<Item = (&str, &[usize])> {
        let tensors = self.tensors.iter();
        tensors.map(|(name, entry)| (name.as_str(), entry.shape.as_slice()))
    }

    /// The dtype of a tensor in its file.
    pub fn dtype(&self, name: &str) -> Option<Dtype> {
        self.tensors.get(name).map(|entry| entry.dtype)
    }

    /// A tensor's file, and the byte at which it starts.
    pub fn location(&self, name: &str) -> Option<(&Path, u64)> {
        let entry = self.tensors.get(name)?;
        Some((&entry.file, entry.start))
    }

    /// Reads one tensor's bytes, in row-major order, into room of exactly their size.
    pub fn read_into(&self, name: &str, bytes: &mut [u8]) -> Result<(), Error> {
        let entry = self.entry(name)?;
        assert_eq!(bytes.len(), entry.bytes);
        let read = entry.open()?.read_exact(bytes);
        read.map_err(Error::io(&entry.file))
    }

    /// Reads one tensor as it is, for [`serialize_weights`].
    pub fn read_raw(&self, name: &str) -> Result<RawTensor, Error> {
        let entry = self.entry(name)?;
        let mut bytes = vec![0; entry.bytes];
        self.read_into(name, &mut bytes)?;
        Ok(RawTensor {
            name: name.to_owned(),
            dtype: entry.dtype,
            shape: entry.shape.clone(),
            bytes,
        })
    }

    /// Reads one floating-point tensor as `f32`, in row-major order.
    pub fn read_f32(&self, name: &str) -> Result<Vec<f32>, Error> {
        let mut values = Vec::with_capacity(self.entry(name)?.shape.iter().product());
        self.stream_f32(name, |block| values.extend_from_slice(block))?;
        Ok(values)
    }

    /// Like [`Weights::read_f32`], a block at a time.
    pub fn stream_f32(&self, name: &str, mut take: impl FnMut(&[f32])) -> Result<(), Error> {
        let entry = self.entry(name)?;
        if !is_float(entry.dtype) {
            let problem = format!("`{name}` is {:?}, not F32, F16, BF16 or F64", entry.dtype);
            return Err(Error::invalid(&entry.file, problem));
        }
        let mut file = entry.open()?;
        let mut values = Vec::new();
        let mut block = vec![0; entry.bytes.min(BLOCK_BYTES)];
        for start in (0..entry.bytes).step_by(BLOCK_BYTES) {
            let block = &mut block[..BLOCK_BYTES.min(entry.bytes - start)];
            file.read_exact(block).map_err(Error::io(&entry.file))?;
            values.clear();
            decode(block, entry.dtype, &mut values);
            take(&values);
        }
        Ok(())
    }

    fn entry(&self, name: &str) -> Result<&StoredTensor, Error> {
        let missing = || Error::invalid(&self.folder, format!("has no tensor `{name}`"));
        self.tensors.get(name).ok_or_else(missing)
    }
}

impl StoredTensor {
    /// Opens its file, at its first byte.
    fn open(&self) -> Result<File, Error> {
        let failed = Error::io(&self.file);
        let mut file = File::open(&self.file).map_err(&failed)?;
        file.seek(SeekFrom::Start(self.start)).map_err(&failed)?;
        Ok(file)
    }
}

/// Appends floats of any width as `f32`.
pub(crate) fn decode(bytes: &[u8], dtype: Dtype, values: &mut Vec<f32>) {
    let halves = bytes.as_chunks().0.iter().copied();
    let doubles = bytes.as_chunks().0.iter().copied();
    match dtype {
        Dtype::F16 => values.extend(halves.map(|bytes| f16::from_le_bytes(bytes).to_f32())),
        Dtype::BF16 => values.extend(halves.map(|bytes| bf16::from_le_bytes(bytes).to_f32())),
        Dtype::F64 => values.extend(doubles.map(|bytes| f64::from_le_bytes(bytes) as f32)),
        _ => values.extend(bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes)),
    }
}

/// Writes and syncs a new file of a few tensors, each a name, a shape and row-major values.
pub fn write_weights(path: &Path, tensors: &[(String, Vec<usize>, Vec<f32>)]) -> Result<(), Error> {
    let tensors = tensors
        .iter()
        .map(|(name, shape, values)| RawTensor::from_f32(name.clone(), shape.clone(), values));
    write_noted_weights(path, tensors.collect(), None)
}

/// Like [`write_weights`], with a note in the file's metadata.
pub fn write_noted_weights(
    path: &Path,
    tensors: Vec<RawTensor>,
    note: Option<&str>,
) -> Result<(), Error> {
    let bytes = serialize_weights(path, tensors, note.map(|note| (NOTE, note)))?;
    Disk::default().write_file(path, &bytes)
}

/// Returns the content of a file of a few tensors, with keys and their texts in the metadata. `path` is
/// only for errors.
pub fn serialize_weights<'a>(
    path: &Path,
    mut tensors: Vec<RawTensor>,
    metadata: impl IntoIterator<Item = (&'a str, &'a str)>,
) -> Result<Vec<u8>, Error> {
    // In this order, each is aligned.
    tensors.sort_by_key(|own| Reverse(own.dtype.bitsize()));
    let described = tensors
        .iter()
        .map(|own| (own.name.as_str(), own.dtype, &own.shape[..]));
    let mut content = header(path, described, metadata)?;
    content.reserve_exact(tensors.iter().map(|own| own.bytes.len()).sum());
    for RawTensor {
        name,
        dtype,
        shape,
        bytes,
    } in tensors
    {
        if bytes.len() != shape.iter().product::<usize>() * element_bytes(dtype) {
            let problem = format!("`{name}` does not have the shape {shape:?}");
            return Err(Error::invalid(path, problem));
        }
        content.extend(bytes);
    }
    Ok(content)
}

/// Writes a file, and any folders above it. An earlier file stays whole until the new one is durable.
pub fn replace_file(path: &Path, content: &[u8]) -> Result<(), Error> {
    let disk = Disk::default();
    let path = std::path::absolute(path).map_err(Error::io(path))?;
    let folder = path.parent().unwrap_or(&path);
    fs::create_dir_all(folder).map_err(Error::io(folder))?;
    let staging = path.with_added_extension(format!("partial-{}", std::process::id()));
    let commit = || {
        disk.write_file(&staging, content)?;
        disk.rename(&staging, &path)?;
        disk.sync_folder(folder)
    };
    // The first error is the one to report.
    commit().inspect_err(|_| drop(fs::remove_file(&staging)))
}

/// The names of the files that an [`INDEX_FILE`] lists. They must lie beside it.
pub fn indexed_files(index: &Path) -> Result<BTreeSet<String>, Error> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    let text = fs::read_to_string(index).map_err(Error::io(index))?;
    let Index { weight_map } = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| Error::invalid(index, format!("is not an index of weights: {error}")))?;
    let files: BTreeSet<_> = weight_map.into_values().collect();
    for file in &files {
        if Path::new(file).file_name() != Some(file.as_ref()) {
            let problem = format!("`{file}` is outside its folder");
            return Err(Error::invalid(index, problem));
        }
    }
    Ok(files)
}

fn read_header(path: &Path) -> Result<Weights, Error> {
    let failed = Error::io(path);
    let invalid = |problem: String| Err(Error::invalid(path, problem));
    let mut file = File::open(path).map_err(&failed)?;
    let len = file.metadata().map_err(&failed)?.len();

    let mut prefix = [0; 8];
    if len < 8 {
        return invalid(format!("is truncated: it has only {len} bytes"));
    }
    file.read_exact(&mut prefix).map_err(&failed)?;
    let header_len = u64::from_le_bytes(prefix);
    if &prefix == b"version " {
        return invalid("is a Git LFS pointer, not the weights: run `git lfs pull`".into());
    } else if header_len > MAX_HEADER_BYTES {
        return invalid("is not a safetensors file".into());
    } else if header_len > len - 8 {
        return invalid("is truncated inside its header".into());
    }

    let mut header = vec![0; header_len as usize];
    file.read_exact(&mut header).map_err(&failed)?;
    // Parsing also checks that the tensors fill the data, each with the bytes that its shape needs.
    let metadata: Metadata = match serde_json::from_slice(&header) {
        Ok(metadata) => metadata,
        Err(error) => return invalid(format!("has a damaged header: {error}")),
    };
    let data_start = 8 + header_len;
    let data_len = len - data_start;

    let mut entries = BTreeMap::new();
    for name in metadata.offset_keys() {
        let info = metadata.info(&name).expect("the name is the header's");
        let (start, end) = info.data_offsets;
        if end as u64 > data_len {
            let missing = metadata.data_len() as u64 - data_len;
            return invalid(format!(
                "is truncated: {missing} bytes are missing, from `{name}` on"
            ));
        }
        let entry = StoredTensor {
            file: path.to_owned(),
            dtype: info.dtype,
            shape: info.shape.clone(),
            start: data_start + start as u64,
            bytes: end - start,
        };
        entries.insert(name, entry);
    }
    match data_len - metadata.data_len() as u64 {
        0 => Ok(Weights {
            folder: path.to_owned(),
            tensors: entries,
            metadata: metadata.metadata().clone().unwrap_or_default(),
        }),
        extra => invalid(format!("has {extra} bytes after its last tensor")),
    }
}
