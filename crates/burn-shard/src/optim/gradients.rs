use std::collections::HashMap;

use burn::{
    module::{Module, ModuleVisitor, Param, ParamId},
    optim::GradientsParams,
    tensor::{self, Tensor, TensorData},
};
use burn_shard_kernels::reference::accumulator;

use crate::{
    Error, Part,
    params::{Entry, Params, PriorStatistics},
    tensor::AnyTensor,
};

/// The gradients of a module's weights.
///
/// Unlike Burn's `GradientsParams`, which keeps the gradient of only one field of a tied weight
/// once those fields are separate tensors, this adds them up.
///
/// ```
/// # use burn::{nn::LinearConfig, prelude::*};
/// # let mesh = burn_shard::Mesh::cpu(3)?;
/// # let device = mesh.device().autodiff();
/// # let mut model = mesh.shard(LinearConfig::new(8, 5).init(&device))?;
/// use burn_shard::Gradients;
///
/// let loss = || model.forward(Tensor::<2>::ones([1, 8], &device)).sum();
/// let mut grads = Gradients::new();
/// let first = loss();
/// grads.accumulate(&model, first.backward());
/// grads.add_loss(first);
/// grads.merge(Gradients::of(&model, loss().backward()));
/// assert_eq!(grads.read(&model, "bias")?, TensorData::from([2.0f32; 5]));
/// grads.write(&model, "bias", [0.0; 5])?;
/// assert!(grads.get::<2>(model.weight.id).is_some());
///
/// // To Burn's own type, and back.
/// let for_burn = grads.into_params(&model)?;
/// let grads = Gradients::from_params(&model, for_burn)?;
/// # Ok::<(), burn_shard::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Gradients {
    pub(super) sums: HashMap<ParamId, AnyTensor>,
    /// Weights that were the results of ops in the module that was asked, and so had none.
    pub(super) stranded: Vec<ParamId>,
    /// The terms of the loss, one number each.
    pub(super) loss: Vec<Tensor<1>>,
    /// The running statistics from before the first pass.
    pub(super) statistics: Option<PriorStatistics>,
}

impl Gradients {
    /// Makes an empty set of gradients.
    pub fn new() -> Self {
        Self::default()
    }

    /// The module's gradients from a backward pass.
    pub fn of<M: Module>(module: &M, backward: tensor::Gradients) -> Self {
        let mut grads = Self::new();
        grads.accumulate(module, backward);
        grads
    }

    /// Takes over Burn's gradients of the module, as `TrainStep::optimize` gets them.
    pub fn from_params<M: Module>(module: &M, mut params: GradientsParams) -> Result<Self, Error> {
        let mut grads = Self {
            statistics: Some(PriorStatistics::of(module)),
            ..Self::new()
        };
        for entry in Params::of(module)?.weights() {
            if let Some(grad) = entry.fields[0].param.take_gradient(&mut params) {
                grads.add_one(entry.id, grad);
            }
        }
        check_none_foreign(params.len())?;
        Ok(grads)
    }

    /// These gradients as Burn's optimizers and `TrainOutput` take them.
    pub fn into_params<M: Module>(mut self, module: &M) -> Result<GradientsParams, Error> {
        let mut params = GradientsParams::new();
        for entry in Params::of(module)?.weights() {
            if let Some(grad) = self.sums.remove(&entry.id) {
                let param = &entry.fields[0].param;
                param.register_gradient(&mut params, grad.cast(entry.dtype()));
            }
        }
        check_none_foreign(self.sums.len())?;
        Ok(params)
    }

    /// Adds the module's gradients from another backward pass. Sums are kept in at least `f32`.
    pub fn accumulate<M: Module>(&mut self, module: &M, backward: tensor::Gradients) {
        self.statistics
            .get_or_insert_with(|| PriorStatistics::of(module));
        let grads = self;
        module.visit(&mut Accumulator { grads, backward });
    }

    /// Adds other gradients of the same module.
    pub fn merge(&mut self, other: Self) {
        for (id, grad) in other.sums {
            self.add_one(id, grad);
        }
        self.stranded.extend(other.stranded);
        self.loss.extend(other.loss);
        self.statistics = self.statistics.take().or(other.statistics);
    }

