//! A checkpoint's weights as plain safetensors, a block at a time.

use std::{fs, path::Path, str::FromStr};

use half::{bf16, f16};
use rayon::prelude::*;
use safetensors::Dtype;
use serde_json::{Map, Value, json};

use crate::{
    AdapterRecord, Checkpoint, Error, ExportRecord, ExportTensor, INDEX_FILE, ParamRecord, Storage,
    WEIGHTS_FILE,
    disk::Disk,
    header::{element_bytes, header},
    nf4,
    transpose::{Matrix, Sink},
    validate::is_float,
    weights::decode,
};

/// Elements in memory at a time.
const BLOCK: usize = if cfg!(test) { 10 } else { 1 << 18 };
/// Elements that one thread converts at a time.
const PART: usize = if cfg!(test) { 7 } else { 1 << 15 };

/// The dtype of consolidated floats. [`Consolidation`] has an example.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Precision {
    #[default]
    F32,
    Bf16,
    F16,
}

impl FromStr for Precision {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_lowercase().as_str() {
            "f32" | "fp32" | "float32" => Ok(Self::F32),
            "bf16" | "bfloat16" => Ok(Self::Bf16),
            "f16" | "fp16" | "float16" => Ok(Self::F16),
            _ => Err(format!("`{text}` is not `f32`, `bf16` or `f16`")),
        }
    }
}

/// How to consolidate. By default, into one file of `f32`.
///
/// ```
/// # use burn_shard_format::{Consolidation, Precision};
/// // For `Checkpoint::consolidate`:
/// let options = Consolidation::new().with_precision(Precision::Bf16).with_max_file_bytes(5_000_000_000);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Consolidation {
    precision: Precision,
    max_file_bytes: Option<u64>,
}

impl Consolidation {
    /// One file of `f32`.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the dtype of floats. Integers and booleans keep theirs.
    #[must_use]
    pub fn with_precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Writes several files and an index where the tensors exceed this size. A larger tensor gets a
    /// file to itself.
    #[must_use]
    pub fn with_max_file_bytes(mut self, bytes: u64) -> Self {
        self.max_file_bytes = Some(bytes);
        self
    }

    fn dtype(&self, stored: Dtype) -> Dtype {
        match self.precision {
            _ if !is_float(stored) => stored,
            Precision::F32 => Dtype::F32,
            Precision::Bf16 => Dtype::BF16,
            Precision::F16 => Dtype::F16,
        }
    }
}

impl Checkpoint {
    /// Writes the weights and buffers into a new or empty folder, where they appear only once they are
    /// complete. The optimizer's state is not read.
    pub fn consolidate(
        &self,
        folder: impl AsRef<Path>,
        options: Consolidation,
    ) -> Result<(), Error> {
        // Drops a trailing slash or dot, which would confuse the staging folder's name.
        let folder = std::path::absolute(&folder).map_err(Error::io(folder.as_ref()))?;
        let folder: std::path::PathBuf = folder.components().collect();
        // A link or a mount point cannot be renamed onto, so a folder that is there is filled.
        let exists = folder.symlink_metadata().is_ok();
        if exists && fs::read_dir(&folder).map_or(true, |mut names| names.next().is_some()) {
            let problem = "already exists, and is not an empty folder";
            return Err(Error::invalid(&folder, problem));
        }
        let export = self.export()?;
        let partial = format!("partial-{}", std::process::id());
        let staging = match exists {
            true => folder.join(partial),
            false => folder.with_added_extension(partial),
        };
        let disk = Disk::default();
        let commit = || {
            disk.create_folder(&staging)?;
            self.write_export(&export, &staging, options, &disk)?;
            disk.sync_folder(&staging)?;
            if exists {
                return move_files(&staging, &folder, &disk);
            }
            disk.rename(&staging, &folder)?;
            disk.sync_folder(folder.parent().unwrap_or(&folder))
        };
        // The first error is the one to report.
        commit().inspect_err(|_| drop(fs::remove_dir_all(&staging)))
    }

    fn export(&self) -> Result<ExportRecord, Error> {
        let manifest = self.manifest();
        if manifest.params.is_empty() && manifest.export.is_none() {
            return Err(self.lacks("module"));
        }
        let omitted = manifest.params.iter().filter(|p| p.value.is_none());
        if let [first, others @ ..] = &Vec::from_iter(omitted)[..] {
            let problem = format!(
                "was saved without its frozen weights (`{}` and {} more), so it is not a whole model",
                first.name,
                others.len()
            );
            return Err(self.error(problem));
        }
        if let Some(export) = &manifest.export {
            return Ok(export.clone());
        }
        // A tied weight is written under each name, so that a strict loader finds them all.
        let mut export = ExportRecord::default();
        for param in &manifest.params {
            let tensor = |name| Some(ExportTensor::new(name, param.value.as_ref()?));
            export.tensors.extend(param.names().filter_map(tensor));
        }
        Ok(export)
    }

