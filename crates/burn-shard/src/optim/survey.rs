//! The first half of a step: checks every weight and takes the global norm, changing no weight.

use std::collections::{BTreeMap, HashSet};

use burn::{
    module::{Module, ModuleVisitor, Param, ParamId},
    tensor::{DType, Tensor},
};
use burn_shard_kernels::Kernel;

use super::{Gradients, Moments};
use crate::{
    Error, download, kernels,
    params::{Path, Ties, track_path},
};

pub(super) fn grad_norm<M: Module>(
    module: &M,
    grads: &Gradients,
    ties: &Ties,
    state: &mut BTreeMap<String, Moments>,
) -> Result<f64, Error> {
    let mut survey = Survey {
        grads,
        ties,
        state,
        path: Path::default(),
        matched: HashSet::new(),
        squares: Vec::new(),
        error: None,
    };
    module.visit(&mut survey);
    if let Some(error) = survey.error {
        return Err(error);
    }
    let foreign = grads.0.len() - survey.matched.len();
    if foreign > 0 {
        let reason = format!("{foreign} of the gradients belong to no parameter of this module");
        return Err(Error::InvalidArgument(reason));
    }
    if survey.squares.is_empty() {
        return Err(Error::InvalidArgument(
            "no trainable parameter has a gradient: is the module frozen, or on a device without \
             autodiff?"
                .to_owned(),
        ));
    }

    // One read for each run of weights on a device, which is usually one read in all.
    let mut total = 0.0;
    for run in survey
        .squares
        .chunk_by(|(_, a), (_, b)| a.device() == b.device())
    {
        let squares = Tensor::cat(run.iter().map(|(_, square)| square.clone()).collect(), 0);
        for ((name, _), square) in run.iter().zip(download(&squares)?.iter::<f64>()) {
            if !square.is_finite() {
                return Err(Error::NonFiniteGradient { name: name.clone() });
            }
            total += square;
        }
    }
    Ok(total.sqrt())
}

struct Survey<'a> {
    grads: &'a Gradients,
    ties: &'a Ties,
    state: &'a mut BTreeMap<String, Moments>,
    path: Path,
    matched: HashSet<ParamId>,
    /// The squared norm of each gradient that will be applied.
    squares: Vec<(String, Tensor<1>)>,
    error: Option<Error>,
}

impl Survey<'_> {
    fn check<const D: usize>(&mut self, param: &Param<Tensor<D>>) -> Result<(), String> {
        if param.is_tracked() && !param.is_require_grad() {
            return Err(
                "it is the result of an op, such as `to_device`, so it gets no gradient; \
                        move modules with `fork` or `Mesh::shard`"
                    .to_owned(),
            );
        }
        let Some(grad) = self.grads.get::<D>(param.id) else {
            return Ok(());
        };
        let is_first_field = self.matched.insert(param.id);
        if !is_first_field || !param.is_require_grad() || self.ties.has_frozen_field(param.id) {
            return Ok(());
        }

        let (name, grad) = (self.path.name(), grad.without_autodiff());
        let (shape, device) = (param.shape(), param.device().without_autodiff());
        let misfit = |what: &str, found: &[usize]| {
            Err(format!(
                "its shape is {:?}, but its {what} has {found:?}",
                shape.as_slice()
            ))
        };
        if grad.shape() != shape {
            return misfit("gradient", &grad.shape());
        }
        if grad.device() != device {
            return Err(format!(
                "it is on {device:?}, but its gradient on {:?}",
                grad.device()
            ));
        }
        if let Some(moments) = self.state.get_mut(&name) {
            if moments.shape() != shape {
                return misfit("optimizer state", &moments.shape());
            }
            moments
                .move_to::<D>(&device)
                .map_err(|error| error.to_string())?;
        }
        let square = kernels::run(Kernel::SumSquares, vec![grad.into_dispatch()]).remove(0);
        self.squares
            .push((name, Tensor::<1>::from_dispatch(square).cast(DType::F32)));
        Ok(())
    }
}

impl ModuleVisitor for Survey<'_> {
    track_path!();

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if self.error.is_none()
            && let Err(problem) = self.check(param)
        {
            self.error = Some(Error::param(self.path.name(), problem));
        }
    }
}
