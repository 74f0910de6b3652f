use std::collections::HashMap;

use burn::module::{Module, ParamGroup};
use burn_shard_kernels::Perturb;

use super::{Perturbed, trainable};
use crate::{
    Error, Gradients,
    compat::groups::Selector,
    error::require,
    params::{Entry, Params},
    tensor::{AnyTensor, read_numbers, run},
};

/// ASAM's η.
const FLOOR: f64 = 0.01;

/// A move of the weights along their gradient `g`, for a second pass over the same batch.
///
/// | Method | Move | Norm `‖·‖` | The optimizer gets | `eps` |
/// |---|---|---|---|---|
/// | FGM | `eps g/‖g‖` | per weight | clean + perturbed | 1 |
/// | PGD | steps of `alpha g/‖g‖`, kept within `eps` | per weight | clean + last | 1 |
/// | AWP | `eps ‖w‖ g/‖g‖`, with two or more dimensions | per weight | perturbed | 0.01 |
/// | SAM | `eps g/‖g‖` | over all | perturbed | 0.05 |
/// | ASAM | `eps T² g/‖T g‖` | over all | perturbed | 0.5 |
///
/// `T` is `abs(w) + 0.01` with two or more dimensions, and otherwise 1. Norms span all members,
/// count a tied weight once and leave frozen elements out. A norm that is zero or not finite skips
/// its move.
///
/// ```
/// # use burn::{nn::LinearConfig, prelude::*};
/// # let mesh = burn_shard::Mesh::cpu(3)?;
/// # let device = mesh.device().autodiff();
/// # let mut model = mesh.shard(LinearConfig::new(8, 5).init(&device))?;
/// use burn::{module::ParamGroup, nn::Linear};
/// use burn_shard::{Gradients, Perturbation};
///
/// let x = Tensor::<2>::ones([4, 8], &device);
/// let pass = |model: &Linear| Gradients::of(model, model.forward(x.clone()).square().mean().backward());
/// let weight = || ParamGroup::from_path("weight");
/// for method in [
///     Perturbation::fgm(weight()).with_eps(0.1),
///     Perturbation::pgd(weight()).with_steps(2).with_alpha(0.1),
///     Perturbation::awp(),
///     Perturbation::sam().with_params(weight()),
///     Perturbation::asam(),
/// ] {
///     method.check(&model)?;
///     let for_the_optimizer = method.gradients(&mut model, pass)?;
/// }
///
/// // The same as SAM's passes, by hand.
/// let clean = pass(&model);
/// let for_the_optimizer = pass(&*Perturbation::sam().perturb(&mut model, &clean)?);
/// # Ok::<(), burn_shard::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Perturbation {
    method: MethodKind,
    params: Option<Selector>,
    eps: f64,
    alpha: f64,
    steps: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum MethodKind {
    Fgm,
    Pgd,
    Awp,
    Sam,
    Asam,
}

/// PGD's move so far, by entry.
type Offsets = HashMap<usize, AnyTensor>;

impl Perturbation {
    fn new(method: MethodKind, params: Option<ParamGroup>, eps: f64) -> Self {
        Self {
            method,
            params: params.map(Selector::from),
            eps,
            alpha: 0.3,
            steps: 3,
        }
    }

    /// The fast gradient method (Miyato et al., 2017) on weights, usually the embedding.
    pub fn fgm(params: ParamGroup) -> Self {
        Self::new(MethodKind::Fgm, Some(params), 1.0)
    }

    /// Projected gradient ascent (Madry et al., 2018) on weights, in three steps of 0.3.
    pub fn pgd(params: ParamGroup) -> Self {
        Self::new(MethodKind::Pgd, Some(params), 1.0)
    }

    /// Adversarial weight perturbation (Wu et al., 2020).
    pub fn awp() -> Self {
        Self::new(MethodKind::Awp, None, 0.01)
    }

    /// Sharpness-aware minimisation (Foret et al., 2021), with one move for the whole batch.
    pub fn sam() -> Self {
        Self::new(MethodKind::Sam, None, 0.05)
    }

    /// Adaptive SAM (Kwon et al., 2021).
    pub fn asam() -> Self {
        Self::new(MethodKind::Asam, None, 0.5)
    }

    /// Moves the trainable weights in this group, each of which must then have a gradient. By
    /// default, AWP, SAM and ASAM move every weight that has one.
    #[must_use]
    pub fn with_params(mut self, params: ParamGroup) -> Self {
        self.params = Some(params.into());
        self
    }

    /// Sets the size of the move.
    #[must_use]
    pub fn with_eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// Sets the length of each of PGD's steps.
    #[must_use]
    pub fn with_alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Sets the number of PGD's steps.
    #[must_use]
    pub fn with_steps(self, steps: usize) -> Self {
        Self { steps, ..self }
    }

    /// Checks the settings against a module, as every other call does first.
    pub fn check<M: Module>(&self, module: &M) -> Result<(), Error> {
        self.chosen(&Params::of(module)?).map(drop)
    }

