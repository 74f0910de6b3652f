//! Parameters by their path in the module, and the ties between them.

use std::collections::HashMap;

use burn::{
    backend::DispatchTensor,
    module::{Module, ModuleVisitor, Param, ParamId},
    tensor::{Shape, Tensor},
};

use crate::Error;

/// The path of the parameter that a visitor or mapper is at.
#[derive(Default)]
pub(crate) struct Path(Vec<String>);

impl Path {
    pub fn enter(&mut self, name: &str) {
        self.0.push(name.to_owned());
    }

    pub fn exit(&mut self) {
        self.0.pop();
    }

    pub fn name(&self) -> String {
        self.0.join(".")
    }
}

/// Implements the two methods of a visitor or mapper that keep `self.path`.
macro_rules! track_path {
    () => {
        fn enter_module(&mut self, name: &str, _container: &str) {
            self.path.enter(name);
        }

        fn exit_module(&mut self, _name: &str, _container: &str) {
            self.path.exit();
        }
    };
}
pub(crate) use track_path;

/// The weights that several fields of a module share.
///
/// Burn treats such fields as separate parameters: a move or a freeze may reach only one. Whatever
/// replaces weights here gives all the fields one tensor again.
pub(crate) struct Ties(HashMap<ParamId, Tie>);

struct Tie {
    /// Whether no field is frozen.
    trainable: bool,
    /// The tensor that the first field got.
    tensor: Option<DispatchTensor>,
}

impl Ties {
    /// Initialises only the weights that are tied.
    pub fn of<M: Module>(module: &M) -> Result<Self, Error> {
        let mut fields = Fields::default();
        module.visit(&mut fields);
        if let Some(error) = fields.error {
            return Err(error);
        }
        let tied = fields.seen.into_iter().filter(|(_, field)| field.is_tied);
        let tie = || Tie {
            trainable: true,
            tensor: None,
        };
        let mut ties = Self(tied.map(|(id, _)| (id, tie())).collect());
        module.visit(&mut ties);
        Ok(ties)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has_frozen_field(&self, id: ParamId) -> bool {
        self.0.get(&id).is_some_and(|tie| !tie.trainable)
    }

    /// The tensor that an earlier field of this weight got.
    pub fn shared<const D: usize>(&self, id: ParamId) -> Option<Tensor<D>> {
        Some(Tensor::from_dispatch(self.0.get(&id)?.tensor.clone()?))
    }

    /// Keeps the tensor for the weight's other fields, if it has any.
    pub fn share<const D: usize>(&mut self, id: ParamId, tensor: &Tensor<D>) {
        if let Some(tie) = self.0.get_mut(&id) {
            tie.tensor = Some(tensor.clone().into_dispatch());
        }
    }
}

impl ModuleVisitor for Ties {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if let Some(tie) = self.0.get_mut(&param.id) {
            // Without autodiff nothing requires a gradient, and that is no sign of freezing.
            tie.trainable &= !param.is_autodiff() || param.is_require_grad();
        }
    }
}

#[derive(Default)]
struct Fields {
    path: Path,
    seen: HashMap<ParamId, Field>,
    error: Option<Error>,
}

struct Field {
    name: String,
    shape: Shape,
    is_tied: bool,
}

impl ModuleVisitor for Fields {
    track_path!();

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let (name, shape) = (self.path.name(), param.lazy_shape());
        match self.seen.get_mut(&param.id) {
            Some(first) if first.shape == shape => first.is_tied = true,
            Some(first) => {
                let problem = format!(
                    "it shares an id with `{}`, but their shapes are {:?} and {:?}",
                    first.name,
                    shape.as_slice(),
                    first.shape.as_slice(),
                );
                self.error.get_or_insert(Error::param(name, problem));
            }
            None => {
                let is_tied = false;
                self.seen.insert(
                    param.id,
                    Field {
                        name,
                        shape,
                        is_tied,
                    },
                );
            }
        }
    }
}
