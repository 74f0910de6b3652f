//! The visitors and mappers that take a module apart and put it together.

use std::collections::HashMap;

use burn::{
    backend::{Dispatch, ops::BoolTensorOps},
    module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId, Parameter},
    tensor::{Bool, Device, Int, Tensor, kind::Basic},
};

use super::{
    Entry, Field, Params, Role, Slot,
    field::{AnyParam, Typed, is_trainable, true_shape},
    overlay::{self, Patch},
};
use crate::{Error, tensor::AnyTensor};

/// The container type under which Burn visits a reparameterization.
const REPARAMETERIZATION: &str = "Reparameterization";

pub(super) fn collect<M: Module>(module: &M) -> Result<Params, Error> {
    let running = running_states(module);
    if !running.is_empty() {
        // Their latest update is pending until `valid`, which would initialise real weights.
        hollow(module.clone(), &running).valid();
    }
    let params = Params {
        entries: Vec::new(),
        order: Vec::new(),
    };
    let mut collector = Collector {
        params,
        running,
        indices: HashMap::new(),
        masks: Vec::new(),
        path: Vec::new(),
        in_overlay: false,
        error: None,
    };
    module.visit(&mut collector);
    collector.error.map_or(Ok(collector.params), Err)
}

/// A visitor sees a `RunningState` as a frozen `Param`. But only it keeps its id through a mapper.
fn running_states<M: Module>(module: &M) -> Vec<ParamId> {
    struct Probe(ParamId, Vec<ParamId>);
    impl ModuleMapper for Probe {
        fn map_float<const D: usize>(&mut self, mut param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            param.id = self.0;
            param
        }
    }
    impl ModuleVisitor for Probe {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.1.extend((param.id != self.0).then_some(param.id));
        }
    }
    let mut probe = Probe(ParamId::new(), Vec::new());
    module.clone().map(&mut probe).visit(&mut probe);
    probe.1
}

/// Replaces every float parameter but the running states by one that holds no memory.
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
    module.map(&mut Hollow(running))
}

pub(super) fn put<M: Module>(params: &mut Params, module: M) -> M {
    let mut patches = Vec::new();
    for (entry, alias) in &params.order {
        let entry = &params.entries[*entry];
        if entry.role != Role::Table {
            let mask = entry
                .mask_changed
                .then(|| entry.mask.clone().map(|mask| (entry.id, mask)));
            let patch = Patch {
                mask,
                per_use: entry.per_use.clone(),
            };
            patches.push((entry.fields[*alias].slot.clone(), patch));
        }
    }
    let module = module.map(&mut Putter {
        params,
        next: 0,
        in_overlay: false,
    });
    overlay::patch(module, patches)
}

fn is_overlay(name: &str, container: &str) -> bool {
    container == REPARAMETERIZATION && name == overlay::NAME
}

struct Collector {
    params: Params,
    running: Vec<ParamId>,
    indices: HashMap<ParamId, usize>,
    masks: Vec<ParamId>,
    path: Vec<String>,
    in_overlay: bool,
    error: Option<Error>,
}

impl Collector {
    fn add(
        &mut self,
        id: ParamId,
        shape: &[usize],
        role: Role,
        param: Box<dyn AnyParam>,
    ) -> &mut Entry {
        let entries = &mut self.params.entries;
        let index = *self.indices.entry(id).or_insert(entries.len());
        if index == entries.len() {
            entries.push(Entry {
                id,
                role,
                shape: shape.to_vec(),
                frozen: false,
                stranded: false,
                fields: Vec::new(),
                mask: None,
                mask_changed: false,
                per_use: None,
            });
        }
        let (entry, name) = (&mut entries[index], self.path.join("."));
        if entry.shape != shape || entry.role != role {
            let problem = format!(
                "it shares an id with `{}`, but one is a {role:?} of shape {shape:?} and the other a {:?} of {:?}",
                entry.name(),
                entry.role,
                entry.shape,
            );
            self.error.get_or_insert(Error::param(&name, problem));
        }
        self.params.order.push((index, entry.fields.len()));
        entry.fields.push(Field {
            name,
            slot: Slot::Free,
            param,
        });
        entry
    }

    fn latest(&mut self) -> (&mut Entry, usize) {
        let (entry, alias) = *self
            .params
            .order
            .last()
            .expect("a reparameterization follows its base");
        (&mut self.params.entries[entry], alias)
    }

    /// The fields of a tied weight have one mask, unless they were frozen through submodules.
    fn add_mask(&mut self, id: ParamId, mask: AnyTensor) {
        let is_new = !self.masks.contains(&id);
        self.masks.push(id);
        let (entry, _) = self.latest();
        entry.mask = match entry.mask.take() {
            Some(other) if is_new => Some(AnyTensor(Dispatch::bool_or(other.0, mask.plain().0))),
            Some(same) => Some(same),
            None => Some(mask.plain()),
        };
    }
}

impl ModuleVisitor for Collector {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.path.push(name.to_owned());
        self.in_overlay = is_overlay(name, container);
        if container == REPARAMETERIZATION {
            let slot = if self.in_overlay {
                Slot::Overlay
            } else {
                Slot::Taken(name.to_owned())
            };
            let (entry, alias) = self.latest();
            entry.fields[alias].slot = slot;
        }
    }

    fn exit_module(&mut self, _name: &str, _container: &str) {
        self.path.pop();
        self.in_overlay = false;
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let role = if self.running.contains(&param.id) {
            Role::Running
        } else {
            Role::Weight
        };
        let entry = self.add(
            param.id,
            &true_shape(param),
            role,
            Box::new(Typed::new(param)),
        );
        entry.frozen |= role == Role::Weight && !is_trainable(param);
        entry.stranded |= param.is_initialized() && param.is_tracked() && !param.is_require_grad();
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.add(
            param.id,
            &param.lazy_shape(),
            Role::Table,
            Box::new(Typed::new(param)),
        );
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        if self.in_overlay {
            self.add_mask(param.id, param.val().into());
        } else {
            self.add(
                param.id,
                &param.lazy_shape(),
                Role::Table,
                Box::new(Typed::new(param)),
            );
        }
    }
}

struct Putter<'a> {
    params: &'a mut Params,
    next: usize,
    in_overlay: bool,
}

impl Putter<'_> {
    fn next<const D: usize, K: Basic + 'static>(
        &mut self,
        old: Param<Tensor<D, K>>,
    ) -> Param<Tensor<D, K>>
    where
        Tensor<D, K>: Parameter,
    {
        let (entry, alias) = self.params.order[self.next];
        self.next += 1;
        let new = self.params.entries[entry].fields[alias].param.take_param();
        new.map_or(old, |new| {
            *new.downcast()
                .expect("a module maps in the order that it visits")
        })
    }
}

impl ModuleMapper for Putter<'_> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.in_overlay = is_overlay(name, container);
    }

    fn exit_module(&mut self, _name: &str, _container: &str) {
        self.in_overlay = false;
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.next(param)
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        self.next(param)
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        if self.in_overlay {
            param
        } else {
            self.next(param)
        }
    }
}
