//! Other programs' weights into any module, one tensor at a time, and back to PyTorch.

mod adapter;
mod export;
mod extras;
mod files;
mod matching;
mod names;
mod pickle;

use std::{
    any::{Any, TypeId},
    fmt,
    path::{Path, PathBuf},
};

use burn::{
    module::Module,
    store::{IdentityAdapter, ModuleAdapter, PyTorchToBurnAdapter},
};
use regex::Regex;

pub use export::PyTorchExport;

use crate::{
    Error, Mismatches,
    params::{Params, lora_scales},
};
use matching::Matches;
use names::Naming;

/// The weights in safetensors files, PyTorch's files or Burn's records, to be loaded straight into shards.
///
/// The host holds one tensor at a time, and each member of a mesh keeps only its slice of it. A lazy
/// module is never initialised. Renaming and transposing work as in `burn-store`.
///
/// ```
/// use burn::{nn::LinearConfig, prelude::*, store::PyTorchToBurnAdapter};
/// use burn_shard::{Mesh, WeightFiles};
/// # use burn::store::{BurnToPyTorchAdapter, ModuleSnapshot, SafetensorsStore};
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("model.safetensors");
/// # let store = SafetensorsStore::from_file(&path).with_key_remapping("^", "head.");
/// # LinearConfig::new(8, 5).init(&Device::flex()).save_into(&mut store.with_to_adapter(BurnToPyTorchAdapter))?;
///
/// let mesh = Mesh::cpu(3)?;
/// let mut layer = LinearConfig::new(8, 5).init(&mesh.device().autodiff());
/// // PyTorch saved `head.weight` with the shape [5, 8], and `head.bias`.
/// let files = WeightFiles::open(&path)?
///     .with_key_remapping(r"^head\.", "")?
///     .with_from_adapter(PyTorchToBurnAdapter)
///     .skip_enum_variants(true);
/// files.load(&mut layer)?;
///
/// let mut without_bias = LinearConfig::new(8, 5).with_bias(false).init(&mesh.device());
/// assert_eq!(files.load_partial(&mut without_bias)?.unexpected, ["bias"]);
/// files.with_ignored_extras("^bias$")?.load(&mut without_bias)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct WeightFiles {
    path: PathBuf,
    content: files::Content,
    naming: Naming,
    adapter: Box<dyn ModuleAdapter>,
    /// Whether the adapter is known to do no more than rename and transpose.
    is_invertible: bool,
    ignored: Vec<Regex>,
}

