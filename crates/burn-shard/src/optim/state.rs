//! What an optimizer keeps for one weight.

use std::{collections::BTreeMap, fmt};

use burn::{
    module::ParamId,
    optim::{DynState, StateSink},
    tensor::Device,
};
use burn_pack::Scalar;
use burn_shard_backend::Target;

use super::UpdateRule;
use crate::{
    Error,
    tensor::{AnyTensor, site},
};

pub(super) const MASTER: &str = "master";
pub(super) const TIME: &str = "time";

/// By the first name of each weight.
pub(crate) type States = BTreeMap<String, WeightState>;

#[derive(Clone)]
pub(crate) struct WeightState {
    /// The rule that made it.
    pub rule: UpdateRule,
    /// The weight's shape.
    pub shape: Vec<usize>,
    /// The weight's lasting id. Without one, it serves any weight of its name.
    pub owner: Option<ParamId>,
    /// The copy in `f32` of a weight that is in half precision.
    pub(super) master: Option<AnyTensor>,
    device: Device,
    pub(super) values: StateValues,
}

#[derive(Clone)]
pub(super) enum StateValues {
    Moments {
        tensors: Vec<AnyTensor>,
        time: u64,
    },
    Burn(DynState),
    /// One of Burn's optimizers keeps nothing.
    None,
}

/// A state's tensors and numbers by name, as checkpoints and users see them.
#[derive(Default)]
pub(crate) struct NamedState {
    pub tensors: BTreeMap<String, AnyTensor>,
    pub scalars: BTreeMap<String, Scalar>,
}

impl fmt::Debug for WeightState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "WeightState({:?} on {:?})", self.shape, self.device)
    }
}

impl WeightState {
    pub(super) fn new(
        rule: &UpdateRule,
        shape: Vec<usize>,
        device: Device,
        values: StateValues,
    ) -> Self {
        Self {
            rule: rule.clone(),
            shape,
            owner: None,
            master: None,
            device,
            values,
        }
    }

    /// Returns the moments of a fused rule, and none for another rule.
    pub(super) fn moments(&self) -> &[AnyTensor] {
        match &self.values {
            StateValues::Moments { tensors, .. } => tensors,
            StateValues::Burn(_) | StateValues::None => &[],
        }
    }

    pub fn move_to(&mut self, device: &Device) -> Result<(), Error> {
        let device = device.clone().without_autodiff();
        if self.device == device {
            return Ok(());
        }
        let master = self.master.as_ref().map(|own| own.on(&device));
        let master = master.transpose()?;
        self.values = match (&self.rule, &self.values) {
            (_, StateValues::None) => StateValues::None,
            (_, &StateValues::Moments { ref tensors, time }) => {
                let moved = tensors.iter().map(|moment| moment.on(&device));
                let tensors = moved.collect::<Result<_, _>>()?;
                StateValues::Moments { tensors, time }
            }
            (UpdateRule::Burn { optimizer, .. }, StateValues::Burn(inner)) => {
                self.check_size()?;
                StateValues::Burn(optimizer.to_device_dyn(inner.clone(), &device))
            }
            _ => unreachable!("a state is made by its rule"),
        };
        self.device = device;
        self.master = master;
        Ok(())
    }

    /// Returns the tensors and numbers by name. Those of Burn's optimizers are copies.
    pub fn to_named(&self) -> Result<NamedState, Error> {
        let mut named = NamedState::default();
        match (&self.rule, &self.values) {
            (_, StateValues::None) => {}
            (UpdateRule::Fused(config), StateValues::Moments { tensors, time }) => {
                let keys = config.moments().iter().map(ToString::to_string);
                named.tensors.extend(keys.zip(tensors.clone()));
                named.scalars.insert(TIME.to_owned(), Scalar::UInt(*time));
            }
            (UpdateRule::Burn { optimizer, .. }, StateValues::Burn(inner)) => {
                self.check_size()?;
                let mut sink = StateSink::default();
                optimizer.state_flatten("", inner, &mut sink);
                let device = site::waiting_room(&self.device);
                for (key, data) in sink.tensors {
                    named.tensors.insert(key, AnyTensor::upload(data, &device)?);
                }
                named.scalars.extend(sink.scalars);
            }
            _ => unreachable!("a state is made by its rule"),
        }
        if let Some(master) = &self.master {
            named.tensors.insert(MASTER.to_owned(), master.clone());
        }
        Ok(named)
    }

    /// Makes another state of the same rule for the same weight, which has this shape.
    pub fn replaced_by(&self, named: NamedState, shape: &[usize]) -> Result<Self, Error> {
        Ok(Self {
            owner: self.owner,
            ..self.rule.state_from(named, shape)?
        })
    }

    /// Returns the state cut, or padded with zeros, for a weight that has been given this shape.
    pub fn resized(&self, shape: &[usize]) -> Result<Self, Error> {
        let mut named = self.to_named()?;
        for (key, tensor) in &mut named.tensors {
            let own = tensor.shape();
            if own.len() != shape.len() || own.len() != self.shape.len() {
                return Err(Error::invalid(format!(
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
            return Err(Error::invalid(reason));
        }
        Ok(())
    }
}
