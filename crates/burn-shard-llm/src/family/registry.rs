//! The families that are known, by `model_type`.

use std::{
    any::{TypeId, type_name},
    sync::{Arc, LazyLock},
};

use parking_lot::Mutex;

use super::{
    AnyFamily, Architecture, ConfigError, ConfigJson, Family,
    built_in::{gemma3::Gemma3Config, gpt2::Gpt2Config, llama::LlamaConfig},
};
use crate::Error;

type ReadResult = Result<(Architecture, Arc<dyn AnyFamily>), ConfigError>;

struct Known {
    id: TypeId,
    name: &'static str,
    model_types: &'static [&'static str],
    read: fn(ConfigJson<'_>, &str) -> ReadResult,
    /// Whether a registered family may take its model types. A family that this crate gains must allow
    /// that, or it would break the programs that have written their own.
    gives_way: bool,
}

impl Known {
    fn of<F: Family>() -> Self {
        Self {
            id: TypeId::of::<F>(),
            name: type_name::<F>(),
            model_types: F::MODEL_TYPES,
            read: read_as::<F>,
            gives_way: false,
        }
    }

    fn built_in() -> Vec<Self> {
        let gemma3 = Self {
            gives_way: true,
            ..Self::of::<Gemma3Config>()
        };
        vec![Self::of::<LlamaConfig>(), gemma3, Self::of::<Gpt2Config>()]
    }

    fn add_to(self, known: &mut Vec<Self>) -> Result<(), Error> {
        if known.iter().any(|family| family.id == self.id) {
            return Ok(());
        }
        let staying = known.iter().filter(|family| !family.gives_way);
        let mut taken = staying.flat_map(|family| family.model_types);
        if let Some(model_type) = taken.find(|own| self.model_types.contains(own)) {
            return Err(Error::Invalid(format!(
                "`{}` cannot be registered, because another family has the model type `{model_type}`",
                self.name
            )));
        }
        known.push(self);
        Ok(())
    }

    /// Returns the last family to be added with this model type.
    fn find<'a>(known: &'a [Self], model_type: &str) -> Option<&'a Self> {
        let serves = |own: &&Self| own.model_types.contains(&model_type);
        known.iter().rfind(serves)
    }
}

fn read_as<F: Family>(json: ConfigJson<'_>, model_type: &str) -> ReadResult {
    let (architecture, family) = F::read(json)?;
    if let Some(class) = json.get("architectures").and_then(|list| list[0].as_str())
        && !F::has_class(model_type, class)
    {
        return Err(ConfigError::new(format!(
            "the architecture `{class}` is not a causal `{model_type}` model"
        )));
    }
    Ok((architecture, Arc::new(family)))
}

static KNOWN: LazyLock<Mutex<Vec<Known>>> = LazyLock::new(|| Mutex::new(Known::built_in()));

/// Makes a family's models known to this process. Registering it again changes nothing.
/// The [module](crate::family) has an example.
///
/// # Errors
///
/// If one of its model types is another registered family's, or that of the crate's Llama or GPT-2
/// family. It takes the place of the crate's other families.
pub fn register<F: Family>() -> Result<(), Error> {
    Known::of::<F>().add_to(&mut KNOWN.lock())
}

/// Has the family of the config's `model_type` read it.
pub(crate) fn read_config(json: ConfigJson<'_>) -> ReadResult {
    let model_type = json.text("model_type")?;
    let model_type = model_type.ok_or_else(|| ConfigError::new("has no `model_type`"))?;
    let known = KNOWN.lock();
    if let Some(family) = Known::find(&known, model_type) {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_programs_own_gemma_takes_the_place_of_the_crates() {
        let own = |id| Known {
            id,
            model_types: &["gemma3_text"],
            ..Known::of::<LlamaConfig>()
        };
        let (first, second) = (TypeId::of::<u8>(), TypeId::of::<u16>());
        let mut known = Known::built_in();
        own(first).add_to(&mut known).unwrap();
        own(second).add_to(&mut known).unwrap_err();
        assert_eq!(Known::find(&known, "gemma3_text").unwrap().id, first);
    }
}
