//! Frozen weights that are held in less than `f32`.
//!
//! The parameter's value is an ordinary `f32` tensor of the weight's shape, so every call of Burn's and
//! of a user's gets true numbers. But it takes no memory: it is the [expansion](Packed::expanded_lazily)
//! of a packed tensor, which only the parameter's notes have. Moves, checkpoints and the
//! [linear op](crate::ops::Weight) use that tensor for as long as the value is its expansion. Whatever
//! gives the parameter another value thereby makes it an ordinary weight.

use std::sync::{Arc, OnceLock};

use burn::{
    module::Param,
    tensor::{DType, Device, Int, Tensor, TensorData},
};
use burn_shard_backend::Source;
use burn_shard_format::Storage as SavedStorage;

use super::{
    Entry, Params, PerUse, Policy, Storage, notes,
    overlay::Overlay,
    storage::{Packing, Rounding},
};
use crate::{
    Error,
    autodiff::can_attach,
    compat::{
        groups::Selector,
        modules::{LINEAR, visited_names},
    },
    tensor::{AnyTensor, Packed, site},
};

/// The note of a weight that was given a [`Storage`].
#[derive(Clone, Debug)]
pub(super) struct Compact {
    packing: Packing,
    /// Empty while the weight is not packed. The initialiser of a lazy weight fills it.
    held: Arc<OnceLock<Held>>,
}

#[derive(Debug)]
struct Held {
    packed: Packed,
    /// The expansion that the parameter was given.
    value: AnyTensor,
}

impl Compact {
    fn new(packing: Packing) -> Self {
        let held = Arc::default();
        Self { packing, held }
    }

    /// Returns the packed tensor of which a parameter's value is the expansion, if there is one.
    fn behind(&self, value: &AnyTensor) -> Option<&Packed> {
        let held = self.held.get()?;
        held.value.is_clone_of(value).then_some(&held.packed)
    }

    /// Uploads the result of [`Packing::pack`] for a weight of this shape, and returns the weight's value.
    fn upload(
        &self,
        data: TensorData,
        source: Option<Source>,
        shape: &[usize],
        device: &Device,
        policy: Policy,
    ) -> Result<AnyTensor, Error> {
        let Packing {
            is_saved_transposed,
            is_transposed,
            ..
        } = self.packing;
        let tensor = AnyTensor::upload_from(data, source, device)?;
        if tensor.dtype() == DType::F32 {
            let value = tensor.transposed_if(is_saved_transposed);
            value.place(policy.target());
            return Ok(value);
        }
        let shape = reversed_if(shape, is_transposed);
        Ok(self.hold(
            Packed {
                tensor,
                shape,
                is_transposed,
            },
            policy,
        ))
    }

    /// Places a packed tensor, and returns its expansion. A plain GPU keeps only that, since it has no
    /// tensors that take no memory.
    fn hold(&self, packed: Packed, policy: Policy) -> AnyTensor {
        packed.tensor.place(policy.target());
        let value = packed.expanded_lazily();
        if !value.is_on_flex() && !site::is_mesh(&value.device()) {
            return value;
        }
        self.held
            .get_or_init(|| Held { packed, value })
            .value
            .clone()
    }

    /// Packs the first value of a lazy weight. The fields of a tied weight all get the same tensor.
    fn initialize(&self, drawn: AnyTensor) -> Result<AnyTensor, Error> {
        let device = drawn.device();
        let value = match self.held.get() {
            Some(held) => held.value.on(&device)?,
            None => {
                let shape = drawn.shape();
                let saved = drawn
                    .transposed_if(self.packing.is_saved_transposed)
                    .download()?;
                let data = self.packing.pack(saved, Rounding::AsAsked, &device);
                self.upload(
                    data.map_err(Error::invalid)?,
                    None,
                    &shape,
                    &device,
                    Policy::default(),
                )?
            }
        };
        Ok(value.in_context_of(&device))
    }
}

fn reversed_if(shape: &[usize], is_reversed: bool) -> Vec<usize> {
    let mut shape = shape.to_vec();
    if is_reversed {
        shape.reverse();
    }
    shape
}

impl Params {
    pub(crate) fn freeze_as(&mut self, group: &Selector, storage: Storage) -> Result<(), Error> {
        let is_base = |entry: &Entry| !entry.fields[0].is_attached;
        let problem = "it belongs to an adapter, which stays as it is";
        let selected = self.narrow(self.select_weights(group)?, is_base, problem)?;
        let mut packings = Vec::new();
        for index in selected {
            let entry = &self.entries[index];
            let packing = entry
                .packing_for(storage)
                .map_err(|error| entry.error(error))?;
            packings.push((index, packing));
        }
        if packings.iter().all(|(_, packing)| packing.is_none()) {
            let problem = "it is a vector, which stays `f32`, and the group has no matrix";
            return Err(self.entries[packings[0].0].error(problem));
        }
        for (index, packing) in packings {
            let entry = &mut self.entries[index];
            entry.set_frozen(true);
            entry.set_mask(None)?;
            if let Some(packing) = packing {
                entry
                    .set_packing(packing)
                    .map_err(|error| entry.error(error))?;
            }
        }
        Ok(())
    }
}

