//! From a model's files into its parameters, one weight at a time.

use std::{collections::HashMap, slice};

use burn::{
    backend::DispatchTensor,
    module::{ModuleMapper, Param, ParamId},
    prelude::*,
    tensor::{DType, bf16, f16},
};
use burn_shard::__private::upload_from;
use burn_shard_backend::{Source, zeroed};
use burn_shard_format::{Dtype, Storage, Weights, nf4};
use xxhash_rust::xxh3::Xxh3;

use super::{Pretrained, Storages, tensors::MappedWeight};
use crate::{CausalLm, Error, Quantization};

impl Pretrained {
    /// The model with lazy weights, and with any adapter.
    pub(crate) fn lazy(&self, device: &Device) -> Result<CausalLm, Error> {
        let model = self.config.model.init(device);
        match &self.adapter {
            Some(adapter) => adapter.apply(model),
            None => Ok(model),
        }
    }

    /// Like [`Pretrained::load_frozen`], with a warning for each tensor that is not finite.
    pub(crate) fn load_compact(
        &self,
        device: &Device,
        quantization: Option<Quantization>,
        warn: &mut dyn FnMut(&str),
    ) -> Result<CausalLm, Error> {
        let mut model = self.lazy(device)?.no_grad();
        let storages = Storages::new(self, &model, quantization, device)?;
        storages.mark(&mut model)?;
        self.fill(model, &storages, warn)
    }

    /// Gives the weights of a [lazy](Pretrained::lazy) model their values. What is frozen stays so.
    pub(crate) fn fill(
        &self,
        model: CausalLm,
        storages: &Storages,
        warn: &mut dyn FnMut(&str),
    ) -> Result<CausalLm, Error> {
        let mut loader = Loader {
            source: self,
            storages,
            warn,
            pending: self.tensors.weights.iter(),
            loaded: HashMap::new(),
            error: None,
        };
        let model = model.map(&mut loader);
        loader.error.map_or(Ok(model), Err)
    }

    /// Checks what the fingerprint does not read: tied copies, and the tensors that only an export has.
    pub(crate) fn check_weights(&self) -> Result<(), Error> {
        for weight in &self.tensors.weights {
            self.check_copies(weight)?;
        }
        for extra in &self.tensors.extras {
            self.weights.read_f32(&extra.name)?;
        }
        Ok(())
    }

    /// Equal for folders with the same values, in whatever files and dtype. It reads them all, and fails
    /// on one that is not finite, which no run could save or export.
    pub(crate) fn fingerprint(&self) -> Result<u64, Error> {
        let mut hasher = Xxh3::new();
        for weight in &self.tensors.weights {
            let name = &weight.tensors[0];
            if !self.hash(weight, name, &mut hasher)? {
                return Err(Error::file(&self.folder, not_finite(name)));
            }
        }
        Ok(hasher.digest())
    }

    /// Returns a weight's dtype in its file, if that is `f32`, `f16` or `bf16`.
    pub(super) fn file_dtype(&self, weight: &MappedWeight) -> Option<DType> {
        match self.files(weight).dtype(&weight.tensors[0])? {
            Dtype::F32 => Some(DType::F32),
            Dtype::F16 => Some(DType::F16),
            Dtype::BF16 => Some(DType::BF16),
            _ => None,
        }
    }

    /// Whether a weight gets rows for added tokens.
    pub(super) fn grows(&self, weight: &MappedWeight) -> bool {
        !self.added_rows().is_empty() && self.architecture().tables().contains(&weight.param)
    }

    /// Gives `take` the rows that the output layer has in its file, each with its index.
    pub(super) fn each_output_row(&self, mut take: impl FnMut(usize, &[f32])) -> Result<(), Error> {
        let architecture = self.architecture();
        let [embedding, head] = architecture.tables();
        let weight = self.weight(if architecture.tied { &embedding } else { &head });
        let weight = weight.expect("the model has an output layer");
        let mut index = 0;
        let mut pending = Vec::new();
        self.files(weight).stream_f32(&weight.tensors[0], |block| {
            pending.extend_from_slice(block);
            let whole = pending.len() - pending.len() % architecture.width;
            for row in pending[..whole].chunks(architecture.width) {
                take(index, row);
                index += 1;
            }
            pending.drain(..whole);
        })?;
        Ok(())
    }

    /// A weight as a load would hold it, if the model's files have it.
    pub(crate) fn held(
        &self,
        name: &str,
        storage: Option<Storage>,
    ) -> Result<Option<TensorData>, Error> {
        let Some(weight) = self.weight(name) else {
            return Ok(None);
        };
        let (data, _) = self.read(weight, Shape::from(&weight.stored[0].shape), storage)?;
        Ok(Some(data))
    }

    fn weight(&self, name: &str) -> Option<&MappedWeight> {
        self.tensors.weights.iter().find(|own| own.param == name)
    }

    fn files(&self, weight: &MappedWeight) -> &Weights {
        match &self.adapter {
            Some(adapter) if weight.is_in_adapter => &adapter.weights,
            _ => &self.weights,
        }
    }

