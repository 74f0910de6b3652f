//! Which tensor of the files is which parameter of a module, and whether it fits.

use std::{
    collections::{BTreeMap, HashSet},
    fmt::Debug,
};

use burn::{
    store::{ModuleAdapter, PyTorchToBurnAdapter, bridge},
    tensor::{DType, TensorData},
};
use burn_pack::Tensor as Stored;

use super::{
    WeightFiles,
    names::{FieldPath, Paths},
};
use crate::{
    Error, Mismatches,
    params::{Entry, MASK_NAME, Params, checked_data},
    tensor::AnyTensor,
};

/// Tensors by their keys, which are their names once remapped. Each still has its name in the files.
pub(super) type Remapped<'a> = BTreeMap<String, &'a Stored>;

/// The tensors to load, each with the index of its entry.
#[derive(Default)]
pub(super) struct Matches {
    pub pairs: Vec<(usize, Stored)>,
    pub mismatches: Mismatches,
}

impl WeightFiles {
    /// Pairs each entry with its tensor, if that fits, and lists what is left over.
    pub(super) fn match_weights(&self, params: &Params, paths: &Paths) -> Result<Matches, Error> {
        let tensors = self.remapped(|name| self.naming.remap(name))?;
        let mut matches = Matches::default();
        let mut used = HashSet::new();
        for (index, entry) in params.entries.iter().enumerate() {
            let mut found = Vec::new();
            for path in entry.names().map(|name| &paths[name]) {
                if let Some(key) = self.key_of(path, &tensors) {
                    found.push(self.adapted(tensors[&key], path, entry));
                    // Burn's records list a mask, but a load leaves what is frozen as it is.
                    used.insert(format!("{key}.{MASK_NAME}"));
                    used.insert(key);
                }
            }
            self.pair(index, entry, found, &mut matches)?;
        }
        matches.mismatches.unexpected = self.unexpected(tensors, &used);
        Ok(matches)
    }

    /// Adds an entry to the pairs if the tensors under its names fit it, and otherwise to the mismatches.
    pub(super) fn pair(
        &self,
        index: usize,
        entry: &Entry,
        mut found: Vec<Stored>,
        matches: &mut Matches,
    ) -> Result<(), Error> {
        let name = entry.name().to_owned();
        if found.is_empty() {
            matches.mismatches.missing.push(name);
        } else if let Some(how) = self.misfit(entry, &found)? {
            matches.mismatches.misshapen.push((name, how));
        } else {
            matches.pairs.push((index, found.remove(0)));
        }
        Ok(())
    }

    pub(super) fn unexpected(&self, tensors: Remapped<'_>, used: &HashSet<String>) -> Vec<String> {
        let unused = tensors.into_keys().filter(|key| !used.contains(key));
        unused.filter(|key| !self.is_ignored(key)).collect()
    }

    pub(super) fn is_ignored(&self, key: &str) -> bool {
        self.ignored.iter().any(|pattern| pattern.is_match(key))
    }

