//! The files of `torch.save`, through `burn-store`'s reader, which runs none of their code.

use std::{
    collections::{BTreeSet, HashMap},
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

use burn::store::bridge;
use burn_pack::Tensor as Stored;
use pytorch_reader::{DType, FileFormat, PickleValue, PytorchError, PytorchReader};
use regex::bytes::Regex;
use zip::{ZipArchive, ZipReadOptions};

use super::files::in_file;
use crate::Error;

/// How a pickle of any protocol spells `{"neg": True}` as the last argument of a tensor.
const NEGATED: &str = r"(?s-u)neg(q.|r....|\x94)?(\x88|I01\n)st";

/// Returns the tensors under a key, or else those of the file's only state dict.
pub(super) fn open(path: &Path, key: Option<&str>) -> Result<Vec<Stored>, Error> {
    let unreadable = |error| unreadable(path, error);
    let reader = PytorchReader::new(path).map_err(unreadable)?;
    let root = PytorchReader::read_pickle_data(path, None).map_err(unreadable)?;
    // The reader joins nested keys with dots, and keeps any one of the tensors that then share a name.
    if count_tensors(&root) != reader.len() {
        return Err(in_file(
            path,
            "has two tensors with one name, once nested keys are joined with dots",
        ));
    }
    if has_negated_view(path, &reader).map_err(unreadable)? {
        return Err(in_file(
            path,
            "has a negated view, whose sign `burn-store` would lose: call `resolve_neg()` on each \
             tensor before `torch.save`",
        ));
    }

    let nested = match &root {
        PickleValue::Dict(entries) => nested_keys(entries, &reader),
        _ => BTreeSet::new(),
    };
    let listed = Vec::from_iter(nested.iter().copied()).join("`, `");
    let at_root = reader.tensors().values().filter(|own| is_weight(own));
    let at_root = at_root.map(|own| own.name.as_str());
    let at_root: BTreeSet<_> = at_root.filter(|name| !name.contains('.')).collect();
    let key = match key {
        None if nested.len() == 1 && !at_root.is_empty() => {
            return Err(in_file(
                path,
                format!(
                    "has `{}` beside the weights under `{listed}`: choose that key \
                     with `WeightFiles::open_at`, or all with the key \"\"",
                    Vec::from_iter(at_root).join("`, `")
                ),
            ));
        }
        None if nested.len() > 1 => {
            return Err(in_file(
                path,
                format!(
                    "has weights under several keys, `{listed}`: choose one with \
                     `WeightFiles::open_at`, or all with the key \"\""
                ),
            ));
        }
        _ => key.or(nested.first().copied()).unwrap_or_default(),
    };
    let mut tensors = Vec::new();
    for (name, mut tensor) in reader.into_tensors() {
        if let Some(name) = name_under(key, &name) {
            tensor.name = name.to_owned();
            tensors.push(bridge::from_pytorch(tensor));
        }
    }
    tensors.sort_by(|first, second| first.name.cmp(&second.name));
    match (key, nested.len()) {
        _ if !tensors.is_empty() => Ok(tensors),
        ("", _) => Err(in_file(path, "has no tensors")),
        (_, 0) => Err(in_file(path, format!("has no tensors under `{key}`"))),
        _ => Err(in_file(
            path,
            format!("has no tensors under `{key}`, but under `{listed}`"),
        )),
    }
}

/// Checks every checksum that the file has. The reader skips that of a storage which tensors share, and
/// finds any other fault only once the module has changed.
pub(super) fn verify(path: &Path) -> Result<(), Error> {
    let read_all = || {
        let mut file = BufReader::with_capacity(1 << 20, File::open(path)?);
        if !file.fill_buf()?.starts_with(b"PK") {
            return Ok(());
        }
        let mut archive = ZipArchive::new(file)?;
        for index in 0..archive.len() {
            let mut entry = archive.by_index(index)?;
            // `torch.save` can be told to write zeros instead.
            if entry.crc32() != 0 {
                io::copy(&mut entry, &mut io::sink())?;
            }
        }
        Ok(())
    };
    read_all().map_err(|error| unreadable(path, error))
}

fn unreadable(path: &Path, error: PytorchError) -> Error {
    match error {
        PytorchError::Io(error) if error.raw_os_error().is_some() => Error::io(path, error),
        error => in_file(
            path,
            format!(
                "is damaged, or is not a state dict of dense tensors from `torch.save`: {error}"
            ),
        ),
    }
}

fn name_under<'a>(key: &str, name: &'a str) -> Option<&'a str> {
    match key {
        "" => Some(name),
        _ => name.strip_prefix(key)?.strip_prefix('.'),
    }
}

/// Returns the keys under which there may be a model's weights, unless the root is itself a state dict.
fn nested_keys<'a>(
    root: &'a HashMap<String, PickleValue>,
    reader: &PytorchReader,
) -> BTreeSet<&'a str> {
    let mut keys = BTreeSet::new();
    for (key, value) in root {
        if is_tensor(value) {
            if key.contains('.') {
                return BTreeSet::new();
            }
        } else if !is_optimizer(value) {
            let mut weights = reader.tensors().values().filter(|own| is_weight(own));
            if weights.any(|own| name_under(key, &own.name).is_some()) {
                keys.insert(key.as_str());
            }
        }
    }
    keys
}

/// Whether it may be a weight. A trainer's notes hold scalars, such as the best score, and integers, such
/// as the state of a random generator.
fn is_weight(tensor: &pytorch_reader::Tensor) -> bool {
    let is_float = matches!(
        tensor.dtype(),
        DType::F64 | DType::F32 | DType::F16 | DType::BF16
    );
    is_float && !tensor.shape().is_empty()
}

fn is_tensor(value: &PickleValue) -> bool {
    matches!(value, PickleValue::Unsupported(kind) if kind == "torch.Tensor")
}

fn is_optimizer(value: &PickleValue) -> bool {
    match value {
        PickleValue::Dict(entries) => entries.contains_key("param_groups"),
        PickleValue::List(items) => items.iter().all(is_optimizer),
        _ => false,
    }
}

fn count_tensors(value: &PickleValue) -> usize {
    match value {
        PickleValue::Dict(entries) => entries.values().map(count_tensors).sum(),
        PickleValue::List(items) => items.iter().map(count_tensors).sum(),
        _ => usize::from(is_tensor(value)),
    }
}

/// Whether a tensor's storage holds the negatives of its values. The reader skips that flag.
fn has_negated_view(path: &Path, reader: &PytorchReader) -> Result<bool, PytorchError> {
    let file = File::open(path)?;
    let mut pickle = Vec::new();
    match reader.metadata().format_type {
        FileFormat::Zip => {
            let mut archive = ZipArchive::new(BufReader::new(file))?;
            for index in 0..archive.len() {
                let options = ZipReadOptions::new().ignore_crc32(true);
                let entry = archive.by_index_with_options(index, options)?;
                if entry.name_raw().ends_with(b"data.pkl") {
                    let limit = pytorch_reader::MAX_PICKLE_SIZE;
                    entry.take(limit).read_to_end(&mut pickle)?;
                }
            }
        }
        FileFormat::Legacy => {
            let storages = reader.metadata().total_data_size.unwrap_or(0) as u64;
            let len = file.metadata()?.len().saturating_sub(storages);
            file.take(len).read_to_end(&mut pickle)?;
        }
        // TAR is older than such views, and a bare pickle has no tensors.
        FileFormat::Tar | FileFormat::Pickle => {}
    }
    Ok(Regex::new(NEGATED).expect("it is valid").is_match(&pickle))
}
