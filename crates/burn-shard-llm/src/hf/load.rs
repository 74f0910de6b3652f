//! From a model's files into its parameters, one weight at a time.

use burn::{
    prelude::*,
    tensor::{Bytes, DType, bf16, f16},
};
use burn_shard::{NamedParams, ParamData, Storage};
use burn_shard_format::{Dtype, Storage as SavedStorage, Weights, nf4};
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
        mut model: CausalLm,
        storages: &Storages,
        warn: &mut dyn FnMut(&str),
    ) -> Result<CausalLm, Error> {
        let table = model.param_table()?;
        model.load_params(|name| {
            // Only an adapter's factors are not in the files, and they have values already.
            let (Some(weight), Some(row)) = (self.weight(name), table.get(name)) else {
                return Ok::<_, Error>(None);
            };
            self.check_copies(weight)?;
            let stays_half = storages.of(name) == Some(Storage::Lossless);
            let (data, is_finite) = self.read(weight, Shape::from(&row.shape), stays_half)?;
            if !is_finite {
                warn(&not_finite(&weight.tensors[0]));
            }
            Ok(Some(self.located(weight, data)))
        })?;
        Ok(model)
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

    /// A weight as a checkpoint with this storage would have it, if the model's files have it.
    pub(crate) fn held(
        &self,
        name: &str,
        storage: Option<SavedStorage>,
    ) -> Result<Option<TensorData>, Error> {
        let Some(weight) = self.weight(name) else {
            return Ok(None);
        };
        let shape = &weight.stored[0].shape;
        let (data, _) = self.read(weight, shape.into(), storage == Some(SavedStorage::Half))?;
        let values = || bytemuck::cast_slice(data.as_bytes());
        let words = match storage {
            Some(SavedStorage::Nf4) => nf4::quantize(values()),
            Some(SavedStorage::Nf4Transposed) => {
                nf4::quantize(&nf4::transposed(values(), shape[1]))
            }
            _ => return Ok(Some(data)),
        };
        let shape = nf4::packed_shape(data.num_elements());
        Ok(Some(TensorData::from_bytes_vec(words, shape, DType::U32)))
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

    /// Says where a weight's values lie, for the other hosts.
    fn located(&self, weight: &MappedWeight, data: TensorData) -> ParamData {
        let location = self.files(weight).location(&weight.tensors[0]);
        match location.zip(self.file_dtype(weight)) {
            Some(((path, offset), dtype)) if !self.grows(weight) => {
                ParamData::from(data).found_in(path, offset, dtype)
            }
            _ => data.into(),
        }
    }

    /// A weight in `f32` or in its file's half precision, and whether all its values are finite.
    fn read(
        &self,
        weight: &MappedWeight,
        shape: Shape,
        stays_half: bool,
    ) -> Result<(TensorData, bool), Error> {
        let files = self.files(weight);
        let name = &weight.tensors[0];
        if let Some(dtype) = self
            .file_dtype(weight)
            .filter(|own| stays_half && own.size() == 2)
        {
            let mut bytes = Bytes::from_elems(vec![0u16; shape.num_elements()]);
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
        Ok((TensorData::new(values, shape), is_finite))
    }
}

pub(super) fn not_finite(tensor: &str) -> String {
    format!("`{tensor}` holds a NaN or an infinity")
}

/// Unlike `Iterator::all`, it has no early exit, so it is vectorised.
fn all<T: Copy>(values: &[T], test: impl Fn(T) -> bool) -> bool {
    values.iter().fold(true, |all, value| all & test(*value))
}
