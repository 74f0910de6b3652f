//! Burn's visitors and mappers behind a `dyn`, which their generic methods rule out. A parameter passes
//! as `Any`, and gets its rank and kind back on the other side.

use std::any::Any;

use burn::{
    module::{Flag, ModuleMapper, ModuleVisitor, Param},
    prelude::*,
};

/// Calls `$body` with each method and the type of parameter that it takes.
macro_rules! for_each_type {
    ($body:ident: $float:ident, $int:ident, $bool:ident) => {
        for_each_type!($body, $float, $int, $bool; 1 2 3 4 5 6 7 8)
    };
    ($body:ident, $float:ident, $int:ident, $bool:ident; $($rank:literal)*) => {
        $(
            $body!($float, Tensor<$rank>);
            $body!($int, Tensor<$rank, Int>);
            $body!($bool, Tensor<$rank, Bool>);
        )*
    };
}

const RANKS: &str = "a language model's parameters have 1 to 8 dimensions";

/// One call of a visitor or a mapper.
pub(crate) enum VisitorCall<'a, P> {
    /// With the module's name and its container's.
    Enter(&'a str, &'a str),
    Exit(&'a str, &'a str),
    Param(P),
}

pub(crate) fn call_visitor(visitor: &mut impl ModuleVisitor, call: VisitorCall<'_, &dyn Any>) {
    let param = match call {
        VisitorCall::Enter(name, container) => return visitor.enter_module(name, container),
        VisitorCall::Exit(name, container) => return visitor.exit_module(name, container),
        VisitorCall::Param(param) => param,
    };
    macro_rules! visit {
        ($method:ident, $value:ty) => {
            if let Some(param) = param.downcast_ref::<Param<$value>>() {
                return visitor.$method(param);
            }
        };
    }
    for_each_type!(visit: visit_float, visit_int, visit_bool);
    visit!(visit_flag, Flag);
    panic!("{RANKS}");
}

pub(crate) struct Visitor<'a>(pub &'a mut dyn FnMut(VisitorCall<'_, &dyn Any>));

impl ModuleVisitor for Visitor<'_> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.0(VisitorCall::Enter(name, container));
    }

    fn exit_module(&mut self, name: &str, container: &str) {
        self.0(VisitorCall::Exit(name, container));
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.0(VisitorCall::Param(param));
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.0(VisitorCall::Param(param));
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.0(VisitorCall::Param(param));
    }

    fn visit_flag(&mut self, flag: &Param<Flag>) {
        self.0(VisitorCall::Param(flag));
    }
}

/// The parameter comes in an `Option`, in which it is replaced.
pub(crate) fn call_mapper(mapper: &mut impl ModuleMapper, call: VisitorCall<'_, &mut dyn Any>) {
    let slot = match call {
        VisitorCall::Enter(name, container) => return mapper.enter_module(name, container),
        VisitorCall::Exit(name, container) => return mapper.exit_module(name, container),
        VisitorCall::Param(slot) => slot,
    };
    macro_rules! map {
        ($method:ident, $value:ty) => {
            if let Some(slot) = slot.downcast_mut::<Option<Param<$value>>>() {
                *slot = slot.take().map(|param| mapper.$method(param));
                return;
            }
        };
    }
    for_each_type!(map: map_float, map_int, map_bool);
    map!(map_flag, Flag);
    panic!("{RANKS}");
}

pub(crate) struct Mapper<'a>(pub &'a mut dyn FnMut(VisitorCall<'_, &mut dyn Any>));

impl Mapper<'_> {
    fn mapped<T: 'static>(&mut self, param: T) -> T {
        let mut slot = Some(param);
        self.0(VisitorCall::Param(&mut slot));
        slot.expect("a mapper leaves a parameter")
    }
}

impl ModuleMapper for Mapper<'_> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.0(VisitorCall::Enter(name, container));
    }

    fn exit_module(&mut self, name: &str, container: &str) {
        self.0(VisitorCall::Exit(name, container));
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.mapped(param)
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        self.mapped(param)
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        self.mapped(param)
    }

    fn map_flag(&mut self, flag: Param<Flag>) -> Param<Flag> {
        self.mapped(flag)
    }
}
