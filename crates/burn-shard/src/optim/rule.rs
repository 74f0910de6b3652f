//! The update of one weight.

use std::{fmt, sync::Arc};

use burn::{
    grad_clipping::GradientClipping,
    optim::{DynOptimizer, StateSource},
    tensor::{Device, Tensor},
};
use burn_pack::Scalar;
use burn_shard_backend::Target;
use burn_shard_kernels::{Kernel, reference::accumulator};

use super::{
    AdamWConfig,
    state::{MASTER, MOMENTS, Named, State, TIME, Values},
};
use crate::{
    Error,
    tensor::{AnyTensor, by_rank, run},
};

#[derive(Clone)]
pub(crate) enum Rule {
    Fused(AdamWConfig),
    Burn {
        optimizer: Arc<dyn DynOptimizer>,
        kind: &'static str,
        /// That of its config, which takes each gradient by itself.
        clipping: Option<GradientClipping>,
    },
}

impl fmt::Debug for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fused(config) => config.fmt(f),
            Self::Burn { kind, .. } => f.write_str(kind),
        }
    }
}

impl Rule {
    /// The name under which its state is saved.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Fused(_) => "FusedAdamW",
            Self::Burn { kind, .. } => kind,
        }
    }

    pub fn validate(&self) -> Result<(), Error> {
        match self {
            Self::Fused(config) => config.validate(),
            Self::Burn { .. } => Ok(()),
        }
    }

    /// The state before the first step, where that is known.
    pub fn initial(&self, weight: &AnyTensor) -> Option<State> {
        let Self::Fused(_) = self else { return None };
        let (shape, device) = (weight.shape(), weight.device());
        let zeros = || AnyTensor::zeros(&shape, accumulator(weight.dtype()).into(), &device);
        let values = Values::Moments {
            tensors: [zeros(), zeros()],
            time: 0,
        };
        Some(State::new(self, shape, device, values))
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
        mut state: Option<State>,
    ) -> (AnyTensor, Option<State>) {
        let master = state.as_mut().and_then(|state| state.master.take());
        if !weight.is_half() {
            return self.update_wide(lr, grad_scale, weight, grad, state);
        }
        let (shape, dtype, device) = (weight.shape(), weight.dtype(), weight.device());
        let master = match master {
            Some(master) => {
                let is_edited = master.clone().cast(dtype).differs_from(weight.clone());
                master.replace_where(&is_edited, weight.widened())
            }
            None => weight.widened(),
        };
        master.place(Target::OptimizerState);
        let (master, state) = self.update_wide(lr, grad_scale, master, grad, state);
        let mut state = state.unwrap_or_else(|| State::new(self, shape, device, Values::None));
        state.master = Some(master.clone());
        (master.cast(dtype), Some(state))
    }

    fn update_wide(
        &self,
        lr: f64,
        grad_scale: f64,
        weight: AnyTensor,
        grad: AnyTensor,
        state: Option<State>,
    ) -> (AnyTensor, Option<State>) {
        let (shape, device) = (weight.shape(), weight.device());
        let grad = grad.cast(weight.dtype());
        let (weight, values) = match (self, state.map(State::into_values)) {
            (Self::Fused(config), Some(Values::Moments { tensors, time })) => {
                let step = config.step(lr, grad_scale, shape.len(), time + 1);
                let outputs = run(
                    Kernel::AdamW(step),
                    [weight, grad].into_iter().chain(tensors),
                );
                let [weight, tensors @ ..]: [_; 3] =
                    outputs.try_into().expect("AdamW has three outputs");
                let time = step.time;
                (weight, Some(Values::Moments { tensors, time }))
            }
            (
                Self::Burn {
                    optimizer,
                    clipping,
                    ..
                },
                values,
            ) => {
                let state = values.and_then(Values::into_burn);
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
                let (weight, grad) = (weight.float().into_bridge(), grad.into_bridge());
                let (weight, state) = optimizer.step_dyn(shape.len(), lr, weight, grad, state);
                (
                    Tensor::<1>::from_bridge(weight).into(),
                    state.map(Values::Burn),
                )
            }
            _ => unreachable!("a state is made by its rule"),
        };
        let state = values.map(|values| State::new(self, shape, device, values));
        (weight, state)
    }

    /// Makes the state of a weight of this shape, on the device of the tensors.
    pub fn state_from(&self, mut named: Named, shape: &[usize]) -> Result<State, Error> {
        let misfit = || Error::InvalidArgument(format!("its state is not one of {}", self.kind()));
        let master = named.tensors.remove(MASTER);
        if master
            .as_ref()
            .is_some_and(|master| master.shape() != shape)
        {
            return Err(misfit());
        }
        let (values, device) = match self {
            Self::Fused(_) => {
                let moment = |key| {
                    named
                        .tensors
                        .remove(key)
                        .filter(|moment| moment.shape() == shape)
                };
                let ([Some(first), Some(second)], Some(Scalar::UInt(time))) =
                    (MOMENTS.map(moment), named.scalars.get(TIME))
                else {
                    return Err(misfit());
                };
                let device = first.device();
                (
                    Values::Moments {
                        tensors: [first, second],
                        time: *time,
                    },
                    device,
                )
            }
            Self::Burn { optimizer, .. } => {
                let is_empty = named.tensors.is_empty() && named.scalars.is_empty();
                let (mut source, host) = (StateSource::new(named.scalars), Device::flex());
                for (key, tensor) in named.tensors {
                    let tensor = if tensor.is_half() {
                        tensor.widened()
                    } else {
                        tensor
                    };
                    source.insert_tensor(key, tensor.download()?);
                }
                let state = optimizer.state_unflatten(shape.len(), "", &mut source, &host);
                let values = state.map(Values::Burn).or(is_empty.then_some(Values::None));
                (values.ok_or_else(misfit)?, host)
            }
        };
        let master = master.map(|master| master.on(&device)).transpose()?;
        let mut state = State::new(self, shape.to_vec(), device, values);
        state.master = master;
        Ok(state)
    }
}