    fn write_export(
        &self,
        export: &ExportRecord,
        folder: &Path,
        options: Consolidation,
        disk: &Disk,
    ) -> Result<(), Error> {
        for (name, key) in &export.files {
            let mut content = self.read(key)?.1;
            if name == "config.json" {
                content = with_dtype(content, options.precision);
            }
            match name.split_once('/') {
                Some((subfolder, _)) => {
                    disk.create_folder(&folder.join(subfolder))?;
                    disk.write_file(&folder.join(name), &content)?;
                    disk.sync_folder(&folder.join(subfolder))?;
                }
                None => disk.write_file(&folder.join(name), &content)?,
            }
        }

        let mut files = vec![Vec::new()];
        let mut size = 0;
        let mut total = 0;
        for exported in &export.tensors {
            let key = &exported.value;
            let (shape, stored) = self.manifest().stands_for(key, self.tensor(key)?);
            let dtype = options.dtype(stored);
            let bytes = (shape.iter().product::<usize>() * element_bytes(dtype)) as u64;
            if size > 0 && size + bytes > options.max_file_bytes.unwrap_or(u64::MAX) {
                files.push(Vec::new());
                size = 0;
            }
            size += bytes;
            total += bytes;
            let file = files.last_mut().expect("there is a file");
            let mut shape = shape.to_vec();
            if exported.transposed {
                shape.reverse();
            } else if exported.scalar {
                shape.clear();
            }
            file.push((exported, dtype, shape));
        }
        let count = files.len();
        let mut index = Map::new();
        for (mut tensors, number) in files.into_iter().zip(1..) {
            let name = match count {
                1 => WEIGHTS_FILE.to_owned(),
                _ => format!("model-{number:05}-of-{count:05}.safetensors"),
            };
            tensors.sort_by_key(|(_, dtype, _)| std::cmp::Reverse(element_bytes(*dtype)));
            let path = folder.join(&name);
            let described = tensors
                .iter()
                .map(|(exported, dtype, shape)| (exported.name.as_str(), *dtype, &shape[..]));
            let mut file = disk.create(&path)?;
            disk.write(&path, &mut file, &header(&path, described, None)?)?;
            for (exported, dtype, shape) in tensors {
                let convert = |write: Sink<'_>| self.convert(exported, dtype, write);
                let write: Sink<'_> = &mut |bytes| disk.write(&path, &mut file, bytes);
                match shape[..] {
                    [columns, rows] if exported.transposed => {
                        let size = element_bytes(dtype);
                        let scratch = path.with_added_extension("bands");
                        Matrix {
                            rows,
                            columns,
                            size,
                        }
                        .transpose(convert, disk, &scratch, write)?;
                    }
                    _ => convert(write)?,
                }
                index.insert(exported.name.clone(), json!(name));
            }
            disk.sync(&path, &file)?;
        }
        if count > 1 {
            let index = json!({"metadata": {"total_size": total}, "weight_map": index});
            disk.write_file(&folder.join(INDEX_FILE), format!("{index:#}\n").as_bytes())?;
        }
        Ok(())
    }

    fn convert(&self, exported: &ExportTensor, dtype: Dtype, write: Sink<'_>) -> Result<(), Error> {
        let (tensor, mut stream) = self.stream(&exported.value)?;
        let (shape, stored) = self.manifest().stands_for(&exported.value, tensor);
        let quantized = match self.manifest().quantized(&exported.value) {
            Some(param) => Some((param, self.read(&exported.value)?.1)),
            None => None,
        };
        let adapter = exported.adapter.as_ref();
        let update = adapter.map(|own| LowRank::read(self, own)).transpose()?;
        let elements = shape.iter().product::<usize>();
        let size = element_bytes(stored);
        let mut bytes = Vec::new();

        for start in (0..elements).step_by(BLOCK) {
            let end = elements.min(start + BLOCK);
            if quantized.is_none() {
                bytes.resize((end - start) * size, 0);
                stream.read(&mut bytes)?;
                if dtype == stored && update.is_none() {
                    write(&bytes)?;
                    continue;
                }
            }
            let convert = |first: usize| {
                let part = first..end.min(first + PART);
                let mut values = Vec::new();
                if let Some((param, packed)) = &quantized {
                    values.extend(part.map(|index| expanded(param, packed, index)));
                } else {
                    let own = &bytes[(first - start) * size..][..part.len() * size];
                    decode(own, stored, &mut values);
                }
                if let Some(update) = &update {
                    update.add_to(&mut values, first);
                    // Finite factors may still have a product that is not.
                    if let Some(value) = values.iter().find(|value| !value.is_finite()) {
                        return Err(*value);
                    }
                }
                encode(&values, dtype)
            };
            let firsts = (start..end).into_par_iter().step_by(PART);
            for part in firsts.map(convert).collect::<Vec<_>>() {
                write(&part.map_err(|value| {
                    let name = &exported.name;
                    let problem = match value.is_finite() {
                        true => format!("`{name}` holds {value}, which {dtype:?} cannot"),
                        false => format!("`{name}` is not finite once its adapter is merged"),
                    };
                    Error::invalid(self.folder(), problem)
                })?)?;
            }
        }
        Ok(())
    }
}

