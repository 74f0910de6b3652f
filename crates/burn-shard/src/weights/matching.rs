//! Which tensor of the files is which parameter of a module, and whether it fits.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fmt::Debug,
};

use burn::{
    module::{Module, ModuleVisitor},
    store::{ModuleContext, bridge},
    tensor::{DType, TensorData},
};
use burn_pack::Tensor as Stored;

use super::WeightFiles;
use crate::{
    Error, Mismatches,
    compat::modules::is_enum,
    params::{Entry, MASK_NAME, Params, checked_data},
    tensor::AnyTensor,
};

/// The way to a field: the name of each step, and the type that has it.
#[derive(Clone, Default)]
pub(super) struct FieldPath {
    names: Vec<String>,
    containers: Vec<String>,
}

/// Returns the path of each field by its name. Adapters go by the types, which a name does not show.
pub(super) fn paths<M: Module>(module: &M) -> HashMap<String, FieldPath> {
    #[derive(Default)]
    struct PathCollector {
        here: FieldPath,
        all: HashMap<String, FieldPath>,
    }
    impl ModuleVisitor for PathCollector {
        fn enter_module(&mut self, name: &str, container: &str) {
            self.here.names.push(name.to_owned());
            self.here.containers.push(container.to_owned());
            let name = self.here.names.join(".");
            self.all.insert(name, self.here.clone());
        }

        fn exit_module(&mut self, _name: &str, _container: &str) {
            self.here.names.pop();
            self.here.containers.pop();
        }
    }
    let mut collector = PathCollector::default();
    // The module may itself be a parameter.
    collector.all.insert(String::new(), FieldPath::default());
    module.visit(&mut collector);
    collector.all
}

impl WeightFiles {
    /// Pairs each entry with its tensor, if that fits, and lists what is left over.
    pub(super) fn match_up(
        &self,
        params: &Params,
        paths: &HashMap<String, FieldPath>,
    ) -> Result<(Vec<(usize, Stored)>, Mismatches), Error> {
        let tensors = self.remapped()?;
        let mut pairs = Vec::new();
        let mut mismatches = Mismatches::default();
        let mut used = HashSet::new();
        for (index, entry) in params.entries.iter().enumerate() {
            let mut found = Vec::new();
            for name in entry.names() {
                if let Some((key, tensor)) = self.find(&tensors, &paths[name]) {
                    // Burn's records list a mask, but a load leaves what is frozen as it is.
                    used.insert(format!("{key}.{MASK_NAME}"));
                    used.insert(key);
                    found.push(tensor);
                }
            }
            let name = entry.name().to_owned();
            if found.is_empty() {
                mismatches.missing.push(name);
            } else if let Some(how) = self.misfit(entry, &found)? {
                mismatches.misshapen.push((name, how));
            } else {
                pairs.push((index, found.remove(0)));
            }
        }
        let unused = tensors.into_keys().filter(|key| !used.contains(key));
        mismatches.unexpected = unused.collect();
        Ok((pairs, mismatches))
    }

    fn remapped(&self) -> Result<BTreeMap<String, Stored>, Error> {
        let (tensors, renamings) = self.remapper.remap(self.tensors.clone());
        let mut sources = HashMap::new();
        for (new, old) in &renamings {
            if let Some(other) = sources.insert(new, old) {
                let problem = format!("`{other}` and `{old}` are both remapped to `{new}`");
                return Err(self.error(problem));
            }
        }
        let by_name = tensors.into_iter().map(|own| (own.name.clone(), own));
        Ok(by_name.collect())
    }

    /// Returns a field's name in the files, and its tensor as the adapter converts it.
    fn find(
        &self,
        tensors: &BTreeMap<String, Stored>,
        path: &FieldPath,
    ) -> Option<(String, Stored)> {
        let steps = path.names.iter().zip(&path.containers);
        let steps = steps.filter(|(_, kind)| !(self.skips_enum_variants && is_enum(kind)));
        let mut names: Vec<_> = steps.map(|(name, _)| name.clone()).collect();
        let name = names.join(".");
        let context = ModuleContext::new(&path.containers);
        if !tensors.contains_key(&name) {
            let last = names.last_mut()?;
            let module = context.module_type()?;
            *last = self.adapter.get_alternative_param_name(last, module)?;
        }
        let key = names.join(".");
        let mut tensor = tensors.get(&key)?.clone();
        tensor.name = name;
        Some((key, self.adapter.adapt(tensor, context)))
    }

    /// Says how the tensors under an entry's names fail to fit it. It reads only those that it must.
    fn misfit(&self, entry: &Entry, found: &[Stored]) -> Result<Option<String>, Error> {
        let shape = entry.saved_shape();
        let own = entry.wide_dtype();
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
        let first = self.read(&found[0], entry)?;
        for other in &found[1..] {
            if self.read(other, entry)?.as_bytes() != first.as_bytes() {
                return Ok(Some(format!(
                    "tied to `{}` in the module, but different in the files: see `untie`",
                    other.name
                )));
            }
        }
        Ok(None)
    }

    /// Reads a tensor's values in the entry's dtype.
    pub(super) fn read(&self, tensor: &Stored, entry: &Entry) -> Result<TensorData, Error> {
        let data = bridge::to_data(tensor).map_err(|error| {
            let failure = self.failure.lock().take();
            failure.unwrap_or_else(|| self.error(format!("`{}`: {error}", tensor.name)))
        })?;
        match entry.wide_dtype() {
            own if is_widening(tensor.dtype, own) || own.is_bool() => Ok(data.convert_dtype(own)),
            own => checked_data(data, &tensor.shape, own).map_err(|problem| entry.error(problem)),
        }
    }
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
