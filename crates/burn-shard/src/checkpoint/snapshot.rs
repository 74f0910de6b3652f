use std::{
    collections::{BTreeMap, HashMap},
    mem,
};

use burn::{module::Module, tensor::ExecutionError};
use burn_shard_backend::{Generator, HeldPiece, Pieces};
use burn_shard_format::{
    Draft, Dtype, OptimizerRecord, ParamRecord, Piece, PieceBytes, RandomRecord, StateRecord,
    is_part_name,
};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    claims::Claims,
    convert::{loaded_dtype, saved_dtype, saved_scalar},
    merge::Merge,
};
use crate::{
    Error, Optimizer, Placement,
    params::{Entry, Params, lora_scales},
    tensor::{
        AnyTensor,
        site::{self, MeshGenerator},
    },
};

/// The content of a checkpoint, as it is at one moment.
///
/// It copies nothing: it shares the tensors, and an update that comes before one is written makes
/// its own copy. Only the state of one of Burn's optimizers is copied: to the host, or to where
/// its mesh offloads.
///
/// A snapshot holds at most one module, one optimizer, one scheduler and one state of your own. For
/// more, give it other snapshots as named [parts](Snapshot::with_part), which are all saved together
/// or not at all.
///
/// ```
/// use burn::{lr_scheduler::linear::LinearLrSchedulerConfig, nn::LinearConfig, prelude::*};
/// use burn_shard::{AdamWConfig, Checkpoint, Checkpoints, Snapshot};
///
/// let device = Device::flex().autodiff();
/// let mut actor = LinearConfig::new(9, 5).init(&device);
/// let mut critic = LinearConfig::new(9, 1).init(&device);
/// let mut optimizer = AdamWConfig::new().init();
/// let mut scheduler = LinearLrSchedulerConfig::new(1e-3, 1e-5, 100).init()?;
///
/// let snapshot = Snapshot::new()
///     .with_part("actor", Snapshot::of(&actor)?.with_optimizer(&optimizer)?)?
///     .with_part("critic", Snapshot::of(&critic)?)?
///     .with_scheduler(&scheduler)?
///     .with_state(&[3, 1250])?;
/// # let run = tempfile::tempdir()?;
/// Checkpoints::new(run.path()).write(100, snapshot)?;
///
/// let checkpoint = Checkpoint::open(run.path())?;
/// assert!(checkpoint.parts().eq(["actor", "critic"]));
/// checkpoint.part("actor")?.load(&mut actor, &mut optimizer)?;
/// checkpoint.part("critic")?.load_weights(&mut critic)?;
/// checkpoint.load_scheduler(&mut scheduler)?;
/// let [epoch, row]: [usize; 2] = checkpoint.state()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Default)]
pub struct Snapshot {
    pub(super) draft: Draft,
    parts: BTreeMap<String, Self>,
    /// By the name of the weight.
    pub(super) merges: HashMap<String, Merge>,
    claims: Claims,
}

pub(super) fn value_key(name: &str) -> String {
    format!("param/{name}")
}

/// Returns a parameter's shape, dtype and storage as a checkpoint has them, and the tensor to write.
fn record_of(entry: &Entry) -> Result<(ParamRecord, AnyTensor), Error> {
    // A lazy weight is packed only when it gets its value.
    let held = entry.held();
    let storage = entry.packed().and(entry.saved_storage());
    let value = match storage {
        Some(_) => held,
        None => {
            let value = entry.wide_value().in_context_of(&entry.device());
            entry.fields[0].param.to_saved(value).plain()
        }
    };
    let dtype = saved_dtype(value.dtype()).ok_or_else(|| entry.error("it is quantized"))?;
    let mut record = match storage {
        Some(storage) if storage.is_quantized() => {
            ParamRecord::new(entry.name(), entry.saved_shape(), Dtype::F32)
        }
        _ => ParamRecord::new(entry.name(), value.shape(), dtype),
    };
    record.storage = storage;
    Ok((record, value))
}

impl Snapshot {
    /// Makes an empty snapshot, for a checkpoint whose modules are all in parts.
    pub fn new() -> Self {
        Self::default()
    }

    /// Every weight and buffer, with ties, frozen state, masks, training flags and LoRA adapters, and
    /// the random counter of each mesh.
    pub fn of<M: Module>(module: &M) -> Result<Self, Error> {
        let params = Params::of(module)?;
        Self::of_params(&params, &lora_scales(module, &params))
    }

