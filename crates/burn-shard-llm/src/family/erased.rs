//! A family and its backbone behind a `dyn`, so that `CausalLm` and its users need no type parameter.

use std::{any::Any, fmt::Debug, panic::RefUnwindSafe};

use burn::{
    module::{Content, Devices},
    prelude::*,
};
use serde_json::{Map, Value};

use super::{Architecture, Family, Mapper, Pass, Visitor};

pub(crate) trait AnyFamily: Any + Debug + Send + Sync + RefUnwindSafe {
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

pub(crate) type Backbone = Box<dyn AnyBackbone>;

/// One of the methods of `Module` that give a module back.
pub(crate) enum Change<'a, 'b> {
    Map(&'a mut Mapper<'b>),
    ToDevice(&'a Device),
    Fork(&'a Device),
    Train,
    Materialize,
}

pub(crate) trait AnyBackbone: Debug + Send + Sync {
    fn forward(&self, pass: Pass<'_>) -> Tensor<2>;
    fn visit(&self, visitor: &mut Visitor<'_>);
    fn changed(self: Box<Self>, change: Change<'_, '_>) -> Backbone;
    fn valid(&self) -> Backbone;
    fn collect_devices(&self, devices: Devices) -> Devices;
    fn add_to(&self, name: &str, content: Content) -> Content;
    fn boxed_clone(&self) -> Backbone;
}

fn erased<F: Family>(config: F, module: F::Backbone) -> Backbone {
    Box::new(FamilyBackbone { config, module })
}

#[derive(Debug)]
struct FamilyBackbone<F: Family> {
    config: F,
    module: F::Backbone,
}

impl<F: Family> AnyBackbone for FamilyBackbone<F> {
    fn forward(&self, pass: Pass<'_>) -> Tensor<2> {
        self.config.forward(&self.module, pass)
    }

    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.module.visit(visitor);
    }

    fn changed(self: Box<Self>, change: Change<'_, '_>) -> Backbone {
        let module = match change {
            Change::Map(mapper) => self.module.map(mapper),
            Change::ToDevice(device) => self.module.to_device(device),
            Change::Fork(device) => self.module.fork(device),
            Change::Train => self.module.train(),
            Change::Materialize => self.module.materialize(),
        };
        erased(self.config, module)
    }

    fn valid(&self) -> Backbone {
        erased(self.config.clone(), self.module.valid())
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        self.module.collect_devices(devices)
    }

    fn add_to(&self, name: &str, content: Content) -> Content {
        content.add(name, &self.module)
    }

    fn boxed_clone(&self) -> Backbone {
        erased(self.config.clone(), self.module.clone())
    }
}

impl Clone for Backbone {
    fn clone(&self) -> Self {
        self.boxed_clone()
    }
}
