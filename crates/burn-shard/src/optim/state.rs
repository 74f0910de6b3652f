//! What an optimizer keeps for one weight.

use std::{collections::BTreeMap, fmt};

use burn::{
    module::ParamId,
    optim::{DynState, StateSink},
    tensor::Device,
};
use burn_pack::Scalar;
use burn_shard_backend::Target;

use super::Rule;
use crate::{
    Error,
    tensor::{AnyTensor, site},
};

pub(super) const MOMENTS: [&str; 2] = ["moment_1", "moment_2"];
pub(super) const MASTER: &str = "master";
pub(super) const TIME: &str = "time";

#[derive(Clone)]
pub(crate) struct State {
    /// The rule that made it.
    pub rule: Rule,
    /// The weight's.
    pub shape: Vec<usize>,
    /// The weight's lasting id. Without one, it serves any weight of its name.
    pub owner: Option<ParamId>,
    /// A weight that is in half precision, in `f32`.
    pub(super) master: Option<AnyTensor>,
    device: Device,
    values: Values,
}

#[derive(Clone)]
#[allow(clippy::large_enum_variant, reason = "the large one is the usual one")]
pub(super) enum Values {
    Moments {
        tensors: [AnyTensor; 2],
        time: u64,
    },
    Burn(DynState),
    /// One of Burn's optimizers keeps nothing.
    None,
}

/// A state by name.
#[derive(Default)]
pub(crate) struct Named {
    pub tensors: BTreeMap<String, AnyTensor>,
    pub scalars: BTreeMap<String, Scalar>,
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "State({:?} on {:?})", self.shape, self.device)
    }
}

impl State {
    pub(super) fn new(rule: &Rule, shape: Vec<usize>, device: Device, values: Values) -> Self {
        Self {
            rule: rule.clone(),
            shape,
            owner: None,
            master: None,
            device,
            values,
        }
    }

    pub(super) fn into_values(self) -> Values {
        self.values
    }

    /// Those of the fused AdamW.
    pub(super) fn moments(&self) -> &[AnyTensor] {
        match &self.values {
            Values::Moments { tensors, .. } => tensors,
            Values::Burn(_) | Values::None => &[],
        }
    }

    pub fn move_to(&mut self, device: &Device) -> Result<(), Error> {
        let device = device.clone().without_autodiff();
        if self.device == device {
            return Ok(());
        }
        let master = self
            .master
            .as_ref()
            .map(|own| own.on(&device))
            .transpose()?;
        self.values = match (&self.rule, &self.values) {
            (_, Values::None) => Values::None,
            (_, Values::Moments { tensors, time }) => Values::Moments {
                tensors: [tensors[0].on(&device)?, tensors[1].on(&device)?],
                time: *time,
            },
            (Rule::Burn { optimizer, .. }, Values::Burn(inner)) => {
                self.check_size()?;
                Values::Burn(optimizer.to_device_dyn(inner.clone(), &device))
            }
            _ => unreachable!("a state is made by its rule"),
        };
        (self.device, self.master) = (device, master);
        Ok(())
    }

    /// The state of one of Burn's optimizers comes as a copy.
    pub fn to_named(&self) -> Result<Named, Error> {
        let mut named = self.values_by_name()?;
        named.tensors.extend(
            self.master
                .clone()
                .map(|master| (MASTER.to_owned(), master)),
        );
        Ok(named)
    }

    fn values_by_name(&self) -> Result<Named, Error> {
        match (&self.rule, &self.values) {
            (_, Values::None) => Ok(Named::default()),
            (_, Values::Moments { tensors, time }) => Ok(Named {
                tensors: MOMENTS
                    .map(str::to_owned)
                    .into_iter()
                    .zip(tensors.clone())
                    .collect(),
                scalars: [(TIME.to_owned(), Scalar::UInt(*time))].into(),
            }),
            (Rule::Burn { optimizer, .. }, Values::Burn(inner)) => {
                self.check_size()?;
                let mut sink = StateSink::default();
                optimizer.state_flatten("", inner, &mut sink);
                let device = site::waiting_room(&self.device);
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

    /// Another state of the same rule for the same weight, which has this shape.
    pub fn replaced_by(&self, named: Named, shape: &[usize]) -> Result<Self, Error> {
        Ok(Self {
            owner: self.owner,
            ..self.rule.state_from(named, shape)?
        })
    }

    /// Cut or padded with zeros, for a weight that now has this shape.
    pub fn resized(&self, shape: &[usize]) -> Result<Self, Error> {
        let mut named = self.to_named()?;
        for (key, tensor) in &mut named.tensors {
            let own = tensor.shape();
            if own.len() != shape.len() || own.len() != self.shape.len() {
                return Err(Error::InvalidArgument(format!(
                    "its optimizer state `{key}` has the shape {own:?}, which cannot be resized to \
                     go with {shape:?}"
                )));
            }
            // Adafactor keeps a dimension that it has averaged over with a length of 1.
            for dim in (0..own.len()).filter(|dim| own[*dim] == self.shape[*dim]) {
                *tensor = tensor.clone().resized(dim, shape[dim])?;
            }
            tensor.place(Target::OptimizerState);
        }
        self.replaced_by(named, shape)
    }

    /// Burn's optimizers read their state with `into_data`, and would panic at its limit.
    fn check_size(&self) -> Result<(), Error> {
        const MAX_ELEMENTS: usize = (1 << 28) - (1 << 12);
        if self.shape.iter().product::<usize>() > MAX_ELEMENTS && site::is_mesh(&self.device) {
            let reason = "one of Burn's optimizers cannot take 1 GiB of state off a mesh; the fused \
                          AdamW can";
            return Err(Error::InvalidArgument(reason.to_owned()));
        }
        Ok(())
    }
}

impl Values {
    pub(super) fn into_burn(self) -> Option<DynState> {
        match self {
            Self::Burn(state) => Some(state),
            Self::None => None,
            Self::Moments { .. } => unreachable!("a state is made by its rule"),
        }
    }
}