impl Entry {
    /// Returns the storage that its loads go into.
    pub(crate) fn storage(&self) -> Option<Storage> {
        Some(self.notes().compact.as_ref()?.packing.storage)
    }

    /// Returns what a checkpoint calls that storage, unless checkpoints have the weight in `f32`.
    pub(crate) fn saved_storage(&self) -> Option<SavedStorage> {
        let packing = self.notes().compact.as_ref()?.packing;
        match (packing.storage.is_nf4(), packing.transposes_files()) {
            (false, _) => Some(SavedStorage::Half),
            // Only matrices have a record in four bits. A load packs the others to the same words again.
            _ if self.shape.len() != 2 => None,
            (true, false) => Some(SavedStorage::Nf4),
            (true, true) => Some(SavedStorage::Nf4Transposed),
        }
    }

    /// Returns the tensor that it is held in, if that is not its value.
    pub(crate) fn packed(&self) -> Option<&Packed> {
        let compact = self.notes().compact.as_ref()?;
        self.is_initialized()
            .then(|| compact.behind(&self.value()))?
    }

    /// Returns the tensor that takes its memory, and initialises it if need be.
    pub(crate) fn held(&self) -> AnyTensor {
        let value = self.value();
        self.packed().map_or(value, |packed| packed.tensor.clone())
    }

    /// Returns the dtype of that tensor, and initialises nothing.
    pub(super) fn held_dtype(&self) -> DType {
        self.packed()
            .map_or(self.dtype(), |packed| packed.tensor.dtype())
    }

    /// Returns the dtype that a file's values must fit, which a load finds out before it changes anything.
    pub(crate) fn wide_dtype(&self) -> DType {
        match self.storage() {
            Some(Storage::F16) => DType::F16,
            _ => self.dtype(),
        }
    }

    /// Returns its value to read or to change. A packed weight gives a copy, which it does not keep.
    pub(crate) fn wide_value(&self) -> AnyTensor {
        let value = self.value();
        let Some(packed) = self.packed() else {
            return value;
        };
        let copy = packed.expanded();
        copy.place(self.notes().policy.target());
        copy
    }

    /// Makes it an ordinary weight.
    pub(super) fn widen(&mut self) {
        if self.packed().is_some() {
            // A mesh would go on holding a mere cast in half precision.
            let value = self.wide_value().float() * 1.0;
            self.set(value.into(), &self.device());
        }
        if self.storage().is_some() {
            self.update_notes(|notes| notes.compact = None);
        }
    }

    /// Lets go of a packed tensor that is no longer the weight, or of the storage of one that Burn's own
    /// calls have unfrozen.
    pub(super) fn drop_stale_packing(&mut self) {
        let Some(compact) = self.notes().compact.clone() else {
            return;
        };
        if !self.frozen {
            self.update_notes(|notes| notes.compact = None);
        } else if compact.held.get().is_some() && self.packed().is_none() {
            let unpacked = Compact::new(compact.packing);
            self.update_notes(|notes| notes.compact = Some(unpacked.clone()));
        }
    }

    /// [`Entry::load_saved`] for a weight with a storage. It also takes the words of a checkpoint.
    pub(super) fn load_packed(
        &mut self,
        data: TensorData,
        source: Option<Source>,
        rounding: Rounding,
        device: &Device,
        policy: Policy,
    ) -> Result<(), Error> {
        let compact = Compact::new(self.packing());
        let data = compact
            .packing
            .pack(data, rounding, device)
            .map_err(Error::invalid)?;
        let source = source.filter(|_| data.dtype().is_float());
        let value = compact.upload(data, source, &self.shape, device, policy)?;
        self.set_compact(compact, value);
        Ok(())
    }

    /// Moves a weight with a storage, which arrives packed if that changes no value.
    pub(super) fn move_packed(&mut self, device: &Device, policy: Policy) -> Result<(), Error> {
        let value = self.value();
        let Some(packed) = self.packed() else {
            let saved = value.transposed_if(self.packing().is_saved_transposed);
            return self.load_packed(saved.download()?, None, Rounding::Never, device, policy);
        };
        let tensor = packed.tensor.on(device)?;
        tensor.place_now(policy.target())?;
        self.set_packed(
            Packed {
                tensor,
                ..packed.clone()
            },
            policy,
        );
        Ok(())
    }

    /// Places a packed tensor, and makes the weight its expansion.
    pub(super) fn set_packed(&mut self, packed: Packed, policy: Policy) {
        let compact = Compact::new(self.packing());
        let value = compact.hold(packed, policy);
        self.set_compact(compact, value);
    }

