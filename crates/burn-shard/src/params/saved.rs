//! A parameter as files have it. That may be another layout, as for `LinearLayout::Col`.

use burn::tensor::{DType, TensorData};
use burn_shard_backend::Source;

use super::{Entry, EntryKind, Rounding};
use crate::{Error, tensor::AnyTensor};

impl Entry {
    /// Returns its shape in files. It initialises nothing.
    pub(crate) fn saved_shape(&self) -> Vec<usize> {
        let is_quantized = matches!(self.dtype(), DType::QFloat(_));
        if is_quantized || self.kind == EntryKind::Discrete && !self.is_initialized() {
            return self.shape.clone();
        }
        let value = if self.is_initialized() {
            self.value()
        } else {
            AnyTensor::zeros(&self.shape, self.dtype(), &self.device())
        };
        let param = &self.fields[0].param;
        param.to_saved(value.in_context_of(&self.device())).shape()
    }

    /// Sets every field from a file's values, which go straight into slices. `source` says where other
    /// hosts may find theirs. A lazy parameter is never initialised.
    pub(crate) fn load_saved(
        &mut self,
        data: TensorData,
        source: Option<Source>,
    ) -> Result<(), Error> {
        self.load_rounded(data, source, Rounding::AsAsked)
    }

    /// Like [`Entry::load_saved`], with a say in whether a weight's storage may round the values.
    pub(crate) fn load_rounded(
        &mut self,
        data: TensorData,
        source: Option<Source>,
        rounding: Rounding,
    ) -> Result<(), Error> {
        let device = self.device();
        let policy = self.policy()?;
        if self.storage().is_some() {
            let rounding = self.rounding_of_load(rounding)?;
            self.load_packed(data, source, rounding, &device, policy)?;
            self.note_policy(policy);
            return Ok(());
        }
        let saved = AnyTensor::upload_from(data, source, &device)?.in_context_of(&device);
        for field in &mut self.fields {
            field.param.load_saved(saved.clone());
        }
        self.set(self.value(), &device);
        self.set_policy(policy);
        Ok(())
    }
}
