//! Checks that a manifest makes sense, before anything is allocated or opened on its word.

use std::{
    collections::{BTreeMap, HashSet},
    ops::Range,
};

use safetensors::Dtype::{self, *};

use crate::{
    ExportRecord, MANIFEST_FILE, Manifest, ParamRecord, TensorRecord, header::element_bytes, nf4,
};

const MAX_RANK: usize = 16;
/// 256 TiB, so that no sum of sizes overflows.
const MAX_BYTES: u64 = 1 << 48;
const DTYPES: [Dtype; 13] = [
    F64, F32, F16, BF16, I64, I32, I16, I8, U64, U32, U16, U8, BOOL,
];

pub(crate) fn is_float(dtype: Dtype) -> bool {
    matches!(dtype, F64 | F32 | F16 | BF16)
}

/// Whether it names a file directly in its folder, on any system.
pub(crate) fn is_plain_name(name: &str) -> bool {
    !name.is_empty() && !name.starts_with('.') && !name.contains(['/', '\\', ':', '\0'])
}

/// Whether a checkpoint's part may have this name, with which its files' names begin.
pub fn is_part_name(name: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_');
    (1..=64).contains(&name.len()) && name.chars().all(is_allowed)
}

pub(crate) fn validate(manifest: &Manifest) -> Result<(), String> {
    check_contents(manifest)?;
    let mut files: HashSet<_> = manifest.files.keys().collect();
    for (name, part) in &manifest.parts {
        let in_part = |problem: String| format!("in the part `{name}`, {problem}");
        if !is_part_name(name) || !part.parts.is_empty() {
            let problem = "the name is not allowed, or there are further parts";
            return Err(in_part(problem.into()));
        }
        check_contents(part).map_err(in_part)?;
        if let Some(shared) = part.files.keys().find(|file| !files.insert(file)) {
            let problem = format!("the file `{shared}` is another part's too");
            return Err(in_part(problem));
        }
    }
    Ok(())
}

/// Checks a manifest without its parts.
fn check_contents(manifest: &Manifest) -> Result<(), String> {
    let mut spans: BTreeMap<&str, Vec<Range<u64>>> = BTreeMap::new();
    for (name, file) in &manifest.files {
        if !is_plain_name(name) || name == MANIFEST_FILE {
            return Err(format!(
                "the file `{name}` is outside the checkpoint's folder"
            ));
        }
        if file.bytes > MAX_BYTES {
            return Err(format!("the file `{name}` has an absurd size"));
        }
        spans.entry(name).or_default().push(0..file.header_bytes);
    }
    for (key, tensor) in &manifest.tensors {
        check_slices(tensor).map_err(|problem| format!("`{key}` {problem}"))?;
        for piece in &tensor.pieces {
            let file = piece.file.as_str();
            let Some(spans) = spans.get_mut(file) else {
                return Err(format!(
                    "`{key}` is in `{file}`, which is not one of its files"
                ));
            };
            spans.push(piece.offset..piece.offset.saturating_add(tensor.piece_bytes(piece)));
        }
    }
    for (name, mut spans) in spans {
        spans.sort_by_key(|span| (span.start, span.end));
        let follow = |end, span: &Range<u64>| (span.start == end).then_some(span.end);
        let end = spans.iter().try_fold(0, follow);
        if end != Some(manifest.files[name].bytes) {
            return Err(format!("the slices in `{name}` overlap, or do not fill it"));
        }
    }
    check_records(manifest)?;
    if let Some(export) = &manifest.export {
        check_export(manifest, export)?;
    }
    Ok(())
}

fn check_size(shape: &[usize], dtype: Dtype) -> Result<(), String> {
    if !DTYPES.contains(&dtype) {
        return Err(format!("has the unsupported dtype {dtype:?}"));
    }
    let mut lens = shape.iter().map(|len| *len.max(&1) as u64);
    match lens.try_fold(element_bytes(dtype) as u64, u64::checked_mul) {
        Some(..=MAX_BYTES) if shape.len() <= MAX_RANK => Ok(()),
        _ => Err("has an absurd shape".to_owned()),
    }
}

