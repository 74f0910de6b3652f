use std::{collections::HashMap, path::Path};

use burn::{
    module::Module,
    tensor::{DType, TensorData},
};
use burn_shard_backend::{Generator, Source, zeroed};
use burn_shard_format::{Consolidation, Manifest, ParamRecord, RandomRecord, TensorRecord};
use serde::de::DeserializeOwned;

use super::{
    convert::{loaded_data, loaded_dtype},
    flags::{adopt_flags, check_flags},
    matching::{Resumed, check_scale, check_storage, match_up},
};
use crate::{
    Error, Mismatches, Optimizer, Storage,
    params::{Entry, EntryKind, Params, Rounding, checked_data, lora_scales},
    tensor::{AnyTensor, site::MeshGenerator},
};

/// One saved step, which loads on any mesh or plain device.
///
/// A load checks every name, shape and byte first, so one that fails leaves the module and the
/// optimizer as they were. Then it brings in one tensor at a time, and a lazy module is never
/// initialised. The module keeps its own ids, devices and policies.
///
/// ```
/// # use burn::{nn::LinearConfig, prelude::*};
/// # let mesh = burn_shard::Mesh::cpu(3)?;
/// # let device = mesh.device().autodiff();
/// # let mut model = mesh.shard(LinearConfig::new(8, 5).init(&device))?;
/// # let run = tempfile::tempdir()?;
/// use burn_shard::{AdamWConfig, Checkpoint, Consolidation, FrozenSet};
/// # let mut optimizer = AdamWConfig::new().init();
/// # let snapshot = burn_shard::Snapshot::of(&model)?.with_optimizer(&optimizer)?.with_state(&1250)?;
/// # burn_shard::Checkpoints::new(run.path()).write(100, snapshot)?;
///
/// let checkpoint = Checkpoint::open(run.path())?.with_frozen_set(FrozenSet::AsSaved);
/// checkpoint.verify()?;
/// assert!(checkpoint.clone().salvage().1.is_none());
/// println!("step {} in {}, with {} parts", checkpoint.step(), checkpoint.folder().display(), checkpoint.parts().count());
///
/// checkpoint.load(&mut model, &mut optimizer)?;
/// let rows_seen: usize = checkpoint.state()?;
/// // Or only the weights, or only those that fit:
/// checkpoint.load_weights(&mut model)?;
/// assert!(checkpoint.load_partial(&mut model, None)?.is_empty());
///
/// checkpoint.consolidate(run.path().join("fp32"), Consolidation::new())?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub(super) files: burn_shard_format::Checkpoint,
    frozen: Option<FrozenSet>,
    is_verified: bool,
}

/// What is frozen after a load. [`Checkpoint`] has an example.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FrozenSet {
    /// The weights, elements and layers that were frozen when the checkpoint was saved.
    AsSaved,
    /// Those that are frozen in the module now.
    AsInModule,
}

/// Wraps a checkpoint whose bytes the caller has checked.
pub(super) fn verified(files: burn_shard_format::Checkpoint) -> Checkpoint {
    Checkpoint {
        files,
        frozen: None,
        is_verified: true,
    }
}

