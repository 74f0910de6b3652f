//! A LoRA adapter in PEFT's files.

mod base;
mod config;
mod factors;
mod files;
mod matching;

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use burn::{
    module::{LoraAdapter, Param, ParamGroup},
    prelude::*,
};
use burn_shard::{NamedParams, upload};
use burn_shard_format::Weights;
use serde_json::{Map, Value};
use xxhash_rust::xxh3::Xxh3;

use super::{Pretrained, TOKENIZER_FILE, load::not_finite, optional_json};
use crate::{CausalLm, Error, Quantization, Setting, error::InFile, lora::attach};
use base::BaseNote;
use config::AdapterConfig;
use factors::{AdaptedLayer, Replaced};

const CONFIG_FILE: &str = "adapter_config.json";
const WEIGHTS_FILE: &str = "adapter_model.safetensors";
pub(super) const FILES: [&str; 2] = [CONFIG_FILE, WEIGHTS_FILE];

#[derive(Debug)]
pub(crate) struct Adapter {
    /// Its config as it was read.
    source: Map<String, Value>,
    pub(super) weights: Weights,
    adapted: Vec<AdaptedLayer>,
    replaced: Vec<Replaced>,
    pub has_dropout: bool,
    /// How the model was held when the adapter was trained.
    quantization: Option<Quantization>,
}

impl Pretrained {
    /// Makes every load apply the adapter in this folder. A tokenizer there replaces the model's.
    pub(crate) fn with_adapter(mut self, folder: Option<&Path>) -> Result<Self, Error> {
        let folder = folder.map(adapter_in).transpose()?;
        self.check_no_other_adapter(folder.as_deref())?;
        let Some(folder) = folder else {
            return Ok(self);
        };
        let config_file = folder.join(CONFIG_FILE);
        let weights_file = folder.join(WEIGHTS_FILE);
        let Value::Object(source) = optional_json(&config_file)? else {
            return Err(Error::file(&config_file, "is not a JSON object"));
        };
        self.warn_of_other_commit(&source);
        let config = AdapterConfig::parse(&source).in_file(&config_file)?;
        let weights = Weights::open(&weights_file)?;
        let base = BaseNote::read(&weights, &folder);
        if base.is_merged_into(&self, &folder)? {
            let problem = format!(
                "is merged into this model already: give the base model as {}",
                Setting::Model
            );
            return Err(Error::file(&folder, problem));
        }
        let refuse = |problem| Error::file(&weights_file, problem);

        let own_size = self.architecture().vocab_size;
        let size = matching::vocab_size(&self.config.model, &weights).unwrap_or(own_size);
        if size != own_size {
            self.set_vocab_size(size);
        }
        let (adapted, replaced) =
            matching::match_up(&config, &self.config.model, &weights, refuse)?;
        let adapter = Adapter {
            source,
            weights,
            adapted,
            replaced,
            has_dropout: config.has_dropout,
            quantization: base.is_nf4.then_some(Quantization::Nf4),
        };

        let tables = self.architecture().tables();
        let was_tied = self.architecture().tied;
        let is_table = |param: &str| tables.iter().any(|table| table == param);
        let has_factors = adapter.adapted.iter().any(|own| is_table(&own.weight()));
        let is_trained = adapter.trained().any(is_table);
        if was_tied && config.keeps_ties && has_factors {
            let problem = "`ensure_weight_tying` is not supported with factors on the embedding or \
                           the output layer";
            return Err(Error::file(&config_file, problem));
        }
        // PEFT changes only the one of the two that the config names.
        if was_tied && !config.keeps_ties && (has_factors || is_trained) {
            self.config.untie();
            self.tensors.untie(tables.clone());
        }
        let is_tied = self.architecture().tied;
        for weight in &mut self.tensors.weights {
            let is_table = tables.contains(&weight.param);
            let is_twin = |table: &&String| is_table && was_tied && **table != weight.param;
            let twin = tables.iter().find(is_twin);
            let tensors = adapter.tensors_of(&weight.param, twin, is_tied);
            if !tensors.is_empty() {
                weight.is_in_adapter = true;
                weight.tensors = tensors;
            } else if is_table && size != own_size {
                return Err(refuse(format!(
                    "has a vocabulary of {size} tokens in place of {own_size}, but no `{}`",
                    weight.param
                )));
            }
        }
        if folder.join(TOKENIZER_FILE).exists() {
            self.tokenizer_folder = folder;
        }
        adapter.check_values()?;
        self.adapter = Some(adapter);
        Ok(self)
    }

    /// Returns the quantization to use: the given one, or else the one that the adapter was trained on.
    pub(crate) fn quantization(&self, given: Option<Quantization>) -> Option<Quantization> {
        let chosen = given.or(self.adapter.as_ref().and_then(|own| own.quantization));
        chosen.filter(|own| *own != Quantization::Off)
    }

    /// transformers applies an adapter that lies beside the weights, but it may have been merged into them.
    fn check_no_other_adapter(&self, given: Option<&Path>) -> Result<(), Error> {
        let is_given =
            given.and_then(|path| path.canonicalize().ok()) == self.folder.canonicalize().ok();
        if is_given || !self.folder.join(CONFIG_FILE).exists() {
            return Ok(());
        }
        let problem = format!(
            "holds an adapter beside its weights: give this folder as {} too, or if the weights \
             include the adapter, remove adapter_config.json",
            Setting::Adapter
        );
        Err(Error::file(&self.folder, problem))
    }