fn check_slices(tensor: &TensorRecord) -> Result<(), String> {
    check_size(&tensor.shape, tensor.dtype)?;
    if tensor.dim >= tensor.shape.len().max(1) {
        return Err(format!("has no dimension {}", tensor.dim));
    }
    let mut pieces = tensor.pieces.iter();
    let end = pieces.try_fold(0, |end, p| (p.start == end && p.end > end).then_some(p.end));
    let is_empty = tensor.bytes() == 0;
    if end != Some(if is_empty { 0 } else { tensor.rows() }) {
        return Err("has overlapping or missing slices".to_owned());
    }
    Ok(())
}

fn tensor<'a>(manifest: &'a Manifest, key: &str) -> Result<&'a TensorRecord, String> {
    let found = manifest.tensors.get(key);
    found.ok_or_else(|| format!("the tensor `{key}` is missing"))
}

fn check_records(manifest: &Manifest) -> Result<(), String> {
    let mut names = HashSet::new();
    for param in &manifest.params {
        let problem = |problem: &str| Err(format!("`{}` {problem}", param.name));
        if !param.names().all(|name| names.insert(name)) {
            return problem("shares a name with another parameter");
        }
        check_size(&param.shape, param.dtype).or_else(|reason| problem(&reason))?;
        match &param.value {
            Some(key) if is_value_of(param, tensor(manifest, key)?) => {}
            Some(_) => return problem("differs from its tensor in shape or dtype"),
            None if param.frozen && manifest.frozen_omitted => {}
            None => return problem("has no value"),
        }
        if let Some(key) = &param.mask {
            let mask = tensor(manifest, key)?;
            let elements = |shape: &[usize]| shape.iter().product::<usize>();
            if mask.dtype != BOOL || elements(&mask.shape) != elements(&param.shape) {
                return problem("has a mask that does not fit");
            }
        }
    }
    let states = manifest.optimizer.iter().flat_map(|own| own.state.values());
    let mut keys = states.flat_map(|state| state.tensors.values());
    keys.try_for_each(|key| tensor(manifest, key).map(drop))
}

fn is_value_of(param: &ParamRecord, value: &TensorRecord) -> bool {
    match param.shape[..] {
        _ if !param.is_quantized() => (&value.shape, value.dtype) == (&param.shape, param.dtype),
        [rows, columns] => {
            let is_packed = value.shape == nf4::packed_shape(rows * columns);
            is_packed && (param.dtype, value.dtype) == (F32, U32)
        }
        _ => false,
    }
}

fn check_export(manifest: &Manifest, export: &ExportRecord) -> Result<(), String> {
    for (name, key) in &export.files {
        if !name.splitn(2, '/').all(is_plain_name) || name.contains(".safetensors") {
            return Err(format!(
                "the export's file `{name}` is outside its folder, or is reserved"
            ));
        }
        tensor(manifest, key)?;
    }
    let mut names = HashSet::new();
    for exported in &export.tensors {
        if !names.insert(&exported.name) {
            return Err(format!("the export has `{}` twice", exported.name));
        }
        // The value of a frozen weight may have been left out, which consolidation then reports.
        if manifest.frozen_omitted && !manifest.tensors.contains_key(&exported.value) {
            continue;
        }
        let value = tensor(manifest, &exported.value)?;
        let (shape, dtype) = manifest.stands_for(&exported.value, value);
        if exported.transposed && shape.len() != 2 {
            return Err(format!("`{}` is transposed, but no matrix", exported.name));
        }
        if exported.scalar && *shape != [1] {
            return Err(format!(
                "`{}` is a scalar, but has the shape {shape:?}",
                exported.name
            ));
        }
        if let Some(adapter) = &exported.adapter {
            let left = tensor(manifest, &adapter.left)?;
            let right = tensor(manifest, &adapter.right)?;
            let fits = match (&left.shape[..], &right.shape[..]) {
                ([rows, rank], [inner, columns]) => {
                    rank == inner && *rank > 0 && *shape == [*rows, *columns]
                }
                _ => false,
            };
            if !fits || ![dtype, left.dtype, right.dtype].into_iter().all(is_float) {
                let name = &exported.name;
                return Err(format!("the adapter of `{name}` does not fit it"));
            }
        }
    }
    Ok(())
}
