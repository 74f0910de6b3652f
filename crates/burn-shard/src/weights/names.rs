//! The names of a module's fields in files.

use std::collections::HashMap;

use burn::{
    module::{Module, ModuleVisitor},
    store::{ModuleAdapter, ModuleContext},
};
use regex::Regex;

use crate::{
    Error,
    compat::modules::{EMBEDDING, LINEAR, is_enum},
};

const LAYER_NORM: &str = "Struct:LayerNorm";
const INSTANCE_NORM: &str = "Struct:InstanceNorm";
const PRELU: &str = "Struct:PRelu";

/// The way to a field: the name of each step, and the type that has it.
#[derive(Clone, Default)]
pub(super) struct FieldPath {
    names: Vec<String>,
    containers: Vec<String>,
}

/// The path of each field by its name. Adapters go by the types, which a name does not show.
pub(super) type Paths = HashMap<String, FieldPath>;

pub(super) fn paths<M: Module>(module: &M) -> Paths {
    #[derive(Default)]
    struct PathCollector {
        here: FieldPath,
        all: Paths,
    }
    impl ModuleVisitor for PathCollector {
        fn enter_module(&mut self, name: &str, container: &str) {
            self.here.names.push(name.to_owned());
            self.here.containers.push(container.to_owned());
            let name = self.here.names.join(".");
            self.all.insert(name, self.here.clone());
        }

        fn exit_module(&mut self, _name: &str, _container: &str) {
            self.here.names.pop();
            self.here.containers.pop();
        }
    }
    let mut collector = PathCollector::default();
    // The module may itself be a parameter.
    collector.all.insert(String::new(), FieldPath::default());
    module.visit(&mut collector);
    collector.all
}

impl FieldPath {
    pub fn context(&self) -> ModuleContext<'_> {
        ModuleContext::new(&self.containers)
    }

    pub fn is_linear_weight(&self) -> bool {
        self.is_weight_of(LINEAR)
    }

    pub fn is_embedding_weight(&self) -> bool {
        self.is_weight_of(EMBEDDING)
    }

    fn is_weight_of(&self, layer: &str) -> bool {
        self.context().module_type() == Some(layer)
            && self.names.last().is_some_and(|name| name == "weight")
    }
}

/// What the user has said about names.
#[derive(Clone, Debug, Default)]
pub(super) struct Naming {
    remappings: Vec<(Regex, String)>,
    pub skips_enum_variants: bool,
}

impl Naming {
    pub fn add_remapping(&mut self, pattern: &str, to: &str) -> Result<(), Error> {
        let invalid = |error| Error::invalid(format!("cannot remap `{pattern}`: {error}"));
        let pattern = Regex::new(pattern).map_err(invalid)?;
        self.remappings.push((pattern, to.to_owned()));
        Ok(())
    }

    pub fn remap(&self, name: &str) -> String {
        let remappings = self.remappings.iter();
        remappings.fold(name.to_owned(), |name, (pattern, to)| {
            pattern.replace_all(&name, to).into_owned()
        })
    }

    /// Returns a field's name, without any remapping.
    pub fn name(&self, path: &FieldPath) -> String {
        self.steps(path).join(".")
    }

    /// Returns the other name that an adapter knows for a field, such as `weight` for a norm's `gamma`.
    pub fn other_name(&self, path: &FieldPath, adapter: &dyn ModuleAdapter) -> Option<String> {
        let mut steps = self.steps(path);
        let last = steps.last_mut()?;
        let layer = path.context().module_type()?;
        // Burn's adapters omit these two layers, whose fields PyTorch names as it does a layer norm's.
        let as_in_layer_norm = || match (layer, last.as_str()) {
            (INSTANCE_NORM, field) => adapter.get_alternative_param_name(field, LAYER_NORM),
            (PRELU, "alpha") => adapter.get_alternative_param_name("gamma", LAYER_NORM),
            _ => None,
        };
        let other = adapter.get_alternative_param_name(last, layer);
        *last = other.or_else(as_in_layer_norm)?;
        Some(steps.join("."))
    }

    fn steps(&self, path: &FieldPath) -> Vec<String> {
        let steps = path.names.iter().zip(&path.containers);
        let steps = steps.filter(|(_, kind)| !(self.skips_enum_variants && is_enum(kind)));
        steps.map(|(name, _)| name.clone()).collect()
    }
}