impl WeightFiles {
    /// Opens a safetensors file, a file of `torch.save`, an index of several of either, a burnpack file
    /// such as Burn's `save_file` writes, or a folder of transformers, diffusers or PEFT. It reads only
    /// their headers.
    ///
    /// A state dict under a key such as `state_dict` or `model` is found, if the file has only one.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::new(path.as_ref(), None)
    }

    /// Opens the state dict that a file of `torch.save` has under this key. Nested keys are joined with
    /// dots, and the empty key stands for the whole file.
    ///
    /// ```no_run
    /// // From `torch.save({"model": model.state_dict(), "ema": ema.state_dict()}, "last.pt")`.
    /// let files = burn_shard::WeightFiles::open_at("last.pt", "ema")?;
    /// # Ok::<(), burn_shard::Error>(())
    /// ```
    pub fn open_at(path: impl AsRef<Path>, key: &str) -> Result<Self, Error> {
        Self::new(path.as_ref(), Some(key))
    }

    fn new(path: &Path, key: Option<&str>) -> Result<Self, Error> {
        let path = files::find(path)?;
        Ok(Self {
            content: files::open(&path, key)?,
            path,
            naming: Naming::default(),
            adapter: Box::new(IdentityAdapter),
            is_invertible: true,
            ignored: Vec::new(),
        })
    }

    /// Replaces each match of a regular expression in the tensors' names, after any earlier
    /// remapping. `to` may refer to the pattern's groups as `$1`.
    pub fn with_key_remapping(mut self, pattern: &str, to: &str) -> Result<Self, Error> {
        self.naming.add_remapping(pattern, to)?;
        Ok(self)
    }

    /// Converts each tensor on its way into its layer. `PyTorchToBurnAdapter` transposes the weights of
    /// linear layers. It finds a norm's `gamma` and `beta` under `weight` and `bias`, and a `PRelu`'s
    /// `alpha` under `weight`.
    #[must_use]
    pub fn with_from_adapter(mut self, adapter: impl ModuleAdapter + 'static) -> Self {
        let invertible = [
            TypeId::of::<IdentityAdapter>(),
            TypeId::of::<PyTorchToBurnAdapter>(),
        ];
        self.is_invertible = invertible.contains(&adapter.type_id());
        self.adapter = Box::new(adapter);
        self
    }

    /// Says whether the files' names lack the variants of the module's enums, as PyTorch's do.
    #[must_use]
    pub fn skip_enum_variants(mut self, skip: bool) -> Self {
        self.naming.skips_enum_variants = skip;
        self
    }

    /// Lets the files have tensors that no parameter uses, if their remapped names match a regular
    /// expression, such as `num_batches_tracked$`. A parameter without a tensor is still an error.
    pub fn with_ignored_extras(mut self, pattern: &str) -> Result<Self, Error> {
        let invalid = |error| Error::invalid(format!("cannot ignore `{pattern}`: {error}"));
        self.ignored.push(Regex::new(pattern).map_err(invalid)?);
        Ok(self)
    }

    /// Loads every weight and buffer, in the dtype that the module has or would initialise it with. The
    /// module keeps its ids, its ties, its policies and what is frozen. A tied weight needs a tensor
    /// under only one of its names.
    ///
    /// # Errors
    ///
    /// [`Error::Mismatch`] lists the tensors that are missing, unused or of the wrong shape. That, and
    /// any value that its parameter cannot hold, is found before the module changes. Only a disk or a
    /// device that fails can leave it partly loaded.
    pub fn load<M: Module>(&self, module: &mut M) -> Result<(), Error> {
        self.load_module(module, false).map(drop)
    }

    /// Loads what fits, and returns what did not. It is an error if nothing fits.
    pub fn load_partial<M: Module>(&self, module: &mut M) -> Result<Mismatches, Error> {
        self.load_module(module, true)
    }

    /// Loads the LoRA adapter in a file of PEFT or diffusers into the factors that `apply_lora` has added.
    /// Remappings see the names without `base_model.model.` or diffusers' prefix, so those of the base
    /// model serve here too. [`PyTorchExport::save_peft_adapter`] has an example.
    ///
    /// # Errors
    ///
    /// If the module's adapters differ from the files' in their layers, ranks or scales, or if the files
    /// have a variant such as DoRA. The module is unchanged then.
    pub fn load_adapter<M: Module>(&self, module: &mut M) -> Result<(), Error> {
        let paths = names::paths(module);
        let scales = lora_scales(module, &Params::of_fields(module));
        Params::edit(module, |params| {
            let matches = self.match_factors(params, &paths, &scales)?;
            self.load_matches(params, matches, false).map(drop)
        })
    }

    fn load_module<M: Module>(&self, module: &mut M, partial: bool) -> Result<Mismatches, Error> {
        let paths = names::paths(module);
        Params::edit(module, |params| {
            let mut matches = self.match_weights(params, &paths)?;
            matches.mismatches.can_ignore_extras = !partial;
            self.load_matches(params, matches, partial)
        })
    }

    fn load_matches(
        &self,
        params: &mut Params,
        Matches { pairs, mismatches }: Matches,
        partial: bool,
    ) -> Result<Mismatches, Error> {
        if !mismatches.is_empty() && (!partial || pairs.is_empty()) {
            return Err(Error::Mismatch(mismatches));
        }
        for path in &self.content.pickles {
            pickle::verify(path)?;
        }
        for (index, tensor) in pairs {
            let entry = &mut params.entries[index];
            let data = self.read(&tensor, entry)?;
            entry.load_saved(data, None).map_err(|e| entry.error(e))?;
        }
        Ok(mismatches)
    }

    fn error(&self, problem: impl fmt::Display) -> Error {
        files::in_file(&self.path, problem)
    }
}

impl fmt::Debug for WeightFiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WeightFiles")
            .field("path", &self.path)
            .field("tensors", &self.content.tensors.len())
            .finish_non_exhaustive()
    }
}
