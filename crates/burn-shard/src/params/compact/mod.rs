//! Frozen weights that are held in less than `f32`.
//!
//! The parameter's value is an ordinary `f32` tensor of the weight's shape, so every call of Burn's and
//! of a user's gets true numbers. But it takes no memory: it is the [expansion](Packed::expanded_lazily)
//! of a packed tensor, which only the parameter's notes have. Moves, checkpoints and the
//! [linear op](crate::ops::Weight) use that tensor for as long as the value is its expansion. Whatever
//! gives the parameter another value thereby makes it an ordinary weight.

mod freeze;
mod mappers;

use std::sync::{Arc, OnceLock};

use burn::{
    module::Param,
    tensor::{DType, Device, Tensor, TensorData},
};
use burn_shard_backend::Source;
use burn_shard_format::Storage as SavedStorage;

use super::{
    Entry, PerUse, Policy, Storage, notes,
    overlay::Overlay,
    storage::{Packing, Rounding},
};
use crate::{
    Error,
    autodiff::can_attach,
    compat::modules::visited_names,
    tensor::{AnyTensor, Mark, Packed},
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
    /// On the expansion that the parameter was given.
    mark: Mark,
}

impl Compact {
    fn new(packing: Packing) -> Self {
        let held = Arc::default();
        Self { packing, held }
    }

    /// Returns the packed tensor of which a parameter's value is the expansion, if there is one.
    fn behind(&self, value: &AnyTensor) -> Option<&Packed> {
        let held = self.held.get()?;
        held.mark.is_on(value).then_some(&held.packed)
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
        let mut shape = shape.to_vec();
        if is_transposed {
            shape.reverse();
        }
        let packed = Packed {
            tensor,
            shape,
            is_transposed,
        };
        Ok(self.hold(packed, policy))
    }

    /// Places a packed tensor, and returns its expansion. A plain GPU keeps only that, since it has no
    /// tensors that take no memory.
    fn hold(&self, packed: Packed, policy: Policy) -> AnyTensor {
        packed.tensor.place(policy.target());
        let value = packed.expanded_lazily();
        if let Some(mark) = Mark::new(&value) {
            self.held.get_or_init(|| Held { packed, mark });
        }
        value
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
    pub(crate) fn load_dtype(&self) -> DType {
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

    /// Forgets the storage of a weight that has been unfrozen, or has got a value in another way than through it.
    pub(super) fn drop_stale_packing(&mut self) {
        let Some(compact) = &self.notes().compact else {
            return;
        };
        let is_replaced = || match compact.held.get() {
            Some(_) => self.packed().is_none(),
            // `Lossless` may leave a weight in `f32`. On a plain GPU, only its next load can tell.
            None => compact.packing.storage != Storage::Lossless && self.value().can_be_marked(),
        };
        if !self.frozen || self.is_initialized() && is_replaced() {
            self.update_notes(|notes| notes.compact = None);
        }
    }

    /// Whether it has values that its storage cannot have given it. It reads them unless they are packed.
    fn has_left_storage(&self) -> Result<bool, Error> {
        let packing = self.packing();
        if !self.is_initialized() || self.packed().is_some() || packing.storage == Storage::Lossless
        {
            return Ok(false);
        }
        let saved = self.value().transposed_if(packing.is_saved_transposed);
        let packed = packing.pack(saved.download()?, Rounding::Never, &self.device());
        Ok(packed.map_err(Error::invalid)?.dtype() == DType::F32)
    }

    /// Makes it one tensor with another weight on its device, and frozen in the same storage if that is packed.
    pub(crate) fn share_value_of(&mut self, other: &Self) -> Result<(), Error> {
        self.set(other.value(), &self.device());
        if other.packed().is_some() {
            self.set_frozen(true);
            self.set_mask(None)?;
            self.update_notes(|notes| notes.compact.clone_from(&other.notes().compact));
            self.note_policy(other.notes().policy);
        }
        Ok(())
    }

    /// Returns how a load may round a weight with a storage, unless it has got a load mapper since.
    pub(super) fn rounding_of_load(&self, asked: Rounding) -> Result<Rounding, Error> {
        self.check_load_mapper(self.packing().is_saved_transposed)?;
        let stays_wide = asked == Rounding::Never || self.has_left_storage()?;
        Ok(if stays_wide { Rounding::Never } else { asked })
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
        let moved = Packed {
            tensor,
            ..packed.clone()
        };
        self.set_packed(moved, policy);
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
}

/// Returns the packed tensor behind a parameter, without any LoRA adapter, and the dtype that its module's
/// view computes in. Every linear layer calls it in every pass.
pub(crate) fn packed_weight(param: &Param<Tensor<2>>) -> Option<(Packed, DType)> {
    let base = AnyTensor::from(param.base());
    if base.is_tracked() {
        return None;
    }
    let base = base.plain();
    // Asking for the notes of a parameter that has none would run its own save mapper.
    if !base.may_be_marked() {
        return None;
    }
    let noted = notes::read(param, &base.shape());
    let compact = noted.0.compact.as_ref()?;
    let mut packed = compact.behind(&base)?.clone();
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
