//! Gives weights a storage, whether they are lazy or have values.

use burn::tensor::DType;

use super::Compact;
use crate::{
    Error, Policy, Storage,
    compat::{groups::Selector, modules::LINEAR},
    params::{Entry, Params, Rounding, storage::Packing},
    tensor::AnyTensor,
};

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
        // Random values have all the digits of `f32`.
        if packing.storage != Storage::Lossless {
            let note = compact.clone();
            // Burn's signature leaves no room for an error.
            let pack = move |drawn| note.initialize(drawn).expect("the weight can be packed");
            let (first, tied) = self.fields.split_first_mut().expect("it has a field");
            first.param.map_initial_value(Box::new(pack));
            for field in tied {
                field.param.become_clone_of(&*first.param);
            }
        }
        self.update_notes(|notes| notes.compact = Some(compact.clone()));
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
        self.check_load_mapper(is_saved_transposed)?;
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
}

impl Compact {
    /// Packs the first value of a lazy weight.
    fn initialize(&self, drawn: AnyTensor) -> Result<AnyTensor, Error> {
        let device = drawn.device();
        let shape = drawn.shape();
        let saved = drawn.transposed_if(self.packing.is_saved_transposed);
        let data = self
            .packing
            .pack(saved.download()?, Rounding::AsAsked, &device);
        let data = data.map_err(Error::invalid)?;
        let value = self.upload(data, None, &shape, &device, Policy::default())?;
        Ok(value.in_context_of(&device))
    }
}
