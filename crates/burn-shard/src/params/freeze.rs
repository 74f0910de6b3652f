//! The frozen elements of a weight are a set. It is kept as Burn's own flag where it is empty or
//! full, so that a wholly frozen weight has no gradient, and otherwise as a mask.

use burn::{
    module::ParamGroup,
    tensor::{Device, TensorData},
};

use super::{Entry, Params, Part, Role, checked_data};
use crate::{Error, tensor::AnyTensor};

impl Params {
    pub(super) fn set_group_frozen(
        &mut self,
        group: &ParamGroup,
        frozen: bool,
    ) -> Result<(), Error> {
        let selected = self.select_weights(group)?;
        if frozen {
            self.check_leaves_work(&selected)?;
        }
        for index in selected {
            self.entries[index].set_frozen(frozen);
            self.entries[index].set_mask(None);
        }
        Ok(())
    }

    pub(super) fn set_part_frozen(&mut self, part: &Part, frozen: bool) -> Result<(), Error> {
        let index = self.entry_of(part)?;
        let located = part.in_value(&self.entries[index])?;
        let (shape, host) = (located.shape(), Device::flex());
        let value = TensorData::new(vec![frozen; shape.iter().product()], shape.clone());
        let mut set = AnyTensor::upload(self.entries[index].frozen_set()?, &host)?;
        if !shape.contains(&0) {
            set = located.replace(set, AnyTensor::upload(value, &host)?);
        }
        self.set_frozen_set(index, set.download()?)
    }

    pub(super) fn freeze_where(&mut self, name: &str, mask: TensorData) -> Result<(), Error> {
        let index = self.find(name)?;
        let (entry, old) = (&self.entries[index], self.entries[index].frozen_set()?);
        let mask =
            checked_data(mask, &entry.shape, old.dtype()).map_err(|e| Error::param(name, e))?;
        let set = old
            .iter::<bool>()
            .zip(mask.iter::<bool>())
            .map(|(old, new)| old || new);
        self.set_frozen_set(index, TensorData::new(set.collect(), entry.shape.clone()))
    }

    fn set_frozen_set(&mut self, index: usize, set: TensorData) -> Result<(), Error> {
        let entry = &self.entries[index];
        let count = set.iter::<bool>().filter(|frozen| *frozen).count();
        let (is_full, mut mask) = (count == entry.elements(), None);
        if is_full {
            self.check_leaves_work(&[index])?;
        } else if count > 0 {
            entry.check_maskable()?;
            mask = Some(AnyTensor::upload(set, &entry.device())?);
        }
        self.entries[index].set_frozen(is_full);
        self.entries[index].set_mask(mask);
        Ok(())
    }

    fn check_leaves_work(&self, to_freeze: &[usize]) -> Result<(), Error> {
        let mut trainable =
            (0..self.entries.len()).filter(|index| self.entries[*index].is_trainable());
        if trainable.any(|index| !to_freeze.contains(&index)) {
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
    fn frozen_set(&self) -> Result<TensorData, Error> {
        match self.mask() {
            _ if self.role != Role::Weight => Err(self.error("it is a buffer, not a weight")),
            Some(mask) if !self.frozen => mask.download(),
            _ => Ok(TensorData::new(
                vec![self.frozen; self.elements()],
                self.shape.clone(),
            )),
        }
    }
}
