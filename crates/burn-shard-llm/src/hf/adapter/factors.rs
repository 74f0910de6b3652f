//! The two factors of a weight, as Burn and as PEFT keep them.

use burn::prelude::*;

use crate::family::WeightLayout;

/// What PEFT puts before a model's own names.
pub(super) const PREFIX: &str = "base_model.model.";

/// A module that has factors.
#[derive(Clone, Debug)]
pub(crate) struct AdaptedLayer {
    /// Its path, without `.weight`.
    pub module: String,
    /// `None` for the embedding. The output layer is a linear one.
    pub layout: Option<WeightLayout>,
}

impl AdaptedLayer {
    pub fn weight(&self) -> String {
        format!("{}.weight", self.module)
    }

    /// PEFT's names for the factors `a` and `b`, whose product has the weight's shape.
    pub(super) fn names(&self) -> [String; 2] {
        let ends = match self.layout {
            Some(WeightLayout::OutIn) => ["lora_B.weight", "lora_A.weight"],
            Some(WeightLayout::InOut) => ["lora_A.weight", "lora_B.weight"],
            None => ["lora_embedding_A", "lora_embedding_B"],
        };
        ends.map(|end| format!("{PREFIX}{}.{end}", self.module))
    }

    /// Whether PEFT keeps each factor transposed.
    pub fn is_transposed(&self) -> bool {
        self.layout != Some(WeightLayout::OutIn)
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
}
