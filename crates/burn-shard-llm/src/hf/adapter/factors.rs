//! The two factors of a weight, as Burn and as PEFT keep them.

use std::path::Path;

use burn::prelude::*;
use burn_shard::NamedParams;
use burn_shard_format::write_weights;
use serde_json::Value;

use super::{CONFIG_FILE, WEIGHTS_FILE};
use crate::{CausalLm, Error, error::InFile, family::Layout, hf::write_synced};

/// What PEFT puts before a model's own names.
pub(super) const PREFIX: &str = "base_model.model.";

/// A name in the adapter's file, a shape, and values.
pub(crate) type Saved = (String, Vec<usize>, Vec<f32>);

/// A module that has factors.
#[derive(Clone, Debug)]
pub(crate) struct Target {
    /// Its path, without `.weight`.
    pub module: String,
    /// `None` for the embedding. The output layer is a linear one.
    pub layout: Option<Layout>,
}

impl Target {
    pub fn weight(&self) -> String {
        format!("{}.weight", self.module)
    }

    /// PEFT's names for the factors `a` and `b`, whose product has the weight's shape.
    pub(super) fn names(&self) -> [String; 2] {
        let ends = match self.layout {
            Some(Layout::OutIn) => ["lora_B.weight", "lora_A.weight"],
            Some(Layout::InOut) => ["lora_A.weight", "lora_B.weight"],
            None => ["lora_embedding_A", "lora_embedding_B"],
        };
        ends.map(|end| format!("{PREFIX}{}.{end}", self.module))
    }

    /// Whether PEFT keeps each factor transposed.
    pub fn is_transposed(&self) -> bool {
        self.layout != Some(Layout::OutIn)
    }

    /// From either side's layout of a factor to the other's.
    pub(super) fn converted(&self, factor: TensorData) -> TensorData {
        match self.is_transposed() {
            true => Tensor::<2>::from_data(factor, &Device::flex())
                .transpose()
                .into_data(),
            false => factor,
        }
    }

    /// A model's factors, for PEFT.
    pub fn saved(&self, model: &CausalLm) -> Result<[Saved; 2], Error> {
        let saved = |ours: &str, theirs: String| {
            let factor =
                self.converted(model.read_param(format!("{}.lora.{ours}", self.weight()))?);
            Ok::<_, Error>((theirs, factor.shape().to_vec(), factor.iter().collect()))
        };
        let [a, b] = self.names();
        Ok([saved("a", a)?, saved("b", b)?])
    }
}

/// A whole weight of a model for PEFT, under a name that follows the prefix.
pub(crate) fn saved_whole(model: &CausalLm, param: &str, name: &str) -> Result<Saved, Error> {
    let data = model.read_param(param)?;
    Ok((
        format!("{PREFIX}{name}"),
        data.shape().to_vec(),
        data.iter().collect(),
    ))
}

/// Writes an adapter's two files into a folder, which it makes if need be.
pub(crate) fn write_adapter(folder: &Path, config: &Value, tensors: &[Saved]) -> Result<(), Error> {
    std::fs::create_dir_all(folder).in_file(folder)?;
    write_weights(&folder.join(WEIGHTS_FILE), tensors)?;
    write_synced(
        &folder.join(CONFIG_FILE),
        format!("{config:#}\n").as_bytes(),
    )
}
