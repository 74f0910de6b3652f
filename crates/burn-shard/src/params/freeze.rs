//! The frozen elements of a weight are a set. It is kept as Burn's own flag where it is empty or
//! full, so that a wholly frozen weight has no gradient, and otherwise as a mask.

use std::sync::Arc;

use burn::{
    module::ParamId,
    tensor::{Device, TensorData},
};

use super::{Entry, Field, ParamSlot, Params, Part, checked_data, pins::SharedPins};
use crate::{Error, compat::groups::Selector, tensor::AnyTensor};

impl Params {
    pub(crate) fn set_group_frozen(&mut self, group: &Selector, frozen: bool) -> Result<(), Error> {
        let selected = self.select_weights(group)?;
        if frozen {
            self.check_leaves_work(&selected)?;
        }
        for index in selected {
            self.entries[index].set_frozen(frozen);
            self.entries[index].set_mask(None)?;
        }
        Ok(())
    }

    pub(crate) fn set_part_frozen(&mut self, part: &Part, frozen: bool) -> Result<(), Error> {
        let index = self.index_of(part)?;
        let located = part.in_value(&self.entries[index])?;
        let mut set = AnyTensor::upload(self.entries[index].frozen_set()?, &Device::flex())?;
        if !located.is_empty() {
            let shape = located.shape();
            let value = TensorData::new(vec![frozen; shape.iter().product()], shape);
            set = located.replace(set, AnyTensor::upload(value, &Device::flex())?);
        }
        self.set_frozen_set(index, set.download()?)
    }

    pub(crate) fn freeze_where(&mut self, name: &str, mask: TensorData) -> Result<(), Error> {
        let index = self.find(name)?;
        let entry = &self.entries[index];
        let old = entry.frozen_set()?;
        let new = checked_data(mask, &entry.shape, old.dtype());
        let new = new.map_err(|problem| Error::param(name, problem))?;
        let pairs = old.iter::<bool>().zip(new.iter::<bool>());
        let set = pairs.map(|(old, new)| old || new);
        self.set_frozen_set(index, TensorData::new(set.collect(), entry.shape.clone()))
    }

    pub(super) fn set_frozen_set(&mut self, index: usize, set: TensorData) -> Result<(), Error> {
        let entry = &self.entries[index];
        let count = set.iter::<bool>().filter(|frozen| *frozen).count();
        let is_full = count == entry.elements();
        let is_partial = count > 0 && !is_full;
        if is_full {
            self.check_leaves_work(&[index])?;
        } else if is_partial {
            entry.check_maskable()?;
        }
        self.entries[index].set_mask(is_partial.then_some(set))?;
        self.entries[index].set_frozen(is_full);
        Ok(())
    }

    /// Burn's `apply_lora` freezes a matrix that has a mask, and drops the adapter that it made for it.
    pub fn check_none_lost_its_adapter(&self) -> Result<(), Error> {
        let has_adapter = |(_, field): (_, &Field)| field.slot == ParamSlot::Lora;
        if !self.fields().any(has_adapter) {
            return Ok(());
        }
        let was_passed_over = |entry: &&Entry| {
            entry.frozen
                && entry.shape.len() == 2
                && entry.mask().is_some()
                && entry.fields[0].slot == ParamSlot::Overlay
                && !entry.fields[0].is_attached
        };
        match self.weights().find(was_passed_over) {
            Some(entry) => Err(entry.error(
                "it was frozen in part, so Burn's `apply_lora` gave it no adapter: call \
                 `unfreeze_matching` on it before `apply_lora`, or `freeze_matching` to do without",
            )),
            None => Ok(()),
        }
    }

    pub(super) fn check_leaves_work(&self, to_freeze: &[usize]) -> Result<(), Error> {
        let trainable = self.indices(Entry::is_trainable);
        if trainable.iter().any(|index| !to_freeze.contains(index)) {
            return Ok(());
        }
        let others = match to_freeze.len() - 1 {
            0 => String::new(),
            more => format!(" and {more} more"),
        };
        Err(self.entries[to_freeze[0]]
            .error(format!("freezing it{others} would leave nothing to train")))
    }
}

impl Entry {
    /// True where a partly frozen weight is frozen.
    pub fn mask(&self) -> Option<&AnyTensor> {
        self.fields[0].overlay.mask.as_ref().map(|(_, mask)| mask)
    }

