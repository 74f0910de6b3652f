//! A module under PyTorch's names and in its layouts.

use std::collections::{HashMap, HashSet};

use burn::{module::Module, store::PyTorchToBurnAdapter};
use burn_shard_format::ExportLayout;

use super::{
    WeightFiles,
    extras::{Extra, Used},
    matching::{Remapped, has_column_layout},
    names::{FieldPath, Naming, paths},
};
use crate::{
    Error, Export,
    params::{Entry, ParamSlot, Params},
};

/// The way back to PyTorch: a module's state dict, or its LoRA adapter alone.
///
/// It undoes what [`WeightFiles`] does with `PyTorchToBurnAdapter`. The weight of a `Linear` becomes
/// `[outputs, inputs]`, a norm's `gamma` and `beta` become `weight` and `bias`, and a `PRelu`'s `alpha`
/// becomes `weight`.
///
/// ```
/// # use burn::{nn::LinearConfig, prelude::*};
/// # let mesh = burn_shard::Mesh::cpu(3)?;
/// # let model = mesh.shard(LinearConfig::new(8, 5).init(&mesh.device().autodiff()))?;
/// # let temporary = tempfile::tempdir()?;
/// # let folder = temporary.path();
/// use burn::store::PyTorchToBurnAdapter;
/// use burn_shard::{Checkpoint, Checkpoints, Consolidation, PyTorchExport, Snapshot, WeightFiles};
///
/// let pytorch = PyTorchExport::new().with_key_remapping("^", "fc.")?.skip_enum_variants(true);
/// let snapshot = Snapshot::of(&model)?.with_export(pytorch.state_dict(&model)?)?;
/// let saved = Checkpoints::new(folder.join("run")).write(100, snapshot)?;
/// // It has `fc.weight`, with the shape [5, 8], and `fc.bias`.
/// Checkpoint::open(saved)?.consolidate(folder.join("pytorch"), Consolidation::new())?;
///
/// // For a model that came from PyTorch, its files know the names.
/// let files = WeightFiles::open(folder.join("pytorch"))?
///     .with_key_remapping(r"^fc\.", "")?
///     .with_from_adapter(PyTorchToBurnAdapter);
/// let export = PyTorchExport::like(&files).state_dict(&model)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct PyTorchExport {
    naming: Naming,
    files: Option<WeightFiles>,
}

impl PyTorchExport {
    /// Names each parameter by its path in the module.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives each parameter the name and the layout that it has in these files, so that their remappings
    /// need no inverse. One that they lack, such as a new head, is named by its path.
    ///
    /// An export fails if the files have a `ModuleAdapter` other than `PyTorchToBurnAdapter`, since its
    /// inverse is unknown.
    pub fn like(files: &WeightFiles) -> Self {
        let export = Self {
            naming: Naming::default(),
            files: Some(files.clone()),
        };
        export.skip_enum_variants(files.naming.skips_enum_variants)
    }

    /// Replaces each match of a regular expression in names such as `norm.weight`, after any earlier
    /// remapping. `to` may refer to the pattern's groups as `$1`.
    pub fn with_key_remapping(mut self, pattern: &str, to: &str) -> Result<Self, Error> {
        self.naming.add_remapping(pattern, to)?;
        Ok(self)
    }

    /// Says whether to leave the variants of the module's enums out of the names.
    #[must_use]
    pub fn skip_enum_variants(mut self, skip: bool) -> Self {
        self.naming.skips_enum_variants = skip;
        self
    }

