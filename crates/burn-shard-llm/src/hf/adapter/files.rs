//! Writes an adapter's folder for PEFT.

use std::{fs, path::Path};

use burn::prelude::*;
use burn_shard::NamedParams;
use burn_shard_format::{RawTensor, write_noted_weights};
use serde_json::{Value, json};

use super::{
    CONFIG_FILE, WEIGHTS_FILE,
    base::BaseNote,
    factors::{AdaptedLayer, PREFIX, Replaced},
    not_finite_in_adapter,
};
use crate::{
    CausalLm, Error, Lora, Pretrained, error::InFile, family::WeightLayout, hf::write_synced,
};

impl Lora {
    /// Writes the adapters that this added to a model from `base` into a new folder that PEFT loads.
    ///
    /// It also gets the tokenizer and the stop tokens. If `base` has [added
    /// tokens](Pretrained::with_added_tokens), or if any row of the embedding or the output layer is trained,
    /// it gets those tables whole, as when PEFT saves a resized model.
    pub fn export(
        &self,
        model: &CausalLm,
        base: &Pretrained,
        folder: impl AsRef<Path>,
    ) -> Result<(), Error> {
        let table = model.param_table()?;
        let layouts = model.linear_weights();
        let mut targets = Vec::new();
        let mut has_other_rank = false;
        for row in table.iter() {
            if let Some(module) = row.name.strip_suffix(".weight.lora.a") {
                let layout = layouts.get(&format!("{module}.weight")).copied();
                targets.push(AdaptedLayer {
                    module: module.to_owned(),
                    layout: layout.or(Some(WeightLayout::OutIn)),
                    scale: self.scale(),
                });
                has_other_rank |= row.shape[1] != self.rank;
            }
        }
        if targets.is_empty() || has_other_rank {
            return Err(Error::Invalid(format!(
                "the model has no adapters of rank {}",
                self.rank
            )));
        }
        let layers: Vec<_> = targets.iter().map(|target| &target.module).collect();
        let config = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "r": self.rank,
            "lora_alpha": self.alpha,
            "lora_dropout": 0.0,
            "target_modules": layers,
            "fan_in_fan_out": targets.iter().all(AdaptedLayer::is_transposed),
            "bias": "none",
            "inference_mode": true,
        });
        write(model, base, config, &targets, &[], folder.as_ref())
    }
}

/// Writes the factors of `layers` and the `replaced` weights, and makes the folder if need be.
pub(super) fn write(
    model: &CausalLm,
    base: &Pretrained,
    mut config: Value,
    layers: &[AdaptedLayer],
    replaced: &[Replaced],
    folder: &Path,
) -> Result<(), Error> {
    let table = model.param_table()?;
    let id = |param: &str| table.get(param).map(|row| row.id);
    // The weights that are saved whole, and their names in the file.
    let mut params: Vec<_> = replaced.iter().map(|own| own.param.clone()).collect();
    let mut names: Vec<_> = replaced.iter().map(|own| own.tensor.clone()).collect();
    for name in base.architecture().tables() {
        // Rows for added tokens, or for a stop token that the base model never learnt.
        let is_trained = table
            .get(&name)
            .is_some_and(|row| row.trainable_elements() > 0);
        let is_new = base.adapter.is_none() || !params.iter().any(|param| id(param) == id(&name));
        if is_new && (is_trained || !base.added_rows().is_empty()) {
            names.push(format!("{PREFIX}{name}"));
            params.push(name);
        }
    }
    let factor_names = layers
        .iter()
        .flat_map(|layer| ["a", "b"].map(|factor| format!("{}.lora.{factor}", layer.weight())));
    let factors = model.read_params(factor_names)?;
    let (factors, _) = factors.as_chunks::<2>();
    let note = json!(BaseNote::of(model, base, layers, factors)?).to_string();

    let mut tensors = Vec::new();
    let mut add = |name: String, data: TensorData| {
        let values: Vec<f32> = data.iter().collect();
        if !values.iter().all(|value| value.is_finite()) {
            return Err(not_finite_in_adapter(&name));
        }
        tensors.push(RawTensor::from_f32(name, data.shape().to_vec(), &values));
        Ok(())
    };
    for (layer, pair) in layers.iter().zip(factors) {
        for (name, factor) in layer.names().into_iter().zip(pair) {
            add(name, layer.converted(factor.clone()))?;
        }
    }
    for (name, data) in names.into_iter().zip(model.read_params(params)?) {
        add(name, data)?;
    }

    config["base_model_name_or_path"] = json!(base.source.to_string_lossy());
    config["revision"] = json!(base.commit());
    fs::create_dir_all(folder).in_file(folder)?;
    write_noted_weights(&folder.join(WEIGHTS_FILE), tensors, Some(&note))?;
    let config = format!("{config:#}\n");
    write_synced(&folder.join(CONFIG_FILE), config.as_bytes())?;
    base.write_tokenizer(folder)
}
