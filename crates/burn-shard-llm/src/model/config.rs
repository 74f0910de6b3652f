//! A model's config, of any family.

use std::sync::Arc;

use burn::tensor::Device;
use burn_shard::NamedParams;

use super::CausalLm;
use crate::family::{AnyFamily, Architecture, Table};

#[derive(Clone, Debug)]
pub(crate) struct ModelConfig {
    pub architecture: Architecture,
    pub family: Arc<dyn AnyFamily>,
}

impl PartialEq for ModelConfig {
    fn eq(&self, other: &Self) -> bool {
        self.architecture == other.architecture && self.family.equals(&*other.family)
    }
}

impl ModelConfig {
    /// The model with lazy parameters, which hold no memory yet. [`ModelConfig::check`] must have passed.
    pub fn init(&self, device: &Device) -> CausalLm {
        let mut model = self.untied(device);
        if self.architecture.tied {
            let [embedding, head] = self.architecture.tables();
            let tied = model.tie(&embedding, &head);
            tied.expect("the two tables are alike");
        }
        model
    }

    /// Finds the mistakes of a family whose backbone is not what its architecture says.
    pub fn check(&self) -> Result<(), String> {
        let embedding = self.architecture.embedding;
        let shape = [self.architecture.vocab_size, self.architecture.width];
        let table = self.untied(&Device::flex()).param_table();
        let table = table.map_err(|error| error.to_string())?;
        if table.get(embedding).is_none_or(|row| row.shape != shape) {
            return Err(format!(
                "its family's backbone has no embedding `{embedding}` of shape {shape:?}"
            ));
        }
        match table.iter().find(|row| row.is_buffer) {
            Some(row) => Err(format!("its family's `{}` is not a float weight", row.name)),
            None => Ok(()),
        }
    }

    /// Like [`ModelConfig::init`], with two tables in any case.
    pub fn untied(&self, device: &Device) -> CausalLm {
        let architecture = &self.architecture;
        CausalLm {
            backbone: self.family.backbone(architecture, device),
            head: Table::new(architecture.vocab_size, architecture.width, device),
            config: self.clone(),
            recompute: false,
        }
    }
}
