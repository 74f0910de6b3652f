//! Which parameter of a checkpoint is which of a module.

use std::collections::{HashMap, HashSet};

use burn::tensor::DType;
use burn_shard_format::{Manifest, ParamRecord, Storage as SavedStorage};

use super::convert::loaded_dtype;
use crate::{
    Error, Mismatches, Storage,
    params::{Entry, EntryKind, Params},
};

/// A weight of the module, as the checkpoint knows it.
pub(super) struct Resumed<'a> {
    pub entry: usize,
    pub saved_name: &'a str,
    pub is_frozen: bool,
}

/// Pairs each entry with its record, if that fits, and lists what is left over. A record may lack its value.
pub(super) fn match_up<'a>(
    params: &Params,
    manifest: &'a Manifest,
) -> (Vec<(usize, &'a ParamRecord)>, Mismatches) {
    let by_name = records_by_name(manifest);
    let known: HashSet<_> = params.entries.iter().flat_map(Entry::names).collect();
    let mut pairs = Vec::new();
    let mut mismatches = Mismatches::default();
    for (index, entry) in params.entries.iter().enumerate() {
        let records = entry.names().filter_map(|name| by_name.get(name).copied());
        let records: Vec<_> = records.collect();
        let name = entry.name().to_owned();
        if records.is_empty() {
            mismatches.missing.push(name);
        } else if let Some(how) = misfit(entry, &records, &known) {
            mismatches.misshapen.push((name, how));
        } else {
            if records[0].value.is_none() {
                mismatches.missing.push(name);
            }
            pairs.push((index, records[0]));
        }
    }
    for record in &manifest.params {
        if !record.names().any(|name| known.contains(name.as_str())) {
            mismatches.unexpected.push(record.name.clone());
        }
    }
    (pairs, mismatches)
}

pub(super) fn records_by_name(manifest: &Manifest) -> HashMap<&str, &ParamRecord> {
    let records = manifest.params.iter();
    let named = records.flat_map(|record| record.names().map(move |name| (name.as_str(), record)));
    named.collect()
}

/// Refuses an adapter that was saved with another scale, at which its factors would give another function.
pub(super) fn check_scale(
    entry: &Entry,
    record: &ParamRecord,
    scales: &HashMap<String, f64>,
) -> Result<(), Error> {
    let own = entry.names().find_map(|name| scales.get(name));
    match own.zip(record.lora_scale) {
        Some((own, saved)) if *own as f32 != saved as f32 => Err(entry.error(format!(
            "its adapter's scale, alpha over rank, is {saved} in the checkpoint, but {own} in the \
             module: make the adapter with the alpha that it was saved with"
        ))),
        _ => Ok(()),
    }
}

/// Refuses to resume a weight that was saved in half precision into another storage, which would leave it `f32`.
pub(super) fn check_storage(entry: &Entry, record: &ParamRecord) -> Result<(), Error> {
    let (Some(own), Some(SavedStorage::Half)) = (entry.storage(), record.storage) else {
        return Ok(());
    };
    match (own, loaded_dtype(record.dtype)) {
        (Storage::Lossless, _) | (Storage::Bf16, DType::BF16) | (Storage::F16, DType::F16) => Ok(()),
        (_, saved) => Err(entry.error(format!(
            "it is held in {saved:?} in the checkpoint, but as {own:?} in the module: give `freeze_as` \
             the storage that it was saved in, and change that after the resume"
        ))),
    }
}

/// Says how the records under an entry's names fail to fit it. `known` has all the module's names.
fn misfit(entry: &Entry, records: &[&ParamRecord], known: &HashSet<&str>) -> Option<String> {
    let record = records[0];
    let own = entry.dtype();
    if let Some(other) = records.iter().find(|other| other.name != record.name) {
        return Some(format!(
            "tied to `{}` in the module, but not in the checkpoint: see `untie`",
            other.name
        ));
    }
    let is_apart =
        |name: &&String| known.contains(name.as_str()) && entry.names().all(|own| own != *name);
    if let Some(other) = record.names().find(is_apart) {
        return Some(format!(
            "tied to `{other}` in the checkpoint, but not in the module: `tie` them before the load"
        ));
    }
    let shape = entry.saved_shape();
    if shape != record.shape {
        return Some(format!(
            "{:?} in the checkpoint, {shape:?} in the module",
            record.shape
        ));
    }
    if record.is_quantized() && record.storage != entry.saved_storage() {
        let how = "in four bits in the checkpoint, but not, or in other blocks, in the module: call \
                   `freeze_as` before the load, or `consolidate` to expand the checkpoint's weights";
        return Some(how.to_owned());
    }
    let saved = loaded_dtype(record.dtype);
    let fits = match entry.kind {
        EntryKind::Discrete => {
            !saved.is_float() && (saved.is_bool() == own.is_bool() || !entry.is_initialized())
        }
        // A lazy weight takes the checkpoint's dtype. Any other must be able to hold its values.
        _ => {
            saved.is_float()
                && (!entry.is_initialized()
                    || saved == own
                    || own == DType::Flex32
                    || own.is_float() && own.size() > saved.size())
        }
    };
    (!fits).then(|| format!("{saved:?} in the checkpoint, {own:?} in the module"))
}