    fn of_params(params: &Params, scales: &HashMap<String, f64>) -> Result<Self, Error> {
        let mut snapshot = Self {
            merges: Merge::all_in(params),
            ..Self::default()
        };
        let mut changing = Vec::new();
        let mut frozen = Vec::new();
        for entry in &params.entries {
            let (mut record, value) = record_of(entry)?;
            record.aliases = entry.names().skip(1).map(str::to_owned).collect();
            record.buffer = !entry.is_weight();
            record.frozen = entry.frozen;
            record.frozen_elements = entry.frozen_elements() as u64;
            record.lora_scale = entry.names().find_map(|name| scales.get(name).copied());
            record.value = Some(value_key(entry.name()));
            if entry.frozen {
                frozen.push((value_key(entry.name()), value));
            } else {
                changing.push((value_key(entry.name()), value));
                if let Some(mask) = entry.mask() {
                    let key = record.mask.insert(format!("mask/{}", entry.name()));
                    changing.push((key.clone(), mask.clone()));
                }
            }
            snapshot.draft.manifest.params.push(record);
        }
        let flags = params.flags.iter().map(|f| (f.name.clone(), f.is_on()));
        snapshot.draft.manifest.flags = flags.collect();
        let mut placements = snapshot.add("model", changing, false)?;
        placements.extend(snapshot.add("frozen", frozen, true)?);
        for record in &mut snapshot.draft.manifest.params {
            let placement = placements.get(&value_key(&record.name));
            record.placement = placement.map_or("plain".to_owned(), Placement::to_string);
        }
        for generator in MeshGenerator::of_all(params.entries.iter().map(Entry::device)) {
            let Generator { seed, drawn } = generator.get()?;
            let record = RandomRecord { seed, drawn };
            snapshot.draft.manifest.random.push(record);
        }
        Ok(snapshot)
    }

    /// Adds the optimizer's state, also that of weights which are frozen for now.
    pub fn with_optimizer(mut self, optimizer: &Optimizer) -> Result<Self, Error> {
        if self.draft.manifest.optimizer.is_some() {
            return Err(Error::invalid("a snapshot holds one optimizer"));
        }
        let mut tensors = Vec::new();
        let mut saved = OptimizerRecord::default();
        saved.kind = optimizer.rule.kind().to_owned();
        for (name, state) in &optimizer.state {
            let named = state.to_named().map_err(|e| Error::param(name, e))?;
            let record: &mut StateRecord = saved.state.entry(name.clone()).or_default();
            let kind = state.rule.kind();
            record.kind = (kind != saved.kind).then(|| kind.to_owned());
            for (key, value) in named.scalars {
                record.scalars.insert(key, saved_scalar(value));
            }
            for (own_key, tensor) in named.tensors {
                let key = format!("optimizer/{name}/{own_key}");
                record.tensors.insert(own_key, key.clone());
                tensors.push((key, tensor));
            }
        }
        self.add("optimizer", tensors, false)?;
        self.draft.manifest.optimizer = Some(saved);
        Ok(self)
    }

    /// Adds the caller's own state, such as the position in the data, which must survive JSON.
    pub fn with_state<T: Serialize + DeserializeOwned>(mut self, state: &T) -> Result<Self, Error> {
        let invalid = |error| Error::invalid(format!("the state does not survive JSON: {error}"));
        self.draft.manifest.state = serde_json::to_value(state).map_err(invalid)?;
        T::deserialize(&self.draft.manifest.state).map_err(invalid)?;
        Ok(self)
    }

    /// Adds another snapshot under a name, which [`Checkpoint::part`](crate::Checkpoint::part) takes.
    ///
    /// The name becomes part of file names. So it has 1 to 64 ASCII letters, digits, `-` or `_`, and
    /// differs from the others in more than its case. A part cannot have parts of its own.
    pub fn with_part(mut self, name: &str, part: Self) -> Result<Self, Error> {
        let problem = if !is_part_name(name) {
            "needs a name of 1 to 64 ASCII letters, digits, `-` or `_`"
        } else if self.parts.keys().any(|own| own.eq_ignore_ascii_case(name)) {
            "is in the snapshot already"
        } else if !part.parts.is_empty() {
            "has parts of its own, which a part cannot"
        } else {
            self.parts.insert(name.to_owned(), part);
            return Ok(self);
        };
        Err(Error::invalid(format!("the part {name:?} {problem}")))
    }