impl Checkpoint {
    /// Opens a `step-N` folder, or the latest in a folder of them. It reads only the manifest.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Ok(Self {
            is_verified: false,
            ..verified(burn_shard_format::Checkpoint::open(path)?)
        })
    }

    /// The number that it was saved under.
    pub fn step(&self) -> u64 {
        self.manifest().step
    }

    /// Its `step-N` folder.
    pub fn folder(&self) -> &Path {
        self.files.folder()
    }

    /// The names of its [parts](crate::Snapshot::with_part), in alphabetical order.
    pub fn parts(&self) -> impl Iterator<Item = &str> {
        self.manifest().parts.keys().map(String::as_str)
    }

    /// One part, as a checkpoint of its own that loads or consolidates without reading the others.
    /// [`Snapshot`](crate::Snapshot) has an example.
    pub fn part(&self, name: &str) -> Result<Self, Error> {
        let files = self.files.part(name)?;
        Ok(Self { files, ..*self })
    }

    /// The caller's state, from [`Snapshot::with_state`](crate::Snapshot::with_state).
    pub fn state<T: DeserializeOwned>(&self) -> Result<T, Error> {
        T::deserialize(&self.manifest().state)
            .map_err(|error| self.error(format!("has no such state: {error}")))
    }

    /// Checks every byte of every file.
    pub fn verify(&self) -> Result<(), Error> {
        Ok(self.files.verify()?)
    }

    /// Checks every byte now, so that no load has to, and returns the first fault if there is one. Damaged
    /// weights are then left out: [`Checkpoint::load_partial`] loads the rest, and lists them as missing.
    pub fn salvage(mut self) -> (Self, Option<Error>) {
        let fault = self.verify().err();
        if fault.is_some() {
            let damaged = self.files.damaged_tensors().into_iter().map(str::to_owned);
            let damaged: Vec<_> = damaged.collect();
            self.files = self.files.without_values(&damaged);
        }
        self.is_verified = fault.is_none();
        (self, fault)
    }

    /// Says what is to be frozen after a load. Without this, a load that resumes an optimizer fails
    /// if the checkpoint and the module differ in that, and any other leaves the module's as it is.
    #[must_use]
    pub fn with_frozen_set(mut self, frozen: FrozenSet) -> Self {
        self.frozen = Some(frozen);
        self
    }

    /// Resumes: loads every weight and buffer, the optimizer's state and the random counters. The
    /// optimizer keeps its own settings.
    pub fn load<M: Module>(&self, module: &mut M, optimizer: &mut Optimizer) -> Result<(), Error> {
        self.load_module(module, Some(optimizer), false).map(drop)
    }

    /// Loads every weight and buffer, and nothing else.
    pub fn load_weights<M: Module>(&self, module: &mut M) -> Result<(), Error> {
        self.load_module(module, None, false).map(drop)
    }

    /// Loads what fits, and returns what did not. It resumes if it is given an optimizer.
    pub fn load_partial<M: Module>(
        &self,
        module: &mut M,
        optimizer: Option<&mut Optimizer>,
    ) -> Result<Mismatches, Error> {
        self.load_module(module, optimizer, true)
    }

    /// Writes the weights and buffers, frozen or not, as plain safetensors in a new folder. It needs
    /// no device, little memory, and does not read the optimizer's state.
    pub fn consolidate(
        &self,
        folder: impl AsRef<Path>,
        options: Consolidation,
    ) -> Result<(), Error> {
        Ok(self.files.consolidate(folder, options)?)
    }

    pub(super) fn manifest(&self) -> &Manifest {
        self.files.manifest()
    }

    pub(super) fn error(&self, problem: String) -> Error {
        self.files.error(problem).into()
    }

    fn load_module<M: Module>(
        &self,
        module: &mut M,
        optimizer: Option<&mut Optimizer>,
        partial: bool,
    ) -> Result<Mismatches, Error> {
        let scales = lora_scales(module, &Params::of_fields(module));
        Params::edit(module, |params| {
            self.load_params(params, &scales, optimizer, partial)
        })
    }

    fn load_params(
        &self,
        params: &mut Params,
        scales: &HashMap<String, f64>,
        optimizer: Option<&mut Optimizer>,
        partial: bool,
    ) -> Result<Mismatches, Error> {
        if self.manifest().params.is_empty() && !params.entries.is_empty() {
            return Err(self.files.lacks("module").into());
        }
        let (pairs, mismatches) = match_up(params, self.manifest());
        if !mismatches.is_empty() && (!partial || pairs.is_empty()) {
            return Err(Error::Mismatch(mismatches));
        }
        let default = optimizer.is_none().then_some(FrozenSet::AsInModule);
        let frozen = self.frozen.or(default);
        // A resume gets back the very weights, also those that were changed after `freeze_as`.
        let rounding = match optimizer {
            Some(_) => Rounding::Never,
            None => Rounding::AsAsked,
        };
        for (index, record) in &pairs {
            check_scale(&params.entries[*index], record, scales)?;
            if optimizer.is_some() {
                check_storage(&params.entries[*index], record)?;
            }
            self.check(&params.entries[*index], record, frozen, rounding)?;
        }
        if frozen.is_none() {
            check_flags(params, self.manifest())?;
        }
        if !self.is_verified {
            let records = pairs.iter().map(|(_, record)| record);
            let keys = records.flat_map(|record| record.value.iter().chain(&record.mask));
            let keys: Vec<_> = keys.map(String::as_str).collect();
            self.files.verify_tensors(&keys)?;
        }
        let adopts = frozen == Some(FrozenSet::AsSaved);
        let mut resumed = Vec::new();
        for &(entry, record) in &pairs {
            let is_frozen_now = params.entries[entry].frozen;
            resumed.push(Resumed {
                entry,
                saved_name: &record.name,
                is_frozen: if adopts { record.frozen } else { is_frozen_now },
            });
        }
        let read_states = |optimizer| self.read_states(optimizer, params, &resumed);
        let states = optimizer.as_deref().map(read_states).transpose()?;

        if adopts {
            adopt_flags(params, &pairs, self.manifest());
        }
        for (index, record) in pairs {
            self.load_entry(&mut params.entries[index], record, adopts, rounding)?;
        }
        if let Some((optimizer, states)) = optimizer.zip(states) {
            optimizer.take_over(states, params);
            let generators = MeshGenerator::of_all(params.entries.iter().map(Entry::device));
            for (generator, saved) in generators.zip(&self.manifest().random) {
                let &RandomRecord { seed, drawn } = saved;
                generator.set(Generator { seed, drawn })?;
            }
        }
        Ok(mismatches)
    }

    fn check(
        &self,
        entry: &Entry,
        record: &ParamRecord,
        frozen: Option<FrozenSet>,
        rounding: Rounding,
    ) -> Result<(), Error> {
        if entry.kind == EntryKind::Discrete && record.value.is_some() {
            self.read_value(entry, record)?;
        }
        if let (Some(storage @ Storage::F16), Rounding::AsAsked, Some(key)) =
            (entry.storage(), rounding, &record.value)
        {
            let fits = storage.check_range(&self.read(key)?);
            fits.map_err(|problem| entry.error(problem))?;
        }
        AnyTensor::check_dtype(self.dtype_for(entry, record), &entry.device())
            .map_err(|e| entry.error(e))?;
        let mask = match &record.mask {
            Some(key) if frozen != Some(FrozenSet::AsInModule) => Some(self.read(key)?),
            _ => None,
        };
        if mask.iter().any(|m| m.shape().as_slice() != entry.shape) {
            return Err(entry.error("its mask in the checkpoint has another shape"));
        }
        let own_mask = entry.mask().filter(|_| frozen.is_none() && !entry.frozen);
        let own_mask = own_mask.map(AnyTensor::download).transpose()?;
        let elements = |mask: Option<TensorData>| Some(Vec::from_iter(mask?.iter::<bool>()));
        match frozen {
            Some(FrozenSet::AsSaved) if mask.is_some() => entry.check_maskable(),
            None if entry.frozen != record.frozen || elements(own_mask) != elements(mask) => Err(entry.error(format!(
                "{} of its elements are frozen in the module, and {} in the checkpoint, or not the same \
                 ones: say which are to be with `Checkpoint::with_frozen_set`",
                entry.frozen_elements(),
                record.frozen_elements,
            ))),
            _ => Ok(()),
        }
    }

    pub(super) fn read(&self, key: &str) -> Result<TensorData, Error> {
        let allocate = |tensor: &TensorRecord| zeroed(&tensor.shape, loaded_dtype(tensor.dtype));
        let (tensor, bytes) = self.files.read_with(key, allocate)?;
        let dtype = loaded_dtype(tensor.dtype);
        Ok(loaded_data(bytes, &tensor.shape, dtype))
    }

    /// Returns where a tensor of floats lies in the files, so that other hosts can read their slices.
    pub(super) fn source(&self, key: &str) -> Option<Source> {
        let tensor = self.manifest().tensors.get(key)?;
        let dtype = Some(loaded_dtype(tensor.dtype)).filter(DType::is_float)?;
        let mut source = Source::new(dtype, tensor.dim);
        for piece in &tensor.pieces {
            let path = self.folder().join(&piece.file);
            source = source.with_slice(piece.start..piece.end, &path, piece.offset);
        }
        Some(source)
    }

    /// Returns the dtype that the entry is to have after the load.
    fn dtype_for(&self, entry: &Entry, record: &ParamRecord) -> DType {
        match record.storage {
            _ if entry.is_initialized() || entry.storage().is_some() => entry.dtype(),
            Some(_) => DType::F32,
            None => loaded_dtype(record.dtype),
        }
    }

    fn read_value(&self, entry: &Entry, record: &ParamRecord) -> Result<TensorData, Error> {
        let key = record.value.as_ref().expect("the record has a value");
        let data = self.read(key)?;
        if entry.storage().is_some() {
            return Ok(data);
        }
        if record.is_quantized() {
            return Err(
                entry.error("it is in four bits in the checkpoint, but is not frozen there")
            );
        }
        match self.dtype_for(entry, record) {
            dtype if dtype.is_float() => Ok(data.convert_dtype(dtype)),
            dtype => {
                checked_data(data, &record.shape, dtype).map_err(|problem| entry.error(problem))
            }
        }
    }

    fn load_entry(
        &self,
        entry: &mut Entry,
        record: &ParamRecord,
        adopts: bool,
        rounding: Rounding,
    ) -> Result<(), Error> {
        if adopts && entry.is_weight() {
            let mask = record.mask.as_ref().map(|key| self.read(key));
            entry.set_mask(mask.transpose()?)?;
            entry.set_frozen(record.frozen);
        }
        if let Some(key) = &record.value {
            entry.load_rounded(self.read_value(entry, record)?, self.source(key), rounding)?;
        }
        Ok(())
    }
}
