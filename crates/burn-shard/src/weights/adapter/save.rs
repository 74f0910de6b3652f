//! Writes a module's adapter alone.

use std::{collections::HashSet, path::Path};

use burn::module::Module;
use burn_shard_format::{RawTensor, nf4, replace_file, serialize_weights};
use serde_json::Value;

use super::{
    AdaptedLayer, CONFIG_FILE, DIFFUSERS_FILE, METADATA_KEY, PEFT_FILE, PEFT_PREFIX,
    config::{Config, LayerConfig},
    existing::{OtherComponents, check_peft_files},
};
use crate::{
    Error, PyTorchExport,
    params::{Entry, Params, lora_scales},
    weights::names::paths,
};

impl PyTorchExport {
    /// Writes the module's LoRA adapter, in `f32`, as a folder for `PeftModel.from_pretrained`. It records
    /// each layer's rank and alpha, and replaces any adapter that is there.
    ///
    /// ```
    /// # use burn::{nn::LinearConfig, prelude::*};
    /// # let mesh = burn_shard::Mesh::cpu(3)?;
    /// # let base = mesh.shard(vec![LinearConfig::new(8, 5).init(&mesh.device().autodiff())])?;
    /// # let folder = tempfile::tempdir()?;
    /// use burn::module::Lora;
    /// use burn_shard::{PyTorchExport, WeightFiles};
    ///
    /// let mut model = base.apply_lora(Lora::new(2, 16.0));
    /// let pytorch = PyTorchExport::new().with_key_remapping("^", "layers.")?;
    /// pytorch.save_peft_adapter(&model, &folder)?;
    ///
    /// let files = WeightFiles::open(&folder)?.with_key_remapping(r"^layers\.", "")?;
    /// files.load_adapter(&mut model)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If another weight is trainable, since the adapter would lack what that has learnt. If an adapter is
    /// not on a `Linear` or an `Embedding`, or is not finite. If a file that it would replace is no LoRA
    /// adapter.
    pub fn save_peft_adapter<M: Module>(
        &self,
        module: &M,
        folder: impl AsRef<Path>,
    ) -> Result<(), Error> {
        let (factors, config) = self.adapter(module, PEFT_PREFIX)?;
        let path = folder.as_ref().join(PEFT_FILE);
        check_peft_files(&path)?;
        replace_file(&path, &serialize_weights(&path, factors, None)?)?;
        let config = format!("{:#}\n", Value::Object(config.settings));
        Ok(replace_file(
            &path.with_file_name(CONFIG_FILE),
            config.as_bytes(),
        )?)
    }

    /// Like [`save_peft_adapter`](Self::save_peft_adapter), for diffusers' `load_lora_weights`.
    /// `component` is the module's name in the pipeline, such as `transformer` or `unet`. `path` is a
    /// `.safetensors` file, or else a folder for `pytorch_lora_weights.safetensors`. The other components
    /// that the file already has are kept.
    ///
    /// ```
    /// # use burn::{module::Lora, nn::LinearConfig, prelude::*};
    /// # let model = vec![LinearConfig::new(8, 5).init(&Device::flex())].apply_lora(Lora::new(2, 16.0));
    /// # let folder = tempfile::tempdir()?;
    /// let path = folder.path().join("style.safetensors");
    /// burn_shard::PyTorchExport::new().save_diffusers_adapter(&model, "transformer", path)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn save_diffusers_adapter<M: Module>(
        &self,
        module: &M,
        component: &str,
        path: impl AsRef<Path>,
    ) -> Result<(), Error> {
        if component.is_empty() || component.contains('.') {
            return Err(Error::invalid(format!(
                "{component:?} is not the name of a pipeline's component, such as \"transformer\""
            )));
        }
        let prefix = format!("{component}.");
        let (factors, config) = self.adapter(module, &prefix)?;
        let mut path = path.as_ref().to_owned();
        if path.extension().is_none_or(|own| own != "safetensors") {
            path.push(DIFFUSERS_FILE);
        }
        let OtherComponents {
            mut tensors,
            mut settings,
            mut metadata,
        } = OtherComponents::read(&path, &prefix)?;
        tensors.extend(factors);
        for (key, value) in config.settings {
            settings.insert(format!("{prefix}{key}"), value);
        }
        metadata.insert(METADATA_KEY.to_owned(), Value::Object(settings).to_string());
        let metadata = metadata
            .iter()
            .map(|(key, text)| (key.as_str(), text.as_str()));
        let content = serialize_weights(&path, tensors, metadata)?;
        Ok(replace_file(&path, &content)?)
    }

    fn adapter<M: Module>(
        &self,
        module: &M,
        prefix: &str,
    ) -> Result<(Vec<RawTensor>, Config), Error> {
        let params = Params::of(module)?;
        let paths = paths(module);
        let layers = AdaptedLayer::all_in(&params, &paths, &lora_scales(module, &params))?;
        let saved: HashSet<_> = layers.iter().flat_map(|layer| layer.factors).collect();
        let trainable = params.indices(Entry::is_trainable);
        if let Some(other) = trainable.iter().find(|index| !saved.contains(index)) {
            return Err(params.entries[*other].error(
                "it is trainable, but no part of the adapter: export the `state_dict`, or freeze \
                 it to leave it out",
            ));
        }

        let mut namer = self.namer()?;
        let mut factors = Vec::new();
        let mut configs = Vec::new();
        for layer in layers {
            let name = namer.claim(layer.weight, layer.path)?;
            let Some(name) = name.strip_suffix(".weight") else {
                let problem = format!(
                    "it would be `{name}` in PyTorch, but an adapter needs a name like `LAYER.weight`"
                );
                return Err(Error::param(layer.weight, problem));
            };
            let entries = layer.factors.map(|index| &params.entries[index]);
            for (entry, suffix) in entries.into_iter().zip(layer.suffixes()) {
                factors.push(factor(format!("{prefix}{name}{suffix}"), entry)?);
            }
            configs.push(LayerConfig {
                name: name.to_owned(),
                rank: entries[0].shape[1],
                scale: layer.scale,
            });
        }
        Ok((factors, Config::of(&configs)))
    }
}

fn factor(name: String, entry: &Entry) -> Result<RawTensor, Error> {
    let own: Vec<f32> = entry.value().download()?.iter().collect();
    if !own.iter().all(|value| value.is_finite()) {
        return Err(entry.error("it has values that are not finite"));
    }
    let columns = entry.shape[1];
    let values = nf4::transposed(&own, columns);
    Ok(RawTensor::from_f32(
        name,
        vec![columns, entry.shape[0]],
        &values,
    ))
}
