//! Which frozen weights are held in less than `f32`.
//!
//! A product with such a weight has a backward pass of its own, which widens the weight again instead of
//! saving a widened copy. The output layer's kernel widens one tile at a time. A layer with an adapter is
//! one op to autodiff, so that in both passes the adapter's product is added as it is computed.
//!
//! A weight in four bits is an ordinary fp32 parameter whose elements are its packed words. So placements,
//! collectives, offloading and checkpoints need no new kind of tensor, and only copy those words. One
//! kernel expands the gathered words and multiplies by the result. Such a model never leaves this crate,
//! so no call of a user's can take the words for numbers.

use std::collections::HashMap;

use burn::tensor::{DType, Device};
use burn_shard::{__private::hold_compact, NamedParams, ParamInfo};
use burn_shard_format::{Storage, nf4};

use super::Pretrained;
use crate::{CausalLm, Error, Quantization, family::WeightLayout};

/// By the first name of the weight.
#[derive(Debug, Default)]
pub(crate) struct Storages(HashMap<String, Storage>);

impl Storages {
    /// For a model from `source` that is frozen as it will stay, and will be on `device`. Only the linear
    /// layers and the two tables know such weights, and the others are small.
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
                (Some(Quantization::Nf4), Some(layout)) if !weight.is_in_adapter => match layout {
                    WeightLayout::OutIn => Storage::Nf4,
                    WeightLayout::InOut => Storage::Nf4Transposed,
                },
                _ if source.file_dtype(weight).is_some_and(stays_half) => Storage::Half,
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
        Ok(hold_compact(model, &|name| self.of(name))?)
    }

    /// The shape in which a weight is held, and the bytes of an element of that.
    pub fn held(&self, row: &ParamInfo) -> (Vec<usize>, u64) {
        match self.of(&row.name) {
            None => (row.shape.clone(), 4),
            Some(Storage::Half) => (row.shape.clone(), 2),
            Some(_) => (nf4::packed_shape(row.elements()).to_vec(), 4),
        }
    }

    pub fn bytes(&self, row: &ParamInfo) -> u64 {
        let (shape, size) = self.held(row);
        size * shape.iter().product::<usize>() as u64
    }
}
