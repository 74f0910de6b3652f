//! Puts a module's parameters on a mesh.

use burn::{
    module::{Module, ModuleMapper, Param, Parameter},
    tensor::{Bool, Int, Tensor, kind::Autodiff},
};
use burn_shard_backend::Target;

use crate::{
    Error,
    bridge::Link,
    params::{Path, Ties, track_path},
    transfer::{copy_to, in_context_of},
};

pub(crate) fn shard<M: Module>(module: M, link: &Link) -> Result<M, Error> {
    let mut sharder = Sharder {
        link,
        ties: Ties::of(&module)?,
        path: Path::default(),
        error: None,
    };
    let module = module.map(&mut sharder);
    sharder.error.map_or(Ok(module), Err)
}

struct Sharder<'a> {
    link: &'a Link,
    ties: Ties,
    path: Path,
    error: Option<Error>,
}

impl Sharder<'_> {
    /// The tensor as a weight of the mesh, and a leaf if it requires a gradient.
    fn store<const D: usize, K: Autodiff>(&mut self, tensor: Tensor<D, K>) -> Tensor<D, K>
    where
        Tensor<D, K>: Parameter,
    {
        let device = tensor.device();
        let stored = if device.clone().without_autodiff() == self.link.device {
            let plain = tensor.clone().without_autodiff().into_dispatch();
            self.link
                .place(plain, Target::Weight)
                .map(|()| tensor.clone())
        } else {
            let require_grad = Parameter::is_require_grad(&tensor);
            copy_to(&tensor, &self.link.device)
                .map(|copy| Parameter::set_require_grad(in_context_of(copy, &device), require_grad))
        };
        stored.unwrap_or_else(|error| {
            self.error
                .get_or_insert(Error::param(self.path.name(), error));
            tensor
        })
    }
}

impl ModuleMapper for Sharder<'_> {
    track_path!();

    fn map_float<const D: usize>(&mut self, mut param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let id = param.id;
        if self.error.is_some() {
            return param;
        }
        if self.ties.has_frozen_field(id) {
            param = param.set_require_grad(false);
        }
        param.map(|tensor| {
            self.ties.shared(id).unwrap_or_else(|| {
                let stored = self.store(tensor);
                self.ties.share(id, &stored);
                stored
            })
        })
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        param.map(|tensor| self.store(tensor))
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        param.map(|tensor| self.store(tensor))
    }
}