    fn warn_of_other_commit(&self, config: &Map<String, Value>) {
        let revision = config.get("revision").and_then(Value::as_str);
        if let (Some(theirs), Some(ours)) = (revision, self.commit())
            && theirs.len() == ours.len()
            && theirs != ours
        {
            log::warn!(
                "the adapter was trained on the commit {theirs}, but the model is at {ours}"
            );
        }
    }
}

impl Adapter {
    /// Freezes a model, adds the factors, and unfreezes the modules that are trained whole. It
    /// initialises no lazy weight.
    pub fn apply(&self, model: CausalLm) -> Result<CausalLm, Error> {
        let table = model.param_table()?;
        let mut adapters = HashMap::new();
        let shapes: HashMap<_, _> = self.weights.shapes().collect();
        for layer in &self.adapted {
            let device = &table.get(&layer.weight()).expect("it was matched").device;
            let [a, b] = layer.names().map(|name| {
                let data = TensorData::new(self.weights.read_f32(&name)?, shapes[&*name].to_vec());
                Ok::<_, Error>(Param::from_tensor(upload(layer.converted(data), device)?))
            });
            let adapter = LoraAdapter {
                a: a?,
                b: b?,
                scale: layer.scale,
            };
            adapters.insert(layer.weight(), adapter);
        }
        let mut model = attach(model, adapters)?;
        let id = |param| Some(table.get(param)?.id);
        let trained: Vec<_> = self.trained().filter_map(id).collect();
        if !trained.is_empty() {
            model.unfreeze_matching(ParamGroup::from_ids(trained))?;
        }
        Ok(model)
    }

    /// Writes it again with a model's values, into a folder that PEFT loads.
    pub fn export(&self, model: &CausalLm, base: &Pretrained, folder: &Path) -> Result<(), Error> {
        let config = Value::Object(self.source.clone());
        files::write(model, base, config, &self.adapted, &self.replaced, folder)
    }

    /// Equal for adapters that compute the same and train the same weights. It reads all the values.
    pub fn fingerprint(&self) -> Result<u64, Error> {
        let mut hasher = Xxh3::new();
        for AdaptedLayer { scale, .. } in &self.adapted {
            hasher.update(&scale.to_le_bytes());
        }
        for param in self.trained() {
            hasher.update(param.as_bytes());
        }
        for (name, _) in self.weights.shapes() {
            hasher.update(name.as_bytes());
            self.weights
                .stream_f32(name, |block| hasher.update(bytemuck::cast_slice(block)))?;
        }
        Ok(hasher.digest())
    }

    /// Fails on a tensor that holds anything but finite floats.
    fn check_values(&self) -> Result<(), Error> {
        for (name, _) in self.weights.shapes() {
            let mut is_finite = true;
            self.weights.stream_f32(name, |block| {
                is_finite &= block.iter().all(|x| x.is_finite())
            })?;
            if !is_finite {
                return Err(not_finite_in_adapter(name));
            }
        }
        Ok(())
    }

    /// Returns what the product of the factors is multiplied by, for each weight that has any.
    pub fn scales(&self) -> HashMap<String, f64> {
        let entry = |layer: &AdaptedLayer| (layer.weight(), layer.scale);
        self.adapted.iter().map(entry).collect()
    }

    /// The size of its weights in `f32`.
    pub fn bytes(&self) -> u64 {
        let elements = |(_, shape): (_, &[usize])| shape.iter().product::<usize>() as u64;
        4 * self.weights.shapes().map(elements).sum::<u64>()
    }

    /// Its tensors that hold all of a weight. `twin` is the weight that the base model ties to it.
    fn tensors_of(&self, param: &str, twin: Option<&String>, stays_tied: bool) -> Vec<String> {
        let find = |param: &str| self.replaced.iter().find(|own| own.param == param);
        let own = find(param);
        let other = twin.and_then(|twin| find(twin));
        // Once the two are untied, the twin serves only if it is an untrained copy.
        let other = other.filter(|other| stays_tied || own.is_none() && !other.is_trained);
        let found = own.into_iter().chain(other);
        found.map(|found| found.tensor.clone()).collect()
    }

    fn trained(&self) -> impl Iterator<Item = &str> {
        let trained = self.replaced.iter().filter(|own| own.is_trained);
        trained.map(|own| own.param.as_str())
    }
}

fn not_finite_in_adapter(tensor: &str) -> Error {
    Error::NonFinite(format!("the adapter's {}", not_finite(tensor)))
}

fn adapter_in(path: &Path) -> Result<PathBuf, Error> {
    let has = |name: &str| path.join(name).exists();
    let problem = match has(CONFIG_FILE) {
        _ if !path.is_dir() => "is not a folder: name the one that has adapter_config.json",
        // A run's folder means the adapter that it made.
        false if path.join("adapter").join(CONFIG_FILE).exists() => {
            return adapter_in(&path.join("adapter"));
        }
        false => "has no adapter_config.json",
        true if has(WEIGHTS_FILE) => return Ok(path.to_owned()),
        true if has("adapter_model.bin") => {
            "has pickled weights, which cannot be read: save them again as safetensors"
        }
        true => "has no adapter_model.safetensors",
    };
    Err(Error::file(path, problem))
}
