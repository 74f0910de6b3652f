//! The update of one weight, and the state that it starts from.

use burn::{
    optim::StateSource,
    tensor::{Device, Tensor},
};
use burn_pack::Scalar;
use burn_shard_backend::Target;
use burn_shard_kernels::reference::accumulator;

use super::{
    UpdateRule,
    state::{MASTER, NamedState, StateValues, TIME, WeightState},
};
use crate::{
    Error,
    tensor::{AnyTensor, by_rank, run},
};

impl UpdateRule {
    /// Returns the state before the first step. Burn's optimizers make their own in that step.
    pub fn initial(&self, weight: &AnyTensor) -> Option<WeightState> {
        let Self::Fused(config) = self else {
            return None;
        };
        let shape = weight.shape();
        let dtype = accumulator(weight.dtype()).into();
        let zeros = |_| AnyTensor::zeros(&shape, dtype, &weight.device());
        let tensors = config.moments().iter().map(zeros).collect();
        let values = StateValues::Moments { tensors, time: 0 };
        Some(WeightState::new(self, shape, weight.device(), values))
    }

    /// Takes tensors of one device without autodiff, and returns the new weight and state.
    ///
    /// In half precision a small update would round to nothing, so such a weight has a copy in `f32` in
    /// its state. An element that the copy no longer rounds to has been edited, and its copy follows.
    pub fn update(
        &self,
        lr: f64,
        grad_scale: f64,
        weight: AnyTensor,
        grad: AnyTensor,
        mut state: Option<WeightState>,
    ) -> (AnyTensor, Option<WeightState>) {
        let master = state.as_mut().and_then(|state| state.master.take());
        if !weight.is_half() {
            return self.update_wide(lr, grad_scale, weight, grad, state);
        }
        let shape = weight.shape();
        let dtype = weight.dtype();
        let device = weight.device();
        let master = match master {
            Some(master) => {
                let is_edited = master.clone().cast(dtype).differs_from(weight.clone());
                master.replace_where(&is_edited, weight.widened())
            }
            None => weight.widened(),
        };
        master.place(Target::OptimizerState);
        let (master, state) = self.update_wide(lr, grad_scale, master, grad, state);
        let mut state =
            state.unwrap_or_else(|| WeightState::new(self, shape, device, StateValues::None));
        state.master = Some(master.clone());
        (master.cast(dtype), Some(state))
    }

    fn update_wide(
        &self,
        lr: f64,
        grad_scale: f64,
        weight: AnyTensor,
        grad: AnyTensor,
        state: Option<WeightState>,
    ) -> (AnyTensor, Option<WeightState>) {
        let shape = weight.shape();
        let device = weight.device();
        let grad = grad.cast(weight.dtype());
        let values = state.map(|state| state.values);
        let (weight, values) = match self {
            Self::Fused(config) => {
                let Some(StateValues::Moments { tensors, time }) = values else {
                    unreachable!("a state is made by its rule");
                };
                let time = time + 1;
                let kernel = config.kernel(lr, grad_scale, shape.len(), time);
                let mut tensors = run(kernel, [weight, grad].into_iter().chain(tensors));
                let weight = tensors.remove(0);
                (weight, Some(StateValues::Moments { tensors, time }))
            }
            Self::Burn {
                optimizer,
                clipping,
                ..
            } => {
                let state = match values {
                    Some(StateValues::Burn(state)) => Some(state),
                    Some(StateValues::None) | None => None,
                    Some(_) => unreachable!("a state is made by its rule"),
                };
                let mut grad = grad.float();
                if grad_scale != 1.0 {
                    grad = grad * grad_scale;
                }
                if let Some(clipping) = clipping {
                    let whole = AnyTensor::from(grad);
                    grad = by_rank!(shape.len(), |RANK| {
                        AnyTensor::from(clipping.clip_gradient::<RANK>(whole.typed())).float()
                    });
                }
                let weight = weight.float().into_bridge();
                let grad = grad.into_bridge();
                let (weight, state) = optimizer.step_dyn(shape.len(), lr, weight, grad, state);
                let weight = Tensor::<1>::from_bridge(weight).into();
                (weight, state.map(StateValues::Burn))
            }
        };
        let state = values.map(|values| WeightState::new(self, shape, device, values));
        (weight, state)
    }

    /// Makes the state of a weight of this shape, on the device of the tensors.
    pub fn state_from(&self, mut named: NamedState, shape: &[usize]) -> Result<WeightState, Error> {
        let misfit = || Error::invalid(format!("its state is not one of {}", self.kind()));
        let master = named.tensors.remove(MASTER);
        if master.as_ref().is_some_and(|own| own.shape() != shape) {
            return Err(misfit());
        }
        let mut device = Device::flex();
        let values = match self {
            Self::Fused(config) => {
                let Some(&Scalar::UInt(time)) = named.scalars.get(TIME) else {
                    return Err(misfit());
                };
                let mut tensors = Vec::new();
                for key in config.moments() {
                    let moment = named.tensors.remove(*key).filter(|m| m.shape() == shape);
                    tensors.push(moment.ok_or_else(misfit)?);
                }
                device = tensors.first().map_or(device, AnyTensor::device);
                StateValues::Moments { tensors, time }
            }
            Self::Burn { optimizer, .. } => {
                let is_empty = named.tensors.is_empty() && named.scalars.is_empty();
                let mut source = StateSource::new(named.scalars);
                for (key, mut tensor) in named.tensors {
                    if tensor.is_half() {
                        tensor = tensor.widened();
                    }
                    source.insert_tensor(key, tensor.download()?);
                }
                match optimizer.state_unflatten(shape.len(), "", &mut source, &device) {
                    Some(state) => StateValues::Burn(state),
                    None if is_empty => StateValues::None,
                    None => return Err(misfit()),
                }
            }
        };
        let master = master.map(|master| master.on(&device)).transpose()?;
        let mut state = WeightState::new(self, shape.to_vec(), device, values);
        state.master = master;
        Ok(state)
    }
}
