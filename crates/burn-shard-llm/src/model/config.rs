//! A model's config, of any family.

use std::{any::Any, fmt::Debug, panic::RefUnwindSafe, sync::Arc};

use burn::tensor::Device;
use burn_shard::NamedParams;
use serde_json::{Map, Value};

use super::{
    CausalLm,
    backbone::{Backbone, erased},
};
use crate::family::{Architecture, ConfigError, ConfigJson, Family, Table};

#[derive(Clone, Debug)]
pub(crate) struct ModelConfig {
    pub architecture: Architecture,
    family: Arc<dyn AnyFamily>,
}

trait AnyFamily: Any + Debug + Send + Sync + RefUnwindSafe {
    fn backbone(&self, architecture: &Architecture, device: &Device) -> Backbone;
    fn ignores_tensor(&self, name: &str) -> bool;
    fn amend_export(&self, json: &mut Map<String, Value>);
    fn equals(&self, other: &dyn Any) -> bool;
}

impl<F: Family> AnyFamily for F {
    fn backbone(&self, architecture: &Architecture, device: &Device) -> Backbone {
        erased(self.clone(), self.init(architecture, device))
    }

    fn ignores_tensor(&self, name: &str) -> bool {
        F::ignores(name)
    }

    fn amend_export(&self, json: &mut Map<String, Value>) {
        self.export(json);
    }

    fn equals(&self, other: &dyn Any) -> bool {
        other.downcast_ref() == Some(self)
    }
}

impl PartialEq for ModelConfig {
    fn eq(&self, other: &Self) -> bool {
        self.architecture == other.architecture && self.family.equals(&*other.family)
    }
}

impl ModelConfig {
    pub fn read<F: Family>(json: ConfigJson<'_>, model_type: &str) -> Result<Self, ConfigError> {
        let (architecture, family) = F::read(json)?;
        if let Some(class) = json.get("architectures").and_then(|list| list[0].as_str())
            && !F::has_class(model_type, class)
        {
            return Err(ConfigError::new(format!(
                "the architecture `{class}` is not a causal `{model_type}` model"
            )));
        }
        Ok(Self {
            architecture,
            family: Arc::new(family),
        })
    }

    /// The model with lazy parameters, which hold no memory yet. [`ModelConfig::check`] must have passed.
    pub fn init(&self, device: &Device) -> CausalLm {
        let mut model = self.untied(device);
        if self.architecture.tied {
            let [embedding, head] = self.architecture.tables();
            model
                .tie(&embedding, &head)
                .expect("the two tables are alike");
        }
        model
    }

    /// Finds the mistakes of a family whose backbone is not what its architecture says.
    pub fn check(&self) -> Result<(), String> {
        let Architecture {
            embedding,
            vocab_size,
            width,
            ..
        } = self.architecture;
        let table = self.untied(&Device::flex()).param_table();
        let table = table.map_err(|error| error.to_string())?;
        if table
            .get(embedding)
            .is_none_or(|row| row.shape != [vocab_size, width])
        {
            return Err(format!(
                "its family's backbone has no embedding `{embedding}` of shape [{vocab_size}, {width}]"
            ));
        }
        match table.iter().find(|row| row.is_buffer) {
            Some(row) => Err(format!("its family's `{}` is not a float weight", row.name)),
            None => Ok(()),
        }
    }

    /// Whether a tensor in the model's files is to be passed over.
    pub fn ignores(&self, tensor: &str) -> bool {
        self.family.ignores_tensor(tensor)
    }

    pub fn export(&self, json: &mut Map<String, Value>) {
        self.family.amend_export(json);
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
