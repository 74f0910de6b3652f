//! `CausalLm` as a Burn module. It cannot be derived, because the family names the two fields.

use std::fmt;

use burn::{
    module::{Content, Devices, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor},
    prelude::*,
};

use super::CausalLm;
use crate::family::{Change, Mapper, Visitor, call_mapper, call_visitor};

/// Spelled as Burn's derive would spell it.
const CONTAINER: &str = "Struct:CausalLm";

impl Module for CausalLm {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        let (backbone, head) = (self.architecture().backbone(), self.architecture().head);
        visitor.enter_module(backbone, CONTAINER);
        let mut relay = Visitor(&mut |call| call_visitor(visitor, call));
        self.backbone.visit(&mut relay);
        visitor.exit_module(backbone, CONTAINER);
        visitor.enter_module(head, CONTAINER);
        self.head.visit(visitor);
        visitor.exit_module(head, CONTAINER);
    }

    fn map<M: ModuleMapper>(mut self, mapper: &mut M) -> Self {
        let (backbone, head) = (self.architecture().backbone(), self.architecture().head);
        mapper.enter_module(backbone, CONTAINER);
        let mut relay = Mapper(&mut |call| call_mapper(mapper, call));
        self.backbone = self.backbone.changed(Change::Map(&mut relay));
        mapper.exit_module(backbone, CONTAINER);
        mapper.enter_module(head, CONTAINER);
        self.head = self.head.map(mapper);
        mapper.exit_module(head, CONTAINER);
        self
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        self.head
            .collect_devices(self.backbone.collect_devices(devices))
    }

    fn to_device(mut self, device: &Device) -> Self {
        self.backbone = self.backbone.changed(Change::ToDevice(device));
        self.head = self.head.to_device(device);
        self
    }

    fn fork(mut self, device: &Device) -> Self {
        self.backbone = self.backbone.changed(Change::Fork(device));
        self.head = self.head.fork(device);
        self
    }

    fn train(mut self) -> Self {
        self.backbone = self.backbone.changed(Change::Train);
        self.head = self.head.train();
        self
    }

    fn materialize(mut self) -> Self {
        self.backbone = self.backbone.changed(Change::Materialize);
        self.head = self.head.materialize();
        self
    }

    fn valid(&self) -> Self {
        Self {
            backbone: self.backbone.valid(),
            head: self.head.valid(),
            config: self.config.clone(),
            recompute: self.recompute,
        }
    }
}

impl ModuleDisplayDefault for CausalLm {
    fn content(&self, content: Content) -> Option<Content> {
        let content = content.set_top_level_type("CausalLm");
        let content = self
            .backbone
            .add_to(self.architecture().backbone(), content);
        content.add(self.architecture().head, &self.head).optional()
    }

    fn num_params(&self) -> usize {
        Module::num_params(self)
    }
}

impl ModuleDisplay for CausalLm {}

impl fmt::Display for CausalLm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.format(Default::default()))
    }
}
