//! Which parameter of a checkpoint is which of a module.

use std::collections::{HashMap, HashSet};

use burn::tensor::DType;
use burn_shard_format::{Manifest, ParamRecord};

use super::convert::loaded_dtype;
use crate::{
    Error, Mismatches,
    params::{Entry, Params, Role},
};

/// The entries that have a record which fits, although it may lack its value, and what is left over.
pub(super) fn match_up<'a>(
    params: &Params,
    manifest: &'a Manifest,
) -> (Vec<(usize, &'a ParamRecord)>, Mismatches) {
    let by_name = manifest
        .params
        .iter()
        .flat_map(|record| record.names().map(move |name| (name.as_str(), record)));
    let by_name: HashMap<_, _> = by_name.collect();
    let known: HashSet<_> = params.entries.iter().flat_map(Entry::names).collect();
    let (mut pairs, mut mismatches) = (Vec::new(), Mismatches::default());
    for (index, entry) in params.entries.iter().enumerate() {
        let records: Vec<_> = entry
            .names()
            .filter_map(|name| by_name.get(name).copied())
            .collect();
        match records
            .first()
            .map(|record| (record, misfit(entry, &records, &known)))
        {
            None => mismatches.missing.push(entry.name().to_owned()),
            Some((_, Some(how))) => mismatches.misshapen.push((entry.name().to_owned(), how)),
            Some((record, None)) => {
                mismatches
                    .missing
                    .extend(record.value.is_none().then(|| entry.name().to_owned()));
                pairs.push((index, *record));
            }
        }
    }
    let unexpected = manifest
        .params
        .iter()
        .filter(|record| !record.names().any(|name| known.contains(name.as_str())));
    mismatches.unexpected = unexpected.map(|record| record.name.clone()).collect();
    (pairs, mismatches)
}

/// The same factors give another function at another scale.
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

/// `known` has all the module's names.
fn misfit(entry: &Entry, records: &[&ParamRecord], known: &HashSet<&str>) -> Option<String> {
    let (record, own) = (records[0], entry.wide_dtype());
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
    if (record.is_quantized() || entry.is_quantized()) && record.storage != entry.storage() {
        let how = "in four bits on one side only: `consolidate` expands a checkpoint's weights";
        return Some(how.to_owned());
    }
    let saved = loaded_dtype(record.dtype);
    let fits = match entry.role {
        Role::Table => {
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