    /// [`Entry::check_maskable`] must have passed.
    pub fn set_mask(&mut self, mask: Option<TensorData>) -> Result<(), Error> {
        let noted = mask.map(|mask| (ParamId::new(), Arc::new(mask.convert::<bool>())));
        let on_device = self.upload_mask(&noted)?;
        for field in &mut self.fields {
            field.overlay.mask = on_device.clone();
            if field.notes.mask.is_some() || noted.is_some() {
                field.update_notes(|notes| notes.mask = noted.clone());
            }
        }
        Ok(())
    }

    /// Writes back what Burn's own optimizers have moved.
    pub(super) fn restore_frozen_values(&mut self) {
        if self.is_initialized()
            && let Some(pin) = &self.fields[0].overlay.pin
            && let Some(restored) = pin.restored(&self.value())
        {
            let stranded = self.stranded;
            self.set(restored, &self.device());
            self.stranded = stranded;
        }
    }

    /// Gives each field new pins, which its clones do not share. The notes must have been read.
    pub(super) fn pin_anew(&mut self) {
        let has_had_mask =
            |field: &&mut Field| field.notes.mask.is_some() || field.notes.pins.is_some();
        for field in self.fields.iter_mut().filter(has_had_mask) {
            if field.notes.pins.is_none() {
                field.param.note_loads();
            }
            let pins = SharedPins::default();
            let mask = field.overlay.mask.clone();
            field.overlay.pin = mask.map(|(_, mask)| pins.first_pin(self.id, mask));
            field.update_notes(|notes| notes.pins = Some(pins));
        }
    }

    fn upload_mask(
        &self,
        noted: &Option<(ParamId, Arc<TensorData>)>,
    ) -> Result<Option<(ParamId, AnyTensor)>, Error> {
        let Some((id, mask)) = noted else {
            return Ok(None);
        };
        let mask = AnyTensor::upload(TensorData::clone(mask), &self.device())?;
        Ok(Some((*id, mask)))
    }

    /// Makes a field's overlay and its notes agree again after Burn's own calls, of which some drop the
    /// overlay and some load another mask into it.
    pub(super) fn recover_mask(&mut self) -> Result<(), Error> {
        let field = &self.fields[0];
        let noted_id = field.notes.mask.as_ref().map(|(id, _)| *id);
        match &field.overlay.mask {
            Some((id, mask)) if Some(*id) != noted_id => self.set_mask(Some(mask.download()?))?,
            Some((_, mask)) if mask.device() == self.device() => {}
            _ if self.check_mask_fits().is_err() => {}
            _ => self.fields[0].overlay.mask = self.upload_mask(&field.notes.mask)?,
        }
        Ok(())
    }

    pub(super) fn check_mask_fits(&self) -> Result<(), Error> {
        match &self.notes().mask {
            Some((_, mask)) if mask.shape().as_slice() != self.shape => Err(self.error(format!(
                "it was frozen in part with the shape {:?}, and now has {:?}: call `unfreeze_matching` \
                 on it, and freeze it anew",
                mask.shape().as_slice(),
                self.shape
            ))),
            _ => Ok(()),
        }
    }

    pub fn check_maskable(&self) -> Result<(), Error> {
        for field in &self.fields {
            let other = match &field.slot {
                ParamSlot::Free | ParamSlot::Overlay => continue,
                ParamSlot::Lora => "lora",
                ParamSlot::Other(name) => name,
            };
            return Err(self.error(format!(
                "it cannot be frozen in part, because it has the reparameterization `{other}`"
            )));
        }
        Ok(())
    }

    pub fn frozen_elements(&self) -> usize {
        match &self.notes().mask {
            _ if self.frozen => self.elements(),
            Some((_, mask)) => mask.iter::<bool>().filter(|frozen| *frozen).count(),
            None => 0,
        }
    }

    fn frozen_set(&self) -> Result<TensorData, Error> {
        match &self.notes().mask {
            _ if !self.is_weight() => Err(self.error("it is a buffer, not a weight")),
            Some((_, mask)) if !self.frozen => Ok(TensorData::clone(mask)),
            _ => {
                let set = vec![self.frozen; self.elements()];
                Ok(TensorData::new(set, self.shape.clone()))
            }
        }
    }
}