    /// Returns the export for [`Snapshot::with_export`](crate::Snapshot::with_export) that consolidates
    /// into the module's state dict, with its LoRA adapters merged. It holds no values of the module, so
    /// one serves every step.
    ///
    /// After [`like`](Self::like), the files' [ignored extras](WeightFiles::with_ignored_extras) are
    /// read now, and copied into each checkpoint. One that the files have with the values of a weight
    /// is taken to be tied to it, and follows that weight instead.
    ///
    /// # Errors
    ///
    /// If two parameters get one name, if a tied weight has an adapter, or if it is unclear whether an
    /// extra is tied.
    pub fn state_dict<M: Module>(&self, module: &M) -> Result<Export, Error> {
        let params = Params::of(module)?;
        let paths = paths(module);
        let mut namer = self.namer()?;
        let factors = factor_names(&params)?;
        let mut export = Export::new();
        let mut used = Vec::new();
        for entry in &params.entries {
            if factors.contains(entry.name()) {
                continue;
            }
            // Files may have a tied weight under only some of its names.
            let is_in_files = |name: &&str| namer.key_of(&paths[*name]).is_some();
            let mut names: Vec<_> = entry.names().filter(is_in_files).collect();
            if names.is_empty() {
                names = entry.names().collect();
            }
            for param in names {
                let path = &paths[param];
                let name = namer.claim(param, path)?;
                let layout = namer.layout(path, entry);
                export.add_in_layout(&name, param, layout);
                if let Some(key) = namer.key_of(path) {
                    let tensor = namer.tensors[&key];
                    used.push(Used {
                        tensor,
                        entry,
                        param,
                        layout,
                    });
                }
            }
        }
        if let Some(files) = &self.files {
            // One that a parameter uses is no extra, and has its name taken by now.
            let extras = namer.tensors.iter().filter_map(|(key, tensor)| {
                let name = self.naming.remap(&tensor.name);
                let is_extra = files.is_ignored(key) && !namer.owners.contains_key(&name);
                is_extra.then_some(Extra { name, tensor })
            });
            files.add_extras(extras.collect(), &used, &mut export)?;
        }
        Ok(export)
    }

    pub(super) fn namer(&self) -> Result<Namer<'_>, Error> {
        let tensors = match &self.files {
            Some(files) if !files.is_invertible => {
                return Err(files.error(
                    "an export can undo `PyTorchToBurnAdapter`, but no other adapter: use \
                     `PyTorchExport::new`",
                ));
            }
            Some(files) => files.remapped(|name| files.naming.remap(name))?,
            None => Remapped::new(),
        };
        Ok(Namer {
            export: self,
            tensors,
            owners: HashMap::new(),
        })
    }
}

/// Returns the names of the LoRA factors, once it has checked that each adapter can be merged.
fn factor_names(params: &Params) -> Result<HashSet<String>, Error> {
    let mut names = HashSet::new();
    for (entry, field) in params.fields() {
        match &field.slot {
            ParamSlot::Lora if entry.fields.len() > 1 => {
                return Err(entry.error(
                    "it is tied, so an adapter on it cannot be merged: save the adapter alone, or \
                     `untie` it",
                ));
            }
            ParamSlot::Lora => {
                names.extend(["a", "b"].map(|own| format!("{}.lora.{own}", field.name)))
            }
            ParamSlot::Other(kind) => {
                return Err(entry.error(format!(
                    "PyTorch has no name for its reparameterization `{kind}`: call `materialize` first"
                )));
            }
            _ => {}
        }
    }
    Ok(names)
}

/// Gives out PyTorch's names, each once.
pub(super) struct Namer<'a> {
    export: &'a PyTorchExport,
    /// Empty without files.
    tensors: Remapped<'a>,
    /// The parameter that has each name.
    owners: HashMap<String, String>,
}

impl Namer<'_> {
    pub fn claim(&mut self, param: &str, path: &FieldPath) -> Result<String, Error> {
        let naming = &self.export.naming;
        let name = match self.key_of(path) {
            Some(key) => self.tensors[&key].name.clone(),
            None => naming
                .other_name(path, &PyTorchToBurnAdapter)
                .unwrap_or_else(|| naming.name(path)),
        };
        let name = naming.remap(&name);
        match self.owners.insert(name.clone(), param.to_owned()) {
            Some(other) => Err(Error::param(
                param,
                format!("it and `{other}` would both be `{name}` in PyTorch"),
            )),
            None => Ok(name),
        }
    }

    fn key_of(&self, path: &FieldPath) -> Option<String> {
        self.export.files.as_ref()?.key_of(path, &self.tensors)
    }

    fn layout(&self, path: &FieldPath, entry: &Entry) -> ExportLayout {
        let tensor = self.key_of(path).map(|key| self.tensors[&key]);
        if tensor.is_some_and(|own| own.shape.is_empty()) && entry.saved_shape() == [1] {
            return ExportLayout::Scalar;
        }
        let is_transposed = || match self.export.files.as_ref().zip(tensor) {
            Some((files, tensor)) => {
                files.transposes(path) && !files.needs_no_transpose(tensor, path, entry)
            }
            None => !has_column_layout(path, entry),
        };
        match path.is_linear_weight() && entry.shape.len() == 2 && is_transposed() {
            true => ExportLayout::Transposed,
            false => ExportLayout::Same,
        }
    }
}
