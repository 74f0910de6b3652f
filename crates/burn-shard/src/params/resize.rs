//! Growing and shrinking a parameter along one dimension.

use burn::tensor::{DType, Device, TensorData};

use super::{Entry, ParamSlot, Params};
use crate::{Error, tensor::AnyTensor};

/// Far above any real parameter, and low enough that its bytes can be counted.
const MAX_ELEMENTS: usize = 1 << 40;

/// What the new elements of a parameter start as, when
/// [`resize_param`](crate::NamedParams::resize_param) grows it. That method has an example.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fill {
    /// Zero, or false.
    Zeros,
    /// The mean of the old elements along that dimension, as is usual for an embedding's new rows.
    Mean,
}

impl Params {
    pub(crate) fn resize(
        &mut self,
        name: &str,
        dim: usize,
        len: usize,
        fill: Fill,
    ) -> Result<(), Error> {
        let index = self.find(name)?;
        let entry = &self.entries[index];
        let shape = entry.resized_shape(dim, len, fill)?;
        let mask = entry.resized_mask(dim, len)?;
        if let Some(mask) = &mask
            && mask.iter::<bool>().all(|frozen| frozen)
        {
            self.check_leaves_work(&[index])?;
        }

        let old = entry.wide_value();
        let policy = entry.policy()?;
        let added = len.saturating_sub(entry.shape[dim]);
        let new = match fill {
            Fill::Mean if added > 0 => old.clone().followed_by(old.repeated_mean(dim, added), dim),
            _ => old.resized(dim, len)?,
        };
        new.place(policy.target());
        // A lack of memory is reported here, while the old value is still in the module.
        new.placement().map_err(|error| entry.error(error))?;

        let entry = &mut self.entries[index];
        entry.shape = shape;
        entry.set(new, &entry.device());
        match mask {
            Some(mask) => self.set_frozen_set(index, mask),
            None => entry.set_mask(None),
        }
    }
}

impl Entry {
    /// Returns the new shape, after every check that could refuse the change.
    fn resized_shape(&self, dim: usize, len: usize, fill: Fill) -> Result<Vec<usize>, Error> {
        let mut shape = self.shape.clone();
        let Some(own_len) = shape.get_mut(dim) else {
            return Err(self.error(format!(
                "its shape is {shape:?}, which has no dimension {dim}"
            )));
        };
        *own_len = len;
        let elements = shape.iter().copied().try_fold(1, usize::checked_mul);
        if !elements.is_some_and(|count| (1..=MAX_ELEMENTS).contains(&count)) {
            return Err(self.error(format!(
                "it cannot get the shape {shape:?}: a parameter has 1 to 2^40 elements"
            )));
        }
        let mut slots = self.fields.iter().map(|field| &field.slot);
        if slots.any(|slot| matches!(slot, ParamSlot::Lora | ParamSlot::Other(_))) {
            return Err(self.error(
                "it has an adapter or another reparameterization, which would no longer fit: \
                 resize it before adding that",
            ));
        }
        match self.dtype() {
            DType::QFloat(_) => Err(self.error("it is quantized")),
            dtype if fill == Fill::Mean && !dtype.is_float() => {
                Err(self.error(format!("it is {dtype:?}, which has no mean")))
            }
            _ if fill == Fill::Mean && self.shape[dim] == 0 => {
                Err(self.error("it has no elements to take the mean of"))
            }
            _ => Ok(shape),
        }
    }

    /// Returns the new mask of a partly frozen weight. New elements are not frozen.
    fn resized_mask(&self, dim: usize, len: usize) -> Result<Option<TensorData>, Error> {
        match &self.notes().mask {
            Some((_, mask)) if !self.frozen => {
                let mask = AnyTensor::upload(TensorData::clone(mask), &Device::flex())?;
                mask.resized(dim, len)?.download().map(Some)
            }
            _ => Ok(None),
        }
    }
}
