//! Which frozen weights are held in less than `f32`.

use std::collections::HashMap;

use burn::{
    module::ParamGroup,
    tensor::{DType, Device},
};
use burn_shard::{NamedParams, ParamInfo, Storage};
use burn_shard_format::nf4;

use super::Pretrained;
use crate::{CausalLm, Error, Quantization};

/// By the first name of the weight.
#[derive(Debug, Default)]
pub(crate) struct Storages(HashMap<String, Storage>);

impl Storages {
    /// For a model from `source` that is frozen as it will stay, and will be on `device`. Only the linear
    /// layers and the two tables count, since the others are small.
    pub fn new(
        source: &Pretrained,
        model: &CausalLm,
        quantization: Option<Quantization>,
        device: &Device,
    ) -> Result<Self, Error> {
        let table = model.param_table()?;
        let layouts = model.linear_weights();
        let mut storages = HashMap::new();
        for weight in &source.tensors.weights {
            let row = table.get(&weight.param).expect("every weight was matched");
            let layout = layouts.get(&weight.param);
            let is_table = source.architecture().tables().contains(&weight.param);
            if row.trainable_elements() > 0 || layout.is_none() && !is_table || source.grows(weight)
            {
                continue;
            }
            let stays_half = |dtype: DType| dtype.size() == 2 && device.supports_dtype(dtype);
            let storage = match (quantization, layout) {
                // An adapter's own copy of a layer may be trained again later.
                (Some(Quantization::Nf4), Some(layout)) if !weight.is_in_adapter => layout.nf4(),
                _ if source.file_dtype(weight).is_some_and(stays_half) => Storage::Lossless,
                _ => continue,
            };
            storages.insert(weight.param.clone(), storage);
        }
        Ok(Self(storages))
    }

    pub fn of(&self, name: &str) -> Option<Storage> {
        self.0.get(name).copied()
    }

    /// Prepares a lazy model for a load from its files or from a checkpoint.
    pub fn mark(&self, model: &mut CausalLm) -> Result<(), Error> {
        let table = model.param_table()?;
        for storage in [Storage::Lossless, Storage::Nf4Rows, Storage::Nf4Columns] {
            let rows = table
                .iter()
                .filter(|row| self.of(&row.name) == Some(storage));
            let ids: Vec<_> = rows.map(|row| row.id).collect();
            if !ids.is_empty() {
                model.freeze_as(ParamGroup::from_ids(ids), storage)?;
            }
        }
        Ok(())
    }

    /// The shape in which a weight is held, and the bytes of an element of that.
    pub fn held(&self, row: &ParamInfo) -> (Vec<usize>, u64) {
        match self.of(&row.name) {
            None => (row.shape.clone(), 4),
            Some(Storage::Lossless) => (row.shape.clone(), 2),
            Some(_) => (nf4::packed_shape(row.elements()).to_vec(), 4),
        }
    }

    pub fn bytes(&self, row: &ParamInfo) -> u64 {
        let (shape, size) = self.held(row);
        size * shape.iter().product::<usize>() as u64
    }
}
