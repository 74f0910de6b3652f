//! How Burn visits and maps a module, and what it hides from visitors.
//!
//! A module is mapped in the order in which it is visited. A reparameterization comes straight after its
//! weight, and a LoRA adapter's factors come as `a`, then `b`.

use std::collections::HashSet;

use burn::{
    backend::TensorMetadata,
    module::{
        Content, DisplaySettings, Module, ModuleDisplay, ModuleMapper, ModuleVisitor, Param,
        ParamId,
    },
    nn::LayerNorm,
    tensor::{DType, Device, Tensor},
};

/// The container names that visitors are given.
pub const REPARAMETERIZATION: &str = "Reparameterization";
pub const LORA_ADAPTER: &str = "Struct:LoraAdapter";
pub const LINEAR: &str = "Struct:Linear";
pub const EMBEDDING: &str = "Struct:Embedding";

pub fn is_enum(container: &str) -> bool {
    container.starts_with("Enum:")
}

/// The field is private, but the layer displays all its digits.
pub fn layer_norm_epsilon(norm: &LayerNorm) -> f64 {
    let content = norm.custom_content(Content::new(DisplaySettings::default()));
    let mut attributes = content.into_iter().flat_map(|content| content.attributes);
    let epsilon = attributes.find(|attribute| attribute.name == "epsilon");
    let epsilon = epsilon.and_then(|attribute| attribute.value.parse().ok());
    epsilon.expect("a layer norm displays its epsilon")
}

/// Returns the ids of the `RunningState`s. A visitor sees one as a frozen `Param`, but unlike a `Param`
/// it keeps its id when a mapper sets another.
pub fn running_states<M: Module>(module: &M) -> Vec<ParamId> {
    struct Probe {
        new_id: ParamId,
        kept_ids: Vec<ParamId>,
    }
    impl ModuleMapper for Probe {
        fn map_float<const D: usize>(&mut self, mut param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            param.id = self.new_id;
            param
        }
    }
    impl ModuleVisitor for Probe {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            if param.id != self.new_id {
                self.kept_ids.push(param.id);
            }
        }
    }
    let mut probe = Probe {
        new_id: ParamId::new(),
        kept_ids: Vec::new(),
    };
    module.clone().map(&mut probe).visit(&mut probe);
    probe.kept_ids
}

/// Returns the names of the fields and reparameterizations that a visitor enters.
pub fn visited_names<M: Module>(module: &M) -> HashSet<String> {
    struct Names(HashSet<String>);
    impl ModuleVisitor for Names {
        fn enter_module(&mut self, name: &str, _container: &str) {
            self.0.insert(name.to_owned());
        }
    }
    let mut names = Names(HashSet::new());
    module.visit(&mut names);
    names.0
}

/// Returns the path, without indices, of the first field that is a plain float `Tensor`. No visitor sees
/// such a field, so it is found in the module's `Debug` text.
pub fn first_float_constant<M: Module>(module: &M) -> Option<String> {
    // Fields under `#[module(skip)]` are in the text too, and do not count.
    let visited = visited_names(module);
    let text = format!("{module:#?}");
    let mut fields: Vec<(usize, &str)> = Vec::new();
    for line in text.lines() {
        let content = line.trim_start();
        let indent = line.len() - content.len();
        fields.retain(|(outer, _)| *outer < indent);
        if content == "kind: Float,"
            && let [path @ .., (_, "primitive")] = &fields[..]
            && path.iter().all(|(_, name)| visited.contains(*name))
        {
            let names: Vec<_> = path.iter().map(|(_, name)| *name).collect();
            return Some(names.join("."));
        }
        if let Some((name, _)) = content.split_once(": ") {
            fields.push((indent, name));
        }
    }
    None
}

/// Whether a mapper is one of Burn's optimizers. A reparameterization is not told its mapper's type, so
/// this gives it a lazy weight without a gradient, which only an optimizer initialises and leaves as it is.
/// That weight is empty, so that it shifts no offset which another mapper keeps.
pub fn is_optimizer(mapper: &mut impl ModuleMapper, dtype: DType, device: &Device) -> bool {
    let empty = Tensor::<1>::zeros([0], (&device.clone().without_autodiff(), dtype));
    let mut leaf = empty.clone();
    if let Some(strategy) = device.gradient_checkpointing_strategy() {
        leaf = leaf
            .autodiff()
            .with_gradient_checkpointing_strategy(strategy);
        leaf = leaf.require_grad();
    }
    let init = move |_: &Device, _| leaf;
    let probe = Param::uninitialized(ParamId::new(), init, device.clone(), false, [0].into());
    let mapped = mapper.map_float(probe);
    mapped.is_initialized() && !empty.into_dispatch().can_mut()
}

#[cfg(test)]
mod tests {
    use burn::{module::Lora, nn::*};

    use super::*;

    #[derive(Module, Debug)]
    enum Layer {
        Table(Embedding),
    }

    /// Each name that is entered, with its container.
    #[derive(Default)]
    struct Trail(Vec<[String; 2]>);

    impl ModuleVisitor for Trail {
        fn enter_module(&mut self, name: &str, container: &str) {
            self.0.push([name.into(), container.into()]);
        }
    }

    impl ModuleMapper for Trail {
        fn enter_module(&mut self, name: &str, container: &str) {
            ModuleVisitor::enter_module(self, name, container);
        }
    }

    #[test]
    fn visitors_and_mappers_meet_the_same_names_in_the_same_order() {
        let layer = Layer::Table(EmbeddingConfig::new(4, 3).init(&Device::flex()));
        let layer = layer.apply_lora(Lora::new(2, 4.0));
        let [mut visited, mut mapped] = [Trail::default(), Trail::default()];
        layer.visit(&mut visited);
        layer.map(&mut mapped);
        assert_eq!(visited.0, mapped.0);
        assert!(is_enum(&visited.0[0][1]) && !is_enum(EMBEDDING));
        assert_eq!(visited.0[1], ["weight", EMBEDDING]);
        assert_eq!(visited.0[2], ["lora", REPARAMETERIZATION]);
        assert_eq!(visited.0[3..5], [["a", LORA_ADAPTER], ["b", LORA_ADAPTER]]);
    }

    #[test]
    fn running_states_and_constants_are_told_from_weights() {
        let norm = BatchNormConfig::new(3).init(&Device::flex());
        assert_eq!(running_states(&norm).len(), 2);
        assert_eq!(first_float_constant(&norm), None);
        let encoding = PositionalEncodingConfig::new(4).init(&Device::flex());
        assert_eq!(first_float_constant(&encoding).unwrap(), "sinusoids");
        // `tests/suite/burn_optimizers.rs` covers the other case: Burn's optimizers.
        assert!(!is_optimizer(
            &mut Trail::default(),
            DType::F32,
            &Device::flex()
        ));
    }

    #[test]
    fn a_layer_norm_displays_every_digit_of_its_epsilon() {
        let config = burn::nn::LayerNormConfig::new(2).with_epsilon(1.234_567_891e-12);
        assert_eq!(
            layer_norm_epsilon(&config.init(&Device::flex())),
            config.epsilon
        );
    }
}