    /// Adds to the loss that the step checks and [reports](crate::Optimizer::loss). The step reads it
    /// together with the gradients' norm, so that it waits for the device only once.
    pub fn add_loss(&mut self, loss: Tensor<1>) {
        let loss = loss.without_autodiff();
        let wide = accumulator(loss.dtype());
        self.loss.push(loss.cast(wide).sum_dim(0));
    }

    /// The gradient of the parameter with this id, if it has one and its rank is `D`.
    pub fn get<const D: usize>(&self, id: ParamId) -> Option<Tensor<D>> {
        let grad = self.sums.get(&id).filter(|grad| grad.shape().len() == D)?;
        Some(grad.clone().typed())
    }

    /// Copies a weight's gradient, or a part of it, to the host. It is summed over all members.
    pub fn read<M: Module>(&self, module: &M, part: impl Into<Part>) -> Result<TensorData, Error> {
        let part = part.into();
        let params = Params::of(module)?;
        let entry = &params.entries[params.index_of(&part)?];
        let located = part.in_state(entry, &entry.shape)?;
        located.read(self.required(entry)?)
    }

    /// Replaces a trainable weight's gradient, or a part of it. A missing one starts as zeros.
    pub fn write<M: Module>(
        &mut self,
        module: &M,
        part: impl Into<Part>,
        values: impl Into<TensorData>,
    ) -> Result<(), Error> {
        let part = part.into();
        let params = Params::of(module)?;
        let entry = &params.entries[params.index_of(&part)?];
        let old = if entry.is_trainable() && !self.contains(entry) {
            AnyTensor::zeros(&entry.shape, entry.dtype(), &entry.device())
        } else {
            self.required(entry)?
        };
        let located = part.in_state(entry, &entry.shape)?;
        let new = located.write(old, values.into())?;
        self.sums.insert(entry.id, new);
        Ok(())
    }

    pub(crate) fn contains(&self, entry: &Entry) -> bool {
        self.sums.contains_key(&entry.id)
    }

    /// Returns a trainable weight's gradient, on the weight's device and zero where the weight is frozen.
    pub(crate) fn required(&self, entry: &Entry) -> Result<AnyTensor, Error> {
        let grad = match self.sums.get(&entry.id) {
            _ if entry.frozen => Err("it is frozen, so it has no gradient"),
            _ if !entry.is_trainable() => Err("it is a buffer, so it has no gradient"),
            grad => grad.ok_or("it has no gradient: did the loss depend on it?"),
        };
        let grad = grad.map_err(|problem| entry.error(problem))?;
        Ok(fitted(grad.clone(), entry)?.cast(entry.dtype()))
    }

    fn add_one(&mut self, id: ParamId, grad: AnyTensor) {
        let sum = match self.sums.remove(&id) {
            Some(mut sum) => {
                // The weight may have moved since the earlier pass.
                if sum.device() != grad.device() {
                    sum = sum.float().to_device(&grad.device()).into();
                }
                sum.widened().plus(grad.plain().widened())
            }
            None => grad.plain(),
        };
        self.sums.insert(id, sum);
    }
}

/// Returns the gradient on its weight's device, and zero where the weight is frozen.
pub(super) fn fitted(mut grad: AnyTensor, entry: &Entry) -> Result<AnyTensor, Error> {
    if grad.shape() != entry.shape {
        let shapes = format!("{:?}, but its gradient has {:?}", entry.shape, grad.shape());
        return Err(entry.error(format!("its shape is {shapes}")));
    }
    if grad.device() != entry.device() {
        grad = grad.on(&entry.device())?;
    }
    Ok(grad.zero_where(entry.mask()))
}

pub(super) fn check_none_foreign(count: usize) -> Result<(), Error> {
    if count == 0 {
        return Ok(());
    }
    let reason = format!("{count} of the gradients belong to no parameter of this module");
    Err(Error::invalid(reason))
}

struct Accumulator<'a> {
    grads: &'a mut Gradients,
    backward: tensor::Gradients,
}

impl ModuleVisitor for Accumulator<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if !param.is_initialized() || !param.is_tracked() {
            return;
        }
        if !param.is_require_grad() {
            self.grads.stranded.push(param.id);
        // Removing a leaf's gradient means that fields which share the leaf count it once.
        } else if let Some(grad) = param.grad_remove(&mut self.backward) {
            self.grads.add_one(param.id, grad.into());
        }
    }
}