    /// Runs all of the method's passes, and returns what the optimizer is to get. `pass` computes
    /// the gradients of the module that it is given, on the same batch each time.
    pub fn gradients<M: Module>(
        &self,
        module: &mut M,
        mut pass: impl FnMut(&M) -> Gradients,
    ) -> Result<Gradients, Error> {
        self.check(module)?;
        let mut grads = pass(module);
        let mut clean = match self.method {
            MethodKind::Fgm | MethodKind::Pgd => grads.clone(),
            _ => Gradients::new(),
        };
        let mut offsets = Offsets::new();
        let moves = match self.method {
            MethodKind::Pgd => self.steps,
            _ => 1,
        };
        for _ in 0..moves {
            let params = self.moved(Params::of(module)?, &grads, &mut offsets)?;
            drop(grads);
            grads = pass(&Perturbed::new(module, params));
        }
        clean.merge(grads);
        Ok(clean)
    }

    /// Makes one move, which for PGD is its first step, for a loop of your own.
    pub fn perturb<'a, M: Module>(
        &self,
        module: &'a mut M,
        grads: &Gradients,
    ) -> Result<Perturbed<'a, M>, Error> {
        let params = self.moved(Params::of(module)?, grads, &mut Offsets::new())?;
        Ok(Perturbed::new(module, params))
    }

    fn chosen(&self, params: &Params) -> Result<Vec<usize>, Error> {
        require("the perturbation's eps", self.eps, 0.0..f64::INFINITY)?;
        require("the perturbation's alpha", self.alpha, 0.0..f64::INFINITY)?;
        let steps = self.steps as f64;
        require("the perturbation's number of steps", steps, 1.0..)?;
        let can_move = |entry: &Entry| self.method != MethodKind::Awp || entry.shape.len() >= 2;
        let problem = "AWP moves only weights with two or more dimensions";
        params.narrow(trainable(params, self.params.as_ref())?, can_move, problem)
    }

    fn moved(
        &self,
        mut params: Params,
        grads: &Gradients,
        offsets: &mut Offsets,
    ) -> Result<Params, Error> {
        let mut chosen = self.chosen(&params)?;
        let has_gradient = |index: &usize| grads.contains(&params.entries[*index]);
        if self.params.is_none() && chosen.iter().any(has_gradient) {
            chosen.retain(has_gradient);
        }
        let entries: Vec<_> = chosen.iter().map(|index| &params.entries[*index]).collect();
        let directions = entries.iter().map(|entry| grads.required(entry));
        let mut directions = directions.collect::<Result<Vec<_>, _>>()?;

        let measured = |(entry, grad): (&&Entry, &AnyTensor)| match self.floor(entry) {
            Some(floor) => AnyTensor::from(entry.value().float().abs() + floor).times(grad.clone()),
            None => grad.clone(),
        };
        let lengths = norms(entries.iter().zip(&directions).map(measured))?;
        let each = |size: f64| lengths.iter().map(move |length| ratio(size, *length));
        let scales: Vec<f64> = match self.method {
            MethodKind::Fgm => each(self.eps).collect(),
            MethodKind::Awp => {
                let unfrozen = entries.iter().map(|e| e.value().zero_where(e.mask()));
                let pairs = each(self.eps).zip(norms(unfrozen)?);
                pairs.map(|(scale, size)| scale * size).collect()
            }
            MethodKind::Sam | MethodKind::Asam => {
                let square: f64 = lengths.iter().map(|length| length * length).sum();
                vec![ratio(self.eps, square.sqrt()); chosen.len()]
            }
            MethodKind::Pgd => {
                for ((index, direction), scale) in
                    chosen.iter().zip(&mut directions).zip(each(self.alpha))
                {
                    let zeros = || {
                        AnyTensor::zeros(&direction.shape(), direction.dtype(), &direction.device())
                    };
                    let offset = offsets.remove(index).unwrap_or_else(zeros);
                    *direction = along(offset, direction.clone(), scale, None);
                }
                let lengths = norms(directions.iter().cloned())?;
                for ((index, offset), length) in chosen.iter().zip(&mut directions).zip(lengths) {
                    if length > self.eps {
                        *offset = (offset.clone().float() * (self.eps / length)).into();
                    }
                    offsets.insert(*index, offset.clone());
                }
                vec![1.0; chosen.len()]
            }
        };
        for ((index, direction), scale) in chosen.into_iter().zip(directions).zip(scales) {
            let entry = &mut params.entries[index];
            let moved = along(entry.value(), direction, scale, self.floor(entry));
            entry.set(moved, &entry.device());
        }
        Ok(params)
    }

    fn floor(&self, entry: &Entry) -> Option<f64> {
        (self.method == MethodKind::Asam && entry.shape.len() >= 2).then_some(FLOOR)
    }
}

fn norms(tensors: impl Iterator<Item = AnyTensor>) -> Result<Vec<f64>, Error> {
    let squares = read_numbers(tensors.map(|tensor| tensor.sum_squares()).collect())?;
    Ok(squares.into_iter().map(f64::sqrt).collect())
}

fn ratio(size: f64, length: f64) -> f64 {
    if length > 0.0 && length.is_finite() {
        size / length
    } else {
        0.0
    }
}

fn along(base: AnyTensor, direction: AnyTensor, scale: f64, floor: Option<f64>) -> AnyTensor {
    // Zero times a direction that is not finite would not be zero.
    if scale == 0.0 {
        return base;
    }
    run(Perturb { scale, floor }, [base, direction]).remove(0)
}