/// Moves a folder's files and deletes it. The file by which readers find the weights goes last.
fn move_files(from: &Path, to: &Path, disk: &Disk) -> Result<(), Error> {
    let entries = fs::read_dir(from).map_err(Error::io(from))?;
    let names: Result<Vec<_>, _> = entries.map(|entry| Ok(entry?.file_name())).collect();
    let mut names = names.map_err(Error::io(from))?;
    names.sort_by_key(|name| name == WEIGHTS_FILE || name == INDEX_FILE);
    for name in names {
        disk.rename(&from.join(&name), &to.join(&name))?;
    }
    disk.remove_folder(from)?;
    disk.sync_folder(to)
}

/// The element at a row-major index of a weight that is in four bits.
fn expanded(param: &ParamRecord, packed: &[u8], mut index: usize) -> f32 {
    if param.storage == Some(Storage::Nf4Transposed) {
        let (rows, columns) = (param.shape[0], param.shape[1]);
        index = index % columns * rows + index / columns;
    }
    nf4::value(packed, index)
}

/// Fails with the first finite value that would become infinite.
fn encode(values: &[f32], dtype: Dtype) -> Result<Vec<u8>, f32> {
    if dtype == Dtype::F32 {
        return Ok(bytemuck::cast_slice(values).to_vec());
    }
    let mut bytes = Vec::with_capacity(2 * values.len());
    for value in values {
        let (encoded, is_finite) = if dtype == Dtype::F16 {
            let half = f16::from_f32(*value);
            (half.to_le_bytes(), half.is_finite())
        } else {
            let half = bf16::from_f32(*value);
            (half.to_le_bytes(), half.is_finite())
        };
        if value.is_finite() && !is_finite {
            return Err(*value);
        }
        bytes.extend(encoded);
    }
    Ok(bytes)
}

/// Makes a Hugging Face config state the dtype of the weights beside it.
fn with_dtype(config: Vec<u8>, precision: Precision) -> Vec<u8> {
    let name = match precision {
        Precision::F32 => "float32",
        Precision::Bf16 => "bfloat16",
        Precision::F16 => "float16",
    };
    let Ok(mut object) = serde_json::from_slice::<Map<String, Value>>(&config) else {
        return config;
    };
    for key in ["dtype", "torch_dtype"] {
        object.entry(key).and_modify(|value| *value = json!(name));
    }
    format!("{:#}\n", Value::Object(object)).into_bytes()
}

/// An adapter's factors, of which the product is never formed whole.
struct LowRank {
    /// Already scaled.
    left: Vec<f32>,
    right: Vec<f32>,
    columns: usize,
}

impl LowRank {
    fn read(checkpoint: &Checkpoint, adapter: &AdapterRecord) -> Result<Self, Error> {
        let factor = |key| {
            let (tensor, bytes) = checkpoint.read(key)?;
            let mut values = Vec::new();
            decode(&bytes, tensor.dtype, &mut values);
            Ok::<_, Error>((values, tensor.shape[1]))
        };
        let (left, _) = factor(&adapter.left)?;
        let (right, columns) = factor(&adapter.right)?;
        let left = left.iter().map(|x| x * adapter.scale as f32).collect();
        Ok(Self {
            left,
            right,
            columns,
        })
    }

    /// Adds the product's elements from the row-major index `start` on.
    fn add_to(&self, mut values: &mut [f32], mut start: usize) {
        let rank = self.right.len() / self.columns;
        let mut update = Vec::new();
        while !values.is_empty() {
            let (row, column) = (start / self.columns, start % self.columns);
            let len = values.len().min(self.columns - column);
            update.clear();
            update.resize(len, 0.0f32);
            let left = &self.left[row * rank..][..rank];
            for (factor, right) in left.iter().zip(self.right.chunks(self.columns)) {
                for (sum, value) in update.iter_mut().zip(&right[column..]) {
                    *sum += factor * value;
                }
            }
            for (value, update) in values.iter_mut().zip(&update) {
                *value += update;
            }
            values = &mut values[len..];
            start += len;
        }
    }
}