    fn set_compact(&mut self, compact: Compact, value: AnyTensor) {
        let context = self.device();
        if !self.is_initialized() {
            // Only a load gives a lazy parameter a value without initialising it first.
            let saved = value
                .clone()
                .transposed_if(compact.packing.is_saved_transposed);
            let saved = saved.in_context_of(&context);
            for field in &mut self.fields {
                field.param.load_saved(saved.clone());
            }
        }
        self.set(value, &context);
        self.update_notes(|notes| notes.compact = Some(compact.clone()));
    }

    fn packing(&self) -> Packing {
        self.notes()
            .compact
            .as_ref()
            .expect("it has a storage")
            .packing
    }

    fn set_packing(&mut self, packing: Packing) -> Result<(), Error> {
        let compact = Compact::new(packing);
        if self.is_initialized() {
            let policy = self.policy()?;
            let saved = self
                .wide_value()
                .transposed_if(packing.is_saved_transposed)
                .download()?;
            self.update_notes(|notes| notes.compact = Some(compact.clone()));
            self.load_packed(saved, None, Rounding::AsAsked, &self.device(), policy)?;
            self.note_policy(policy);
            return Ok(());
        }
        self.update_notes(|notes| notes.compact = Some(compact.clone()));
        // Random values have all the digits of `f32`.
        if packing.storage == Storage::Lossless {
            return Ok(());
        }
        for field in &mut self.fields {
            let compact = compact.clone();
            // Burn's signature leaves no room for an error.
            let pack = move |drawn| compact.initialize(drawn).expect("the weight can be packed");
            field.param.map_initial_value(Box::new(pack));
        }
        Ok(())
    }

    /// Checks that it can have a storage. Returns `None` for a vector, which is too small to matter.
    fn packing_for(&self, storage: Storage) -> Result<Option<Packing>, Error> {
        if self.shape.len() < 2 || self.elements() == 0 {
            return Ok(None);
        }
        if self.dtype() != DType::F32 {
            let dtype = self.dtype();
            return Err(Error::invalid(format!(
                "it is {dtype:?}, and a storage is for F32 weights"
            )));
        }
        if storage != Storage::Lossless {
            AnyTensor::check_dtype(storage.dtypes()[0], &self.device())?;
        }
        let is_saved_transposed = self.is_saved_transposed()?;
        let is_transposed = match storage {
            Storage::Nf4 => self.shape.len() == 2 && self.fields[0].container == LINEAR,
            Storage::Nf4Rows => false,
            Storage::Nf4Columns if self.shape.len() == 2 => true,
            Storage::Nf4Columns => return Err(Error::invalid("only a matrix has columns")),
            _ => is_saved_transposed,
        };
        if storage == Storage::F16 && self.is_initialized() {
            let values = self.wide_value().download()?;
            storage.check_range(&values).map_err(Error::invalid)?;
        }
        Ok(Some(Packing {
            storage,
            is_saved_transposed,
            is_transposed,
        }))
    }

    /// Finds out whether its save mapper transposes it, as that of `LinearLayout::Col` does, and refuses
    /// one that does anything else.
    fn is_saved_transposed(&self) -> Result<bool, Error> {
        let param = &self.fields[0].param;
        if !param.has_save_mapper() {
            return Ok(false);
        }
        if let [rows, columns] = self.shape[..] {
            let device = self.device();
            let numbers = Tensor::<1, Int>::arange(1..rows as i64 + 1, &device).float();
            let probe = numbers.clone().reshape([rows, 1]).expand([rows, columns]);
            let saved = param.to_saved(probe.into());
            if saved.shape() == [columns, rows] {
                let first_row = saved.slice(&[0..1, 0..rows]).download()?;
                if first_row.as_bytes() == AnyTensor::from(numbers).download()?.as_bytes() {
                    return Ok(true);
                }
            }
        }
        Err(Error::invalid(
            "its save mapper does not transpose it, and a storage follows no other: leave it out of the group",
        ))
    }
}

/// Returns the packed tensor behind a parameter, without any LoRA adapter, and the dtype that its module's
/// view computes in. Every linear layer calls it in every pass.
pub(crate) fn packed_weight(param: &Param<Tensor<2>>) -> Option<(Packed, DType)> {
    let base = param.base();
    if base.is_tracked() {
        return None;
    }
    let noted = notes::read(param, &base.dims());
    let mut packed = noted
        .0
        .compact
        .as_ref()?
        .behind(&AnyTensor::from(base).plain())?
        .clone();
    let steps = match param.reparameterization::<Overlay>() {
        Some(overlay) => &overlay.per_use[..],
        None if param.adapter().is_some() || visited_names(param).is_empty() => &[],
        // Only `val` applies a reparameterization of another type.
        None => return None,
    };
    let mut dtype = DType::F32;
    for step in steps {
        match step {
            PerUse::Cast(own) => dtype = (*own).into(),
            PerUse::Move(device) if can_attach(device) => {
                packed.tensor = packed.tensor.moved_to(device)
            }
            PerUse::Move(_) | PerUse::AddNoise(_) => return None,
        }
    }
    Some((packed, dtype))
}
