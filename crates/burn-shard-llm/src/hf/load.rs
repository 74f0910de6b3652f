use std::{collections::HashMap, slice};

use burn::{
    backend::DispatchTensor,
    module::{ModuleMapper, Param, ParamId},
    prelude::*,
};

use super::{Pretrained, tensors::Weight};
use crate::{CausalLm, Error};

pub(super) fn load(
    source: &Pretrained,
    device: &Device,
    non_finite: &mut dyn FnMut(&str),
) -> Result<CausalLm, Error> {
    let mut loader = Loader {
        source,
        device,
        non_finite,
        pending: source.tensors.weights.iter(),
        loaded: HashMap::new(),
        error: None,
    };
    let model = source.config.model.init(device).map(&mut loader);
    loader.error.map_or(Ok(model), Err)
}

struct Loader<'a> {
    source: &'a Pretrained,
    device: &'a Device,
    non_finite: &'a mut dyn FnMut(&str),
    pending: slice::Iter<'a, Weight>,
    /// For the second field of a tied weight.
    loaded: HashMap<ParamId, DispatchTensor>,
    error: Option<Error>,
}

impl Loader<'_> {
    fn next<const D: usize>(&mut self, shape: Shape) -> Result<Tensor<D>, Error> {
        let weight = self.pending.next().expect("every weight was matched");
        let (first, copies) = weight.stored.split_first().expect("none is missing");
        let values = self.source.weights.read_f32(&first.name)?;
        for copy in copies {
            let other = self.source.weights.read_f32(&copy.name)?;
            if !other
                .iter()
                .map(|v| v.to_bits())
                .eq(values.iter().map(|v| v.to_bits()))
            {
                let problem = format!(
                    "the config ties `{}` to `{}`, but their values differ: set \
                     `tie_word_embeddings` to false, or remove one of them",
                    copy.name, first.name
                );
                return Err(Error::file(&self.source.folder, problem));
            }
        }
        if !values.iter().all(|value| value.is_finite()) {
            (self.non_finite)(&first.name);
        }

        let tensor = burn_shard::upload(TensorData::new(values, shape), self.device)?;
        Ok(tensor.set_require_grad(self.device.is_autodiff()))
    }
}

impl ModuleMapper for Loader<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let id = param.id;
        if self.error.is_none() && !self.loaded.contains_key(&id) {
            match self.next::<D>(param.lazy_shape()) {
                Ok(tensor) => drop(self.loaded.insert(id, tensor.into_dispatch())),
                Err(error) => self.error = Some(error),
            }
        }
        match self.loaded.get(&id) {
            Some(tensor) => param.transform_for_load(Tensor::from_dispatch(tensor.clone()), id),
            None => param,
        }
    }
}
