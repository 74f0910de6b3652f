//! The update of one weight, and the state that it keeps.

use std::{collections::BTreeMap, fmt, sync::Arc};

use burn::{
    module::ParamId,
    optim::{DynOptimizer, DynState, StateSink, StateSource},
    tensor::{Device, Tensor},
};
use burn_pack::Scalar;
use burn_shard_kernels::{Kernel, reference::accumulator};

use super::AdamWConfig;
use crate::{
    Error,
    tensor::{AnyTensor, run, site},
};

const MOMENTS: [&str; 2] = ["moment_1", "moment_2"];
const TIME: &str = "time";

#[derive(Clone)]
pub(crate) enum Rule {
    Fused(AdamWConfig),
    Burn {
        optimizer: Arc<dyn DynOptimizer>,
        kind: &'static str,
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

/// What an optimizer keeps for one weight.
#[derive(Clone)]
pub(crate) struct State {
    /// The weight's.
    pub shape: Vec<usize>,
    /// The weight's lasting id. Without one, it serves any weight of its name.
    pub owner: Option<ParamId>,
    device: Device,
    values: Values,
}

#[derive(Clone)]
#[allow(clippy::large_enum_variant, reason = "the large one is the usual one")]
enum Values {
    Moments { tensors: [AnyTensor; 2], time: u64 },
    Burn(DynState),
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "State({:?} on {:?})", self.shape, self.device)
    }
}

/// A state by name.
#[derive(Default)]
pub(crate) struct Named {
    pub tensors: BTreeMap<String, AnyTensor>,
    pub scalars: BTreeMap<String, Scalar>,
}

impl Rule {
    /// The name under which its state is saved.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Fused(_) => "FusedAdamW",
            Self::Burn { kind, .. } => kind,
        }
    }

    /// The state before the first step, where that is known.
    pub fn initial(&self, weight: &AnyTensor) -> Option<State> {
        let (shape, device) = (weight.shape(), weight.device());
        let zeros = |()| AnyTensor::zeros(&shape, accumulator(weight.dtype()).into(), &device);
        let values = matches!(self, Self::Fused(_)).then(|| Values::Moments {
            tensors: [(); 2].map(zeros),
            time: 0,
        });
        values.map(|values| State {
            shape,
            owner: None,
            device,
            values,
        })
    }

    /// Takes tensors of one device without autodiff, and returns the new weight and state.
    pub fn update(
        &self,
        lr: f64,
        grad_scale: f64,
        weight: AnyTensor,
        grad: AnyTensor,
        state: Option<State>,
    ) -> (AnyTensor, Option<State>) {
        let (shape, device) = (weight.shape(), weight.device());
        let (weight, values) = match (
            self,
            state.or_else(|| self.initial(&weight)).map(|s| s.values),
        ) {
            (Self::Fused(config), Some(Values::Moments { tensors, time })) => {
                let step = config.step(lr, grad_scale, shape.len(), time + 1);
                let outputs = run(
                    Kernel::AdamW(step),
                    [weight, grad].into_iter().chain(tensors),
                );
                let [weight, tensors @ ..]: [_; 3] =
                    outputs.try_into().expect("AdamW has three outputs");
                (
                    weight,
                    Some(Values::Moments {
                        tensors,
                        time: step.time,
                    }),
                )
            }
            (Self::Burn { optimizer, .. }, values) => {
                let state = values.map(Values::into_burn);
                let grad = if grad_scale == 1.0 {
                    grad.float()
                } else {
                    grad.float() * grad_scale
                };
                let (weight, grad) = (weight.float().into_bridge(), grad.into_bridge());
                let (weight, state) = optimizer.step_dyn(shape.len(), lr, weight, grad, state);
                (
                    Tensor::<1>::from_bridge(weight).into(),
                    state.map(Values::Burn),
                )
            }
            _ => unreachable!("a state is made by its rule"),
        };
        (
            weight,
            values.map(|values| State {
                shape,
                owner: None,
                device,
                values,
            }),
        )
    }

    pub fn move_to(&self, state: &mut State, device: &Device) -> Result<(), Error> {
        let device = device.clone().without_autodiff();
        if state.device == device {
            return Ok(());
        }
        state.values = match (self, &state.values) {
            (
                _,
                Values::Moments {
                    tensors: [first, second],
                    time,
                },
            ) => Values::Moments {
                tensors: [first.on(&device)?, second.on(&device)?],
                time: *time,
            },
            (Self::Burn { optimizer, .. }, Values::Burn(inner)) => {
                check_size(&state.shape, &state.device)?;
                Values::Burn(optimizer.to_device_dyn(inner.clone(), &device))
            }
            _ => unreachable!("a state is made by its rule"),
        };
        state.device = device;
        Ok(())
    }

    /// The state of one of Burn's optimizers comes as a copy.
    pub fn to_named(&self, state: &State) -> Result<Named, Error> {
        match (self, &state.values) {
            (_, Values::Moments { tensors, time }) => Ok(Named {
                tensors: MOMENTS
                    .map(str::to_owned)
                    .into_iter()
                    .zip(tensors.clone())
                    .collect(),
                scalars: [(TIME.to_owned(), Scalar::UInt(*time))].into(),
            }),
            (Self::Burn { optimizer, .. }, Values::Burn(inner)) => {
                check_size(&state.shape, &state.device)?;
                let mut sink = StateSink::default();
                optimizer.state_flatten("", inner, &mut sink);
                let device = site::waiting_room(&state.device);
                let tensor = |(key, data)| Ok((key, AnyTensor::upload(data, &device)?));
                Ok(Named {
                    tensors: sink
                        .tensors
                        .into_iter()
                        .map(tensor)
                        .collect::<Result<_, Error>>()?,
                    scalars: sink.scalars.into_iter().collect(),
                })
            }
            _ => unreachable!("a state is made by its rule"),
        }
    }

    /// Makes the state of a weight of this shape, on the device of the tensors.
    pub fn state_from(&self, mut named: Named, shape: &[usize]) -> Result<State, Error> {
        let misfit = || Error::InvalidArgument(format!("its state is not one of {}", self.kind()));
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
                let (mut source, host) = (StateSource::new(named.scalars), Device::flex());
                for (key, tensor) in named.tensors {
                    source.insert_tensor(key, tensor.download()?);
                }
                let state = optimizer.state_unflatten(shape.len(), "", &mut source, &host);
                (Values::Burn(state.ok_or_else(misfit)?), host)
            }
        };
        Ok(State {
            shape: shape.to_vec(),
            owner: None,
            device,
            values,
        })
    }
}

impl Values {
    fn into_burn(self) -> DynState {
        match self {
            Self::Burn(state) => state,
            Self::Moments { .. } => unreachable!("a state is made by its rule"),
        }
    }
}

/// Burn's optimizers read their state with `into_data`, and would panic at its limit.
fn check_size(shape: &[usize], device: &Device) -> Result<(), Error> {
    const MAX_ELEMENTS: usize = (1 << 28) - (1 << 12);
    if shape.iter().product::<usize>() > MAX_ELEMENTS && site::is_mesh(device) {
        let reason =
            "one of Burn's optimizers cannot take 1 GiB of state off a mesh; the fused AdamW can";
        return Err(Error::InvalidArgument(reason.to_owned()));
    }
    Ok(())
}
