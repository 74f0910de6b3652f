//! The visitors and mappers that take a module apart and put it together.

use burn::{
    module::{self, LoraAdapter, Module, ModuleMapper, ModuleVisitor, Param, ParamId, Parameter},
    tensor::{Bool, Device, Int, Tensor, kind::Basic},
};

use super::{
    Entry, EntryKind, Field, Flag, MASK_NAME, ParamSlot, Params, field::TypedParam, overlay, slots,
};
use crate::compat::{
    modules::{LORA_ADAPTER, REPARAMETERIZATION, running_states},
    params::{is_trainable, true_shape},
};

/// Makes an entry of each field.
pub(super) fn collect<M: Module>(module: &M) -> Params {
    let running = running_states(module);
    if !running.is_empty() {
        // Their latest update is pending until `valid`, which would initialise real weights.
        hollow(module.clone(), &running).valid();
    }
    let mut collector = Collector {
        params: Params::default(),
        running,
        path: Vec::new(),
    };
    module.visit(&mut collector);
    collector.params
}

/// Empties the overlays, and replaces every weight by one that holds no memory.
pub(super) fn hollow<M: Module>(module: M, running: &[ParamId]) -> M {
    struct Hollow<'a>(&'a [ParamId]);
    impl ModuleMapper for Hollow<'_> {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            if self.0.contains(&param.id) {
                return param;
            }
            let init = |device: &Device, _| Tensor::empty([0; D], device);
            Param::uninitialized(param.id, init, Device::flex(), false, [0; D].into())
        }
    }
    overlay::clear(module).map(&mut Hollow(running))
}

/// Puts the fields back into the module that they came from, or into a hollow one.
pub(super) fn put<M: Module>(params: &mut Params, mut module: M) -> M {
    // Burn attaches no adapter to a weight that has an overlay, even an empty one.
    let is_idle = |field: &Field| field.slot == ParamSlot::Overlay && field.overlay.is_empty();
    if params.fields().any(|(_, field)| is_idle(field)) && slots::can_vacate(params) {
        module = slots::vacate(module, params, |adapter: LoraAdapter| adapter);
    }
    module = overlay::clear(module).map(&mut Putter {
        params,
        next: 0,
        next_flag: 0,
    });
    if params.fields().all(|(_, field)| field.overlay.is_empty()) {
        return module;
    }
    let is_float = |(entry, _): &(&Entry, _)| entry.kind != EntryKind::Discrete;
    let floats = params.fields().filter(is_float);
    let overlays = floats.map(|(_, field)| (field.slot.clone(), field.overlay.clone()));
    overlay::install(module, overlays)
}

struct Collector {
    params: Params,
    running: Vec<ParamId>,
    /// The name of each step, and the type that has it.
    path: Vec<(String, String)>,
}

impl Collector {
    fn add<const D: usize, K: Basic + 'static>(
        &mut self,
        param: &Param<Tensor<D, K>>,
        shape: &[usize],
        kind: EntryKind,
    ) -> &mut Entry
    where
        Tensor<D, K>: Parameter,
    {
        let mut containers = self.path.iter().rev().map(|(_, container)| container);
        let field = Field {
            name: self.name(),
            slot: ParamSlot::Free,
            param: Box::new(TypedParam::new(param, shape)),
            overlay: Default::default(),
            notes: Default::default(),
            container: containers.next().cloned().unwrap_or_default(),
            is_attached: containers.any(|container| container == REPARAMETERIZATION),
        };
        self.params.push(Entry {
            id: param.id,
            kind,
            shape: shape.to_vec(),
            frozen: false,
            stranded: false,
            is_changed: false,
            fields: vec![field],
        });
        self.latest()
    }

    fn name(&self) -> String {
        let names: Vec<_> = self.path.iter().map(|(name, _)| name.as_str()).collect();
        names.join(".")
    }

    fn is_in(&self, container: &str) -> bool {
        self.path.last().is_some_and(|(_, own)| own == container)
    }

    fn latest(&mut self) -> &mut Entry {
        let latest = self.params.entries.last_mut();
        latest.expect("a reparameterization follows its weight")
    }
}

impl ModuleVisitor for Collector {
    fn enter_module(&mut self, name: &str, container: &str) {
        if container == REPARAMETERIZATION && name == MASK_NAME {
            self.latest().fields[0].slot = ParamSlot::Overlay;
            overlay::want();
        } else if container == REPARAMETERIZATION {
            self.latest().fields[0].slot = ParamSlot::Other(name.to_owned());
        } else if (name, container) == ("a", LORA_ADAPTER) && self.is_in(REPARAMETERIZATION) {
            self.latest().fields[0].slot = ParamSlot::Lora;
        }
        self.path.push((name.to_owned(), container.to_owned()));
    }

    fn exit_module(&mut self, name: &str, container: &str) {
        if container == REPARAMETERIZATION && name == MASK_NAME {
            self.latest().fields[0].overlay = overlay::found();
        }
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let kind = if self.running.contains(&param.id) {
            EntryKind::Running
        } else {
            EntryKind::Weight
        };
        let entry = self.add(param, &true_shape(param), kind);
        entry.frozen = kind == EntryKind::Weight && !is_trainable(param);
        entry.stranded = param.is_initialized() && param.is_tracked() && !param.is_require_grad();
    }

    fn visit_flag(&mut self, param: &Param<module::Flag>) {
        let name = self.name();
        let param = param.clone();
        self.params.flags.push(Flag { name, param });
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.add(param, &param.lazy_shape(), EntryKind::Discrete);
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.add(param, &param.lazy_shape(), EntryKind::Discrete);
    }
}

struct Putter<'a> {
    params: &'a mut Params,
    next: usize,
    next_flag: usize,
}

impl Putter<'_> {
    fn next<T: Parameter + 'static>(&mut self, old: Param<T>) -> Param<T> {
        let (entry, alias) = self.params.order[self.next];
        let entry = &mut self.params.entries[entry];
        self.next += 1;
        // Two fields may share their running statistics, and one must not undo a write to the other.
        if entry.is_running() && !entry.is_changed {
            return old;
        }
        match entry.fields[alias].param.take_param() {
            Some(new) => *new
                .downcast()
                .expect("a module maps in the order that it visits"),
            None => old,
        }
    }
}

impl ModuleMapper for Putter<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.next(param)
    }

    fn map_flag(&mut self, _old: Param<module::Flag>) -> Param<module::Flag> {
        self.next_flag += 1;
        self.params.flags[self.next_flag - 1].param.clone()
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        self.next(param)
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        self.next(param)
    }
}
