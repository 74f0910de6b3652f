//! The families that are known, by `model_type`.

mod attention;
mod gemma3;
mod gpt2;
mod llama;
mod mlp;

use std::{
    any::{TypeId, type_name},
    sync::{LazyLock, Mutex, MutexGuard, PoisonError},
};

use crate::{
    Error,
    family::{ConfigError, ConfigJson, Family},
    model::ModelConfig,
};

struct Known {
    id: TypeId,
    model_types: &'static [&'static str],
    read: fn(ConfigJson<'_>, &str) -> Result<ModelConfig, ConfigError>,
}

impl Known {
    fn of<F: Family>() -> Self {
        Self {
            id: TypeId::of::<F>(),
            model_types: F::MODEL_TYPES,
            read: ModelConfig::read::<F>,
        }
    }
}

fn known() -> MutexGuard<'static, Vec<Known>> {
    static KNOWN: LazyLock<Mutex<Vec<Known>>> = LazyLock::new(|| {
        Mutex::new(vec![
            Known::of::<llama::LlamaConfig>(),
            Known::of::<gemma3::Gemma3Config>(),
            Known::of::<gpt2::Gpt2Config>(),
        ])
    });
    KNOWN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Makes a family's models known to this process. Registering it again changes nothing.
/// The [module](crate::family) has an example.
///
/// # Errors
///
/// If another family has one of its model types.
pub fn register<F: Family>() -> Result<(), Error> {
    let mut known = known();
    if known.iter().any(|family| family.id == TypeId::of::<F>()) {
        return Ok(());
    }
    let mut taken = known.iter().flat_map(|family| family.model_types);
    if let Some(model_type) = taken.find(|own| F::MODEL_TYPES.contains(own)) {
        return Err(Error::Setting(format!(
            "`{}` cannot be registered, because another family has the model type `{model_type}`",
            type_name::<F>()
        )));
    }
    known.push(Known::of::<F>());
    Ok(())
}

/// Has the family of the config's `model_type` read it.
pub(crate) fn read(json: ConfigJson<'_>) -> Result<ModelConfig, ConfigError> {
    let model_type = json.text("model_type")?;
    let model_type = model_type.ok_or_else(|| ConfigError::new("has no `model_type`"))?;
    let known = known();
    if let Some(family) = known
        .iter()
        .find(|own| own.model_types.contains(&model_type))
    {
        let read = family.read;
        drop(known);
        return read(json, model_type);
    }
    let names = known.iter().flat_map(|family| family.model_types);
    let mut names: Vec<_> = names.map(|name| format!("`{name}`")).collect();
    let last = names.pop().unwrap_or_default();
    Err(ConfigError::new(format!(
        "the architecture `{model_type}` is not supported; {} and {last} are",
        names.join(", ")
    )))
}
