//! Writes an adapter's folder for PEFT.

use std::{fs, path::Path};

use burn::prelude::*;
use burn_shard::{__private::read_params, NamedParams};
use burn_shard_format::write_noted_weights;
use serde_json::{Value, json};

use super::{
    CONFIG_FILE, WEIGHTS_FILE,
    base::BaseNote,
    factors::{AdaptedLayer, PREFIX},
};
use crate::{CausalLm, Error, Pretrained, error::InFile, hf::write_synced};

pub(crate) struct AdapterFiles {
    pub config: Value,
    /// Each with the scale of its factors' product.
    pub targets: Vec<(AdaptedLayer, f64)>,
    /// The weights that are saved whole, each with its name in the file.
    pub whole: Vec<(String, String)>,
}

impl AdapterFiles {
    /// Makes the folder if need be.
    pub fn write(
        mut self,
        model: &CausalLm,
        base: &Pretrained,
        folder: &Path,
    ) -> Result<(), Error> {
        let table = model.param_table()?;
        for name in base.architecture().tables() {
            // Rows for added tokens, or for a stop token that the base model never learnt.
            let is_trained = table
                .get(&name)
                .is_some_and(|row| row.trainable_elements() > 0);
            let is_saved = |param: &String| {
                table.get(param).map(|row| row.id) == table.get(&name).map(|row| row.id)
            };
            let is_new =
                base.adapter.is_none() || !self.whole.iter().any(|(param, _)| is_saved(param));
            if is_new && (is_trained || !base.added_rows().is_empty()) {
                self.whole.push((name.clone(), format!("{PREFIX}{name}")));
            }
        }
        let factor_names = self.targets.iter().flat_map(|(target, _)| {
            ["a", "b"].map(|factor| format!("{}.lora.{factor}", target.weight()))
        });
        let factors = read_params(model, &Vec::from_iter(factor_names))?;
        let (factors, _) = factors.as_chunks::<2>();
        let note = json!(BaseNote::of(model, base, &self.targets, factors)?).to_string();

        let mut tensors = Vec::new();
        let mut add = |name: String, data: TensorData| {
            let values: Vec<f32> = data.iter().collect();
            if !values.iter().all(|value| value.is_finite()) {
                return Err(Error::NonFinite(format!(
                    "the adapter's `{name}` holds a NaN or an infinity"
                )));
            }
            tensors.push((name, data.shape().to_vec(), values));
            Ok(())
        };
        for ((target, _), pair) in self.targets.iter().zip(factors) {
            for (name, factor) in target.names().into_iter().zip(pair) {
                add(name, target.converted(factor.clone()))?;
            }
        }
        let (params, names): (Vec<_>, Vec<_>) = self.whole.into_iter().unzip();
        for (name, data) in names.into_iter().zip(read_params(model, &params)?) {
            add(name, data)?;
        }

        self.config["base_model_name_or_path"] = json!(base.source().to_string_lossy());
        self.config["revision"] = json!(base.commit());
        fs::create_dir_all(folder).in_file(folder)?;
        write_noted_weights(&folder.join(WEIGHTS_FILE), &tensors, Some(&note))?;
        write_synced(
            &folder.join(CONFIG_FILE),
            format!("{:#}\n", self.config).as_bytes(),
        )?;
        base.write_tokenizer(folder)
    }
}
