use std::{collections::HashMap, slice};

use burn::{
    backend::DispatchTensor,
    module::{ModuleMapper, Param, ParamId},
    prelude::*,
    tensor::DType,
};
use burn_shard::__private::upload_from;
use burn_shard_backend::Source;
use burn_shard_format::Dtype;
use xxhash_rust::xxh3::Xxh3;

use super::{Pretrained, tensors::Weight};
use crate::{CausalLm, Error};

impl Pretrained {
    fn read_weight(&self, weight: &Weight) -> Result<Vec<f32>, Error> {
        let (first, copies) = weight.stored.split_first().expect("none is missing");
        let values = self.weights.read_f32(&first.name)?;
        for copy in copies {
            let other = self.weights.read_f32(&copy.name)?;
            if bits(&other) != bits(&values) {
                let problem = format!(
                    "the config ties `{}` to `{}`, but their values differ: set \
                     `tie_word_embeddings` to false, or remove one of them",
                    copy.name, first.name
                );
                return Err(Error::file(&self.folder, problem));
            }
        }
        Ok(values)
    }

    /// Where a weight lies, for the other hosts.
    fn source_of(&self, weight: &Weight, shape: &Shape) -> Option<Source> {
        let name = &weight.stored[0].name;
        let dtype = match self.weights.dtype(name)? {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            _ => return None,
        };
        let (path, offset) = self.weights.location(name)?;
        Some(Source::new(dtype, 0).with_slice(0..shape[0], path, offset))
    }

    /// Fails where loading or exporting would, and reads only the weights that it must.
    pub(crate) fn check_weights(&self) -> Result<(), Error> {
        for weight in &self.tensors.weights {
            let dtype = self.weights.dtype(&weight.stored[0].name);
            let is_usual = matches!(dtype, Some(Dtype::F32 | Dtype::F16 | Dtype::BF16));
            if weight.stored.len() > 1 || !is_usual {
                self.read_weight(weight)?;
            }
        }
        for extra in &self.tensors.extras {
            self.weights.read_f32(&extra.name)?;
        }
        Ok(())
    }

    /// Equal for folders with the same values, in whatever files and dtype. It reads them all.
    pub(crate) fn fingerprint(&self) -> Result<u64, Error> {
        let mut hasher = Xxh3::new();
        for weight in &self.tensors.weights {
            hasher.update(bits(&self.weights.read_f32(&weight.stored[0].name)?));
        }
        Ok(hasher.digest())
    }
}

fn bits(values: &[f32]) -> &[u8] {
    bytemuck::cast_slice(values)
}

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
        let mut values = self.source.read_weight(weight)?;
        if !values.iter().all(|value| value.is_finite()) {
            (self.non_finite)(&weight.stored[0].name);
        }
        let mut source = self.source.source_of(weight, &shape);
        let is_table = self.source.architecture().tables().contains(&weight.param);
        if is_table && !self.source.added_rows().is_empty() {
            self.source.added_tokens.grow(&mut values, shape[1]);
            source = None;
        }
        let tensor = upload_from(TensorData::new(values, shape), source, self.device)?;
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