    /// Adds a tensor's values to the hasher, and says whether all are finite.
    fn hash(&self, weight: &MappedWeight, tensor: &str, hasher: &mut Xxh3) -> Result<bool, Error> {
        let mut is_finite = true;
        self.files(weight).stream_f32(tensor, |block| {
            hasher.update(bytemuck::cast_slice(block));
            is_finite &= all(block, f32::is_finite);
        })?;
        Ok(is_finite)
    }

    fn check_copies(&self, weight: &MappedWeight) -> Result<(), Error> {
        let digest = |tensor| {
            let mut hasher = Xxh3::new();
            self.hash(weight, tensor, &mut hasher)
                .map(|_| hasher.digest128())
        };
        match &weight.tensors[..] {
            [first, copy] if digest(first)? != digest(copy)? => Err(Error::file(
                &self.folder,
                format!(
                    "the config ties `{copy}` to `{first}`, but their values differ: set \
                     `tie_word_embeddings` to false, or remove one of them"
                ),
            )),
            _ => Ok(()),
        }
    }

    /// Where a weight lies, for the other hosts.
    fn source_of(&self, weight: &MappedWeight, shape: &Shape) -> Option<Source> {
        let (path, offset) = self.files(weight).location(&weight.tensors[0])?;
        let source = Source::new(self.file_dtype(weight)?, 0);
        Some(source.with_slice(0..shape[0], path, offset))
    }

    /// A weight as it is to be held, and whether all its values are finite.
    fn read(
        &self,
        weight: &MappedWeight,
        shape: Shape,
        storage: Option<Storage>,
    ) -> Result<(TensorData, bool), Error> {
        let files = self.files(weight);
        let name = &weight.tensors[0];
        if let (Some(Storage::Half), Some(dtype)) = (storage, self.file_dtype(weight)) {
            let mut bytes = zeroed(&shape, dtype);
            files.read_into(name, &mut bytes)?;
            let is_finite = match dtype {
                DType::F16 => all(bytemuck::cast_slice(&bytes), f16::is_finite),
                _ => all(bytemuck::cast_slice(&bytes), bf16::is_finite),
            };
            return Ok((TensorData::from_bytes(bytes, shape, dtype), is_finite));
        }
        let mut values = files.read_f32(name)?;
        let is_finite = all(&values, f32::is_finite);
        if self.grows(weight) {
            self.added_tokens.grow(&mut values, shape[1]);
        }
        if storage == Some(Storage::Nf4Transposed) {
            let columns = (0..shape[1]).map(|column| values[column..].iter().step_by(shape[1]));
            values = columns.flatten().copied().collect();
        }
        if !storage.is_some_and(Storage::is_quantized) {
            return Ok((TensorData::new(values, shape), is_finite));
        }
        let shape = nf4::packed_shape(values.len());
        let data = TensorData::from_bytes_vec(nf4::quantize(&values), shape, DType::F32);
        Ok((data, is_finite))
    }
}

pub(super) fn not_finite(tensor: &str) -> String {
    format!("`{tensor}` holds a NaN or an infinity")
}

/// Unlike `Iterator::all`, it has no early exit, so it is vectorised.
fn all<T: Copy>(values: &[T], test: impl Fn(T) -> bool) -> bool {
    values.iter().fold(true, |all, value| all & test(*value))
}

struct Loader<'a> {
    source: &'a Pretrained,
    storages: &'a Storages,
    warn: &'a mut dyn FnMut(&str),
    pending: slice::Iter<'a, MappedWeight>,
    /// For the second field of a tied weight.
    loaded: HashMap<ParamId, DispatchTensor>,
    error: Option<Error>,
}

impl Loader<'_> {
    fn next<const D: usize>(&mut self, param: &Param<Tensor<D>>) -> Result<Tensor<D>, Error> {
        let weight = self.pending.next().expect("every weight was matched");
        let (shape, device) = (param.lazy_shape(), param.lazy_device());
        let storage = self.storages.of(&weight.param);
        self.source.check_copies(weight)?;
        let is_as_in_file =
            !self.source.grows(weight) && !storage.is_some_and(Storage::is_quantized);
        let source = self.source.source_of(weight, &shape);
        let source = source.filter(|_| is_as_in_file);
        let (data, is_finite) = self.source.read(weight, shape, storage)?;
        if !is_finite {
            (self.warn)(&not_finite(&weight.tensors[0]));
        }
        // Tied fields must share one leaf. The load turns this off again for a frozen weight.
        let is_leaf = device.is_autodiff() && storage.is_none();
        Ok(upload_from(data, source, &device)?.set_require_grad(is_leaf))
    }
}

impl ModuleMapper for Loader<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        // Only an adapter's factors have values already.
        if param.is_initialized() {
            return param;
        }
        let id = param.id;
        if self.error.is_none() && !self.loaded.contains_key(&id) {
            match self.next(&param) {
                Ok(tensor) => {
                    self.loaded.insert(id, tensor.into_dispatch());
                }
                Err(error) => self.error = Some(error),
            }
        }
        match self.loaded.get(&id) {
            Some(tensor) => param.transform_for_load(Tensor::from_dispatch(tensor.clone()), id),
            None => param,
        }
    }
}