    pub(super) fn remapped(&self, remap: impl Fn(&str) -> String) -> Result<Remapped<'_>, Error> {
        let mut tensors = Remapped::new();
        for tensor in &self.content.tensors {
            let key = remap(&tensor.name);
            if let Some(other) = tensors.insert(key.clone(), tensor) {
                return Err(self.error(format!(
                    "`{}` and `{}` are both remapped to `{key}`",
                    other.name, tensor.name
                )));
            }
        }
        Ok(tensors)
    }

    pub(super) fn key_of(&self, path: &FieldPath, tensors: &Remapped<'_>) -> Option<String> {
        let other = self.naming.other_name(path, &*self.adapter);
        let mut keys = [self.naming.name(path)].into_iter().chain(other);
        keys.find(|key| tensors.contains_key(key))
    }

    /// Returns a field's tensor as the adapter converts it.
    fn adapted(&self, tensor: &Stored, path: &FieldPath, entry: &Entry) -> Stored {
        let mut renamed = tensor.clone();
        renamed.name = self.naming.name(path);
        if renamed.shape.is_empty() {
            // Burn has no tensors of rank 0.
            renamed.shape = [1].into();
        }
        let adapted = self.adapter.adapt(renamed, path.context());
        if self.needs_no_transpose(tensor, path, entry) && self.transposes(path) {
            return PyTorchToBurnAdapter.adapt(adapted, path.context());
        }
        adapted
    }

    /// Whether the adapter transposes this field, if it is a matrix.
    pub(super) fn transposes(&self, path: &FieldPath) -> bool {
        let probe = TensorData::from([[0.0f32; 3]; 2]);
        let probe = bridge::from_data(probe, self.naming.name(path), None);
        self.adapter.adapt(probe, path.context()).shape.as_slice() == [3, 2]
    }

    /// Whether this is PyTorch's weight for a layer with `LinearLayout::Col`, which takes it as it is.
    /// Burn's adapters know no layouts, so a file that `burn-store` wrote has it the other way round.
    pub(super) fn needs_no_transpose(
        &self,
        tensor: &Stored,
        path: &FieldPath,
        entry: &Entry,
    ) -> bool {
        if !has_column_layout(path, entry) {
            return false;
        }
        let saved = entry.saved_shape();
        let fits = tensor.shape.as_slice() == saved;
        let fits_transposed = tensor.shape.iter().rev().eq(&saved);
        if fits == fits_transposed {
            return !self.content.is_from_burn;
        }
        fits
    }

    /// Says how the tensors under an entry's names fail to fit it. It reads only those that it must.
    fn misfit(&self, entry: &Entry, found: &[Stored]) -> Result<Option<String>, Error> {
        let shape = entry.saved_shape();
        let own = entry.load_dtype();
        AnyTensor::check_dtype(own, &entry.device()).map_err(|error| entry.error(error))?;
        let differs = |stored: &dyn Debug, own: &dyn Debug| {
            Ok(Some(format!(
                "{stored:?} in the files, {own:?} in the module"
            )))
        };
        for tensor in found {
            if tensor.shape.as_slice() != shape {
                return differs(&tensor.shape.as_slice(), &shape);
            }
            if !is_same_kind(tensor.dtype, own) {
                return differs(&tensor.dtype, &own);
            }
        }
        if found.len() == 1 && is_widening(found[0].dtype, own) {
            return Ok(None);
        }
        let read = |tensor| Ok::<_, Error>(self.read(tensor, entry)?.convert_dtype(own));
        let first = read(&found[0])?;
        for other in &found[1..] {
            if read(other)?.as_bytes() != first.as_bytes() {
                return Ok(Some(format!(
                    "tied to `{}` in the module, but different in the files: see `untie`",
                    other.name
                )));
            }
        }
        Ok(None)
    }

    /// Reads a tensor's values in the entry's dtype, or in a narrower one if the entry is to be packed.
    pub(super) fn read(&self, tensor: &Stored, entry: &Entry) -> Result<TensorData, Error> {
        let data = self.read_as_stored(tensor)?;
        match entry.load_dtype() {
            own if is_widening(tensor.dtype, own) && entry.storage().is_some() => Ok(data),
            own if is_widening(tensor.dtype, own) || own.is_bool() => Ok(data.convert_dtype(own)),
            own => checked_data(data, &tensor.shape, own).map_err(|problem| entry.error(problem)),
        }
    }

    pub(super) fn read_as_stored(&self, tensor: &Stored) -> Result<TensorData, Error> {
        bridge::to_data(tensor).map_err(|error| {
            let failure = self.content.failure.lock().take();
            failure.unwrap_or_else(|| self.error(format!("`{}`: {error}", tensor.name)))
        })
    }
}

/// Whether it is the weight of a linear layer that Burn's records have as `[outputs, inputs]`.
pub(super) fn has_column_layout(path: &FieldPath, entry: &Entry) -> bool {
    path.is_linear_weight() && entry.fields[0].param.has_save_mapper()
}

fn is_same_kind(stored: DType, own: DType) -> bool {
    match own {
        // safetensors has a GPU's booleans as the integers that hold them.
        DType::Bool(_) => matches!(stored, DType::Bool(_) | DType::U8 | DType::U32),
        _ if own.is_float() => stored.is_float(),
        _ => stored.is_int() || stored.is_uint(),
    }
}

/// Whether every value is sure to fit.
fn is_widening(stored: DType, own: DType) -> bool {
    stored == own || stored.is_float() && own.size() > stored.size()
}
