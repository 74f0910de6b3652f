//! LoRA adapters as PEFT and diffusers store them.
//!
//! Burn adds `scale × a × b` to a weight of `[inputs, outputs]`. PEFT's `A` and `B` are the transposes
//! of `a` and `b`, also for an embedding.

mod config;
mod existing;
mod load;
mod save;

use std::collections::HashMap;

use burn::store::{ModuleAdapter, ModuleContext, PyTorchToBurnAdapter};
use burn_pack::Tensor as Stored;
use serde_json::{Map, Value};

use super::names::{FieldPath, Paths};
use crate::{
    Error,
    compat::modules::LINEAR,
    params::{ParamSlot, Params},
};

pub(super) const PEFT_FILE: &str = "adapter_model.safetensors";
pub(super) const DIFFUSERS_FILE: &str = "pytorch_lora_weights.safetensors";
const CONFIG_FILE: &str = "adapter_config.json";
/// What PEFT puts before each name.
const PEFT_PREFIX: &str = "base_model.model.";
/// What follows a layer's name in those of its `A` and `B`.
const LINEAR_FACTORS: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];
const EMBEDDING_FACTORS: [&str; 2] = [".lora_embedding_A", ".lora_embedding_B"];
/// The key in a file's metadata under which diffusers keeps the config.
const METADATA_KEY: &str = "lora_adapter_metadata";

/// A layer of the module that has an adapter.
struct AdaptedLayer<'a> {
    /// The name of its weight.
    weight: &'a str,
    path: &'a FieldPath,
    /// The indices of the entries of `a` and `b`.
    factors: [usize; 2],
    scale: f64,
}

impl<'a> AdaptedLayer<'a> {
    fn all_in(
        params: &'a Params,
        paths: &'a Paths,
        scales: &HashMap<String, f64>,
    ) -> Result<Vec<Self>, Error> {
        let mut indices = HashMap::new();
        for (index, entry) in params.entries.iter().enumerate() {
            indices.extend(entry.names().map(|name| (name, index)));
        }
        let mut layers = Vec::new();
        for (_, field) in params.fields().filter(|(_, f)| f.slot == ParamSlot::Lora) {
            let weight = field.name.as_str();
            let path = &paths[weight];
            if !path.is_linear_weight() && !path.is_embedding_weight() {
                return Err(Error::param(
                    weight,
                    "it has an adapter, but PEFT has names only for those of a `Linear` or an \
                     `Embedding`: leave it out with `Lora::set_param_group`, or merge the adapters",
                ));
            }
            let Some(&scale) = scales.get(weight) else {
                let problem =
                    "Burn hides its adapter's scale in a module with other reparameterizations";
                return Err(Error::param(weight, problem));
            };
            layers.push(Self {
                weight,
                path,
                factors: ["a", "b"].map(|own| indices[format!("{weight}.lora.{own}").as_str()]),
                scale,
            });
        }
        if layers.is_empty() {
            return Err(Error::invalid(
                "the module has no adapter: call `apply_lora` first",
            ));
        }
        Ok(layers)
    }

    fn suffixes(&self) -> [&'static str; 2] {
        match self.path.is_linear_weight() {
            true => LINEAR_FACTORS,
            false => EMBEDDING_FACTORS,
        }
    }
}

fn parse(text: &str) -> Result<Map<String, Value>, String> {
    let settings = serde_json::from_str(text.trim_start_matches('\u{feff}'));
    settings.map_err(|error| format!("is not an adapter's config: {error}"))
}

/// Splits a factor's name into its layer's and the rest.
fn split_factor(name: &str) -> Option<(&str, &'static str)> {
    let mut suffixes = LINEAR_FACTORS.into_iter().chain(EMBEDDING_FACTORS);
    suffixes.find_map(|suffix| Some((name.strip_suffix(suffix)?, suffix)))
}

/// Splits a name after its first dot. A pipeline puts the component before each key of its config, and a
/// lone model puts nothing.
fn split_component(name: &str) -> (&str, &str) {
    name.split_at(name.find('.').map_or(0, |dot| dot + 1))
}

/// Transposes a matrix when it is read, as `burn-store` does the weight of a linear layer.
fn transposed(mut matrix: Stored) -> Stored {
    let name = std::mem::replace(&mut matrix.name, "weight".to_owned());
    let mut matrix = PyTorchToBurnAdapter.adapt(matrix, ModuleContext::new(&[LINEAR.to_owned()]));
    matrix.name = name;
    matrix
}
