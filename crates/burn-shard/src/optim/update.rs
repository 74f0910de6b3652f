//! The second half of a step, which cannot fail: updates every weight once.

use std::collections::HashSet;

use burn::{
    module::{Module, ModuleMapper, Param, ParamId},
    tensor::Tensor,
};

use super::{Gradients, Optimizer};
use crate::{
    params::{Path, Ties, track_path},
    transfer::in_context_of,
};

pub(super) fn update<M: Module>(
    optimizer: &mut Optimizer,
    mut module: M,
    grads: Gradients,
    ties: Ties,
    lr: f64,
    grad_scale: f64,
) -> M {
    if !ties.is_empty() {
        module = module.map(&mut ReleaseAliases(HashSet::new()));
    }
    module.map(&mut Updater {
        optimizer,
        grads,
        ties,
        lr,
        grad_scale,
        path: Path::default(),
    })
}

/// Leaves each tied weight in its first field only, so that it can be updated in place.
struct ReleaseAliases(HashSet<ParamId>);

impl ModuleMapper for ReleaseAliases {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if self.0.insert(param.id) {
            return param;
        }
        param.map(|tensor| Tensor::empty([1; D], &tensor.device()))
    }
}

struct Updater<'a> {
    optimizer: &'a mut Optimizer,
    grads: Gradients,
    ties: Ties,
    lr: f64,
    grad_scale: f64,
    path: Path,
}

impl Updater<'_> {
    fn update<const D: usize>(&mut self, id: ParamId, weight: Tensor<D>) -> Tensor<D> {
        let grad = self.grads.0.remove::<D>(id);
        let Some(grad) = grad.filter(|_| weight.is_require_grad()) else {
            return weight;
        };
        let (name, device) = (self.path.name(), weight.device());
        let (weight, moments) = self.optimizer.config.update(
            self.lr,
            self.grad_scale,
            weight.without_autodiff(),
            grad.without_autodiff(),
            self.optimizer.state.remove(&name),
        );
        self.optimizer.state.insert(name, moments);
        in_context_of(weight, &device).require_grad()
    }
}

impl ModuleMapper for Updater<'_> {
    track_path!();

    fn map_float<const D: usize>(&mut self, mut param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let id = param.id;
        if self.ties.has_frozen_field(id) {
            param = param.set_require_grad(false);
        }
        param.map(|weight| {
            self.ties.shared(id).unwrap_or_else(|| {
                let updated = self.update(id, weight);
                self.ties.share(id, &updated);
                updated
            })
        })
    }
}
