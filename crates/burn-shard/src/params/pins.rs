//! Keeps a mask's elements frozen under Burn's own optimizers, whose decay and momentum move an element
//! that has no gradient.
//!
//! They write the weight where no overlay can stop them, and only then map the overlay. So the overlay
//! *pins* the values from before, and shows those in the weight's place: to forward passes, to Burn's
//! records through the save mapper, and to our own calls, which write them back.

use std::{
    cell::Cell,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak},
};

use burn::{
    module::{ModuleMapper, Param, ParamId},
    tensor::{Device, Tensor},
};

use crate::tensor::{AnyTensor, by_rank};

/// The container type under which Burn visits a reparameterization.
pub(super) const REPARAMETERIZATION: &str = "Reparameterization";
/// The last part of a mask's path.
pub(crate) const MASK_NAME: &str = "frozen_elements";

thread_local! {
    /// Whether a record has just been loaded into a masked weight, whose overlay is mapped next.
    static WAS_LOADED: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn note_load() {
    WAS_LOADED.set(true);
}

pub(super) fn take_load() -> bool {
    WAS_LOADED.take()
}

/// What the overlay of a masked weight knows of its frozen values.
#[derive(Clone, Debug)]
pub(super) struct Pin {
    /// The weight's id.
    id: ParamId,
    mask: AnyTensor,
    /// A tensor with the right values where the mask is true, if the weight may have others. It has the
    /// weight's autodiff settings, as mappers expect, but no graph.
    values: Option<AnyTensor>,
    /// The weight, once a backward pass has reached it. A step may follow.
    pub trained_from: Arc<OnceLock<AnyTensor>>,
    /// Pins of one edition are for the same frozen values.
    edition: ParamId,
    family: Family,
}

/// The pins of all clones of a weight. Its save mapper sees no overlay, so it asks here.
#[derive(Clone, Debug, Default)]
pub(super) struct Family(Arc<Mutex<Vec<Weak<Pin>>>>);

impl Family {
    /// The first pin of a weight whose frozen values are right.
    pub fn first_pin(&self, id: ParamId, mask: AnyTensor) -> Arc<Pin> {
        self.add(Pin {
            id,
            mask,
            values: None,
            trained_from: Arc::default(),
            edition: ParamId::new(),
            family: self.clone(),
        })
    }

    /// The weight with its frozen values, unless its clones differ in those.
    pub fn restore(&self, weight: AnyTensor) -> AnyTensor {
        let pins: Vec<_> = self.pins().iter().filter_map(Weak::upgrade).collect();
        let agree = pins.iter().all(|pin| pin.edition == pins[0].edition);
        let pinned = pins
            .iter()
            .filter(|_| agree)
            .find_map(|pin| pin.restored(&weight));
        pinned.unwrap_or(weight)
    }

    fn add(&self, pin: Pin) -> Arc<Pin> {
        let (pin, mut pins) = (Arc::new(pin), self.pins());
        pins.retain(|pin| pin.strong_count() > 0);
        pins.push(Arc::downgrade(&pin));
        pin
    }

    fn pins(&self) -> MutexGuard<'_, Vec<Weak<Pin>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Pin {
    /// The weight with its frozen values, if they may have moved.
    pub fn restored(&self, weight: &AnyTensor) -> Option<AnyTensor> {
        let values = self
            .values
            .as_ref()
            .filter(|own| own.shape() == weight.shape())?;
        // A copy that has failed leaves the weight as it is, on a device that has failed too.
        let [mask, values] = [&self.mask, values].map(|own| own.on(&weight.device()).ok());
        Some(
            weight
                .clone()
                .replace_where(&mask?, values?.cast(weight.dtype())),
        )
    }

    /// The pin for the weight that `mapper` has just made, or has loaded.
    pub fn after(&self, mapper: &mut impl ModuleMapper, was_loaded: bool) -> Arc<Self> {
        let (values, edition) = match (self.trained_from.get(), &self.values) {
            _ if was_loaded => (None, ParamId::new()),
            (Some(weight), _) if is_optimizer(mapper, weight) => {
                (Some(weight.clone()), self.edition)
            }
            // Any other mapper may edit the frozen elements too.
            (_, Some(values)) => {
                let mapped = self.mapped_as_weight(mapper, values);
                let is_same = mapped.as_ref().is_some_and(|own| own.is_clone_of(values));
                let edition = if is_same {
                    self.edition
                } else {
                    ParamId::new()
                };
                (mapped, edition)
            }
            _ => (None, ParamId::new()),
        };
        self.family.add(Self {
            values,
            trained_from: Arc::default(),
            edition,
            ..self.clone()
        })
    }

    pub fn moved(&self, mask: AnyTensor) -> Arc<Self> {
        let on_device = |values: &AnyTensor| {
            let moved = values.on(&mask.device()).expect("the mask has moved");
            moved.in_context_of(&values.device())
        };
        self.family.add(Self {
            values: self.values.as_ref().map(on_device),
            mask,
            ..self.clone()
        })
    }

    /// `None` if they are no longer plain floats.
    fn mapped_as_weight(
        &self,
        mapper: &mut impl ModuleMapper,
        values: &AnyTensor,
    ) -> Option<AnyTensor> {
        mapper.exit_module(MASK_NAME, REPARAMETERIZATION);
        let mapped: AnyTensor = by_rank!(values.shape().len(), |RANK| {
            let param = Param::initialized(self.id, as_leaf(values).typed::<RANK, _>());
            mapper.map_float(param).base().into()
        });
        mapper.enter_module(MASK_NAME, REPARAMETERIZATION);
        mapped
            .dtype()
            .is_float()
            .then(|| mapped.plain().in_context_of(&values.device()))
    }
}

/// Burn hides a mapper's type from a reparameterization, so it is told by what it does. An optimizer takes
/// every parameter apart, which initialises a lazy one, and leaves one that has no gradient as it is.
/// This one has no elements, so that it shifts no offset that another mapper keeps.
fn is_optimizer(mapper: &mut impl ModuleMapper, like: &AnyTensor) -> bool {
    let empty = AnyTensor::zeros(&[0], like.dtype(), &like.device());
    let value = as_leaf(&empty.clone().in_context_of(&like.device())).float();
    let init = move |_: &Device, _| value.clone();
    let probe =
        Param::<Tensor<1>>::uninitialized(ParamId::new(), init, like.device(), false, [0].into());
    let mapped = mapper.map_float(probe);
    mapped.is_initialized() && empty.is_shared()
}

fn as_leaf(values: &AnyTensor) -> AnyTensor {
    let is_trained = values.device().is_autodiff();
    values.clone().float().set_require_grad(is_trained).into()
}
