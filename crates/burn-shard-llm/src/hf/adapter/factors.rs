//! The two factors of a weight, as Burn and as PEFT keep them.

use burn::prelude::*;

use crate::family::WeightLayout;

/// What PEFT puts before a model's own names.
pub(super) const PREFIX: &str = "base_model.model.";

/// A module that has factors.
#[derive(Clone, Debug)]
pub(super) struct AdaptedLayer {
    /// Its path, without `.weight`.
    pub module: String,
    /// `None` for the embedding. The output layer is a linear one.
    pub layout: Option<WeightLayout>,
    /// Multiplies the product of the factors.
    pub scale: f64,
}

/// A weight that an adapter holds whole.
#[derive(Clone, Debug)]
pub(super) struct Replaced {
    pub param: String,
    /// Its name in the adapter's file.
    pub tensor: String,
    /// Whether it is one of the `modules_to_save`. Otherwise it is a resized table, and stays frozen.
    pub is_trained: bool,
}

impl AdaptedLayer {
    pub fn weight(&self) -> String {
        format!("{}.weight", self.module)
    }

    /// PEFT's names for the factors `a` and `b`, whose product has the weight's shape.
    pub fn names(&self) -> [String; 2] {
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
    pub fn converted(&self, factor: TensorData) -> TensorData {
        if !self.is_transposed() {
            return factor;
        }
        let factor = Tensor::<2>::from_data(factor, &Device::flex());
        factor.transpose().into_data()
    }
}