    /// Leaves the values of wholly frozen weights out, also in the parts so far, and records that. Such
    /// a checkpoint loads only through [`Checkpoint::load_partial`](crate::Checkpoint::load_partial),
    /// and cannot be consolidated. Nothing else ever omits a tensor.
    ///
    /// ```
    /// # use burn::{nn::LinearConfig, prelude::*};
    /// # use burn_shard::Snapshot;
    /// let model = LinearConfig::new(9, 5).init(&Device::flex().autodiff());
    /// let adapters_alone = Snapshot::of(&model.apply_lora(burn::module::Lora::new(2, 4.0)))?.without_frozen();
    /// # Ok::<(), burn_shard::Error>(())
    /// ```
    #[must_use]
    pub fn without_frozen(mut self) -> Self {
        for part in self.parts.values_mut() {
            *part = mem::take(part).without_frozen();
        }
        let frozen = self.draft.manifest.params.iter_mut().filter(|p| p.frozen);
        let keys: Vec<_> = frozen.filter_map(|param| param.value.take()).collect();
        for key in keys {
            self.draft.remove_tensor(&key);
            self.claims.remove(&key);
        }
        self.draft.manifest.frozen_omitted = true;
        self
    }

    pub(super) fn into_draft(mut self) -> Draft {
        self.claims.delegate(&mut self.draft);
        for (name, part) in self.parts {
            self.draft.add_part(name, part.into_draft());
        }
        self.draft
    }

    /// Adds tensors to the files `GROUP-MEMBER`, and returns the placement of each that is on a mesh.
    /// With `shares`, a file that has not changed becomes a link to the last checkpoint's.
    pub(super) fn add(
        &mut self,
        group: &str,
        tensors: Vec<(String, AnyTensor)>,
        shares: bool,
    ) -> Result<HashMap<String, Placement>, Error> {
        let mut placements = HashMap::new();
        let mut file_sizes = Vec::new();
        for run in tensors.chunk_by(|(_, a), (_, b)| a.device() == b.device()) {
            let device = run[0].1.device();
            let members = site::members(&device);
            file_sizes.resize(file_sizes.len().max(members), 0);
            let all = run.iter().map(|(_, tensor)| tensor.clone());
            let mut on_mesh = site::pieces(&device, all)?.into_iter();

            for (key, tensor) in run {
                let found = on_mesh.next().transpose();
                let found = found.map_err(|error| Error::Execution(format!("`{key}`: {error}")))?;
                if let Some((placement, _)) = &found {
                    placements.insert(key.clone(), placement.clone());
                }
                self.add_tensor(group, key, tensor, found, &mut file_sizes[..members])?;
            }
        }
        if shares {
            (0..file_sizes.len()).for_each(|member| self.draft.share(&format!("{group}-{member}")));
        }
        Ok(placements)
    }

    fn add_tensor(
        &mut self,
        group: &str,
        key: &str,
        tensor: &AnyTensor,
        on_mesh: Option<Pieces>,
        file_sizes: &mut [usize],
    ) -> Result<(), Error> {
        let shape = tensor.shape();
        let dtype =
            saved_dtype(tensor.dtype()).ok_or_else(|| Error::param(key, "it is quantized"))?;
        let (placement, held) = on_mesh.unwrap_or_else(|| {
            let whole = tensor.clone();
            let failed = |error: Error| ExecutionError::with_context(error.to_string());
            let read = move || whole.view().map_err(failed);
            (Placement::Replicated, vec![HeldPiece::Here(Box::new(read))])
        });
        let dim = placement.partition().map_or(0, |slices| slices.dim());
        let mut owners = Vec::new();
        if let Some(slices) = placement.partition() {
            owners.extend(slices.ranges().enumerate().filter(|(_, r)| !r.is_empty()));
        } else {
            // Every member has it, so the one of this process with the least to write takes it.
            let own = 0..site::own_members(&tensor.device());
            let member = own.min_by_key(|member| file_sizes[*member]).unwrap_or(0);
            owners.push((member, 0..shape.first().copied().unwrap_or(1)));
        }
        let mut pieces = Vec::new();
        for ((member, rows), held) in owners.iter().cloned().zip(held) {
            let file = format!("{group}-{member}");
            if let HeldPiece::Elsewhere(claim) = &held {
                self.claims.add(&file, key, claim.clone());
            }
            file_sizes[member] += shape.iter().product::<usize>() / owners.len();
            let read = Box::new(move || {
                let data = held.read().map_err(|error| error.reason().to_owned())?;
                Ok(Box::new(data.convert_dtype(loaded_dtype(dtype)).into_bytes()) as PieceBytes)
            });
            pieces.push(Piece { file, rows, read });
        }
        self.draft.add_tensor(key, dtype, &shape, dim, pieces);
        Ok(())
    }
}
