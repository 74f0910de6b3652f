//! Other programs' weights into any module, one tensor at a time.

mod files;
mod matching;

use std::{
    fmt,
    path::{Path, PathBuf},
};

use burn::{
    module::Module,
    store::{IdentityAdapter, KeyRemapper, ModuleAdapter},
};
use burn_pack::Tensor as Stored;

use crate::{Error, Mismatches, params::Params};

/// The weights in safetensors files or in one of Burn's records, to be loaded straight into shards.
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
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct WeightFiles {
    path: PathBuf,
    /// Each is read only when its data is asked for.
    tensors: Vec<Stored>,
    failure: files::ReadFailure,
    remapper: KeyRemapper,
    adapter: Box<dyn ModuleAdapter>,
    skips_enum_variants: bool,
}

impl WeightFiles {
    /// Opens a safetensors file, an index of several, a folder with `model.safetensors` or
    /// `model.safetensors.index.json`, or a burnpack file such as Burn's `save_file` writes. It reads
    /// only their headers.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let failure = files::ReadFailure::default();
        Ok(Self {
            path: path.as_ref().to_owned(),
            tensors: files::open(path.as_ref(), &failure)?,
            failure,
            remapper: KeyRemapper::new(),
            adapter: Box::new(IdentityAdapter),
            skips_enum_variants: false,
        })
    }

    /// Replaces each match of a regular expression in the tensors' names, after any earlier
    /// remapping. `to` may refer to the pattern's groups as `$1`.
    pub fn with_key_remapping(mut self, pattern: &str, to: &str) -> Result<Self, Error> {
        let invalid = |error| Error::invalid(format!("cannot remap `{pattern}`: {error}"));
        self.remapper = self.remapper.add_pattern(pattern, to).map_err(invalid)?;
        Ok(self)
    }

    /// Converts each tensor on its way into its layer. `PyTorchToBurnAdapter` transposes the weights of
    /// linear layers, and finds a norm's `gamma` and `beta` under `weight` and `bias`.
    #[must_use]
    pub fn with_from_adapter(mut self, adapter: impl ModuleAdapter + 'static) -> Self {
        self.adapter = Box::new(adapter);
        self
    }

    /// Says whether the files' names lack the variants of the module's enums, as PyTorch's do.
    #[must_use]
    pub fn skip_enum_variants(mut self, skip: bool) -> Self {
        self.skips_enum_variants = skip;
        self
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

    fn load_module<M: Module>(&self, module: &mut M, partial: bool) -> Result<Mismatches, Error> {
        let paths = matching::paths(module);
        Params::edit(module, |params| {
            let (pairs, mismatches) = self.match_up(params, &paths)?;
            if !mismatches.is_empty() && (!partial || pairs.is_empty()) {
                return Err(Error::Mismatch(mismatches));
            }
            for (index, tensor) in pairs {
                let entry = &mut params.entries[index];
                let data = self.read(&tensor, entry)?;
                entry.load_saved(data, None).map_err(|e| entry.error(e))?;
            }
            Ok(mismatches)
        })
    }

    fn error(&self, problem: impl fmt::Display) -> Error {
        Error::Checkpoint(format!("{}: {problem}", self.path.display()))
    }
}

impl fmt::Debug for WeightFiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WeightFiles")
            .field("path", &self.path)
            .field("tensors", &self.tensors.len())
            .finish_non_exhaustive()
    }
}
