//! Keeps a mask's elements frozen under Burn's own optimizers, whose decay and momentum move an element
//! that has no gradient.
//!
//! They write the weight where no overlay can stop them, and only then map the overlay. So the overlay
//! *pins* the values from before, and shows those in the weight's place: to forward passes, to Burn's
//! records through the save mapper, and to our own calls, which write them back.

use std::{
    cell::Cell,
    sync::{Arc, OnceLock, Weak},
};

use burn::{
    module::{ModuleMapper, Param, ParamId},
    tensor::Tensor,
};
use parking_lot::Mutex;

use crate::{
    compat::modules::{REPARAMETERIZATION, is_optimizer},
    tensor::{AnyTensor, by_rank},
};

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
    siblings: SharedPins,
}

/// The pins of all clones of a weight. Its save mapper sees no overlay, so it asks here.
#[derive(Clone, Debug, Default)]
pub(super) struct SharedPins(Arc<Mutex<Vec<Weak<Pin>>>>);

impl SharedPins {
    /// Makes the first pin of a weight whose frozen values are right.
    pub fn first_pin(&self, id: ParamId, mask: AnyTensor) -> Arc<Pin> {
        self.add(Pin {
            id,
            mask,
            values: None,
            trained_from: Arc::default(),
            edition: ParamId::new(),
            siblings: self.clone(),
        })
    }

    /// Returns the weight with its frozen values, or as it is if its clones disagree on those.
    pub fn restore(&self, weight: AnyTensor) -> AnyTensor {
        let pins: Vec<_> = self.0.lock().iter().filter_map(Weak::upgrade).collect();
        if pins.iter().any(|pin| pin.edition != pins[0].edition) {
            return weight;
        }
        let restored = pins.iter().find_map(|pin| pin.restored(&weight));
        restored.unwrap_or(weight)
    }

    fn add(&self, pin: Pin) -> Arc<Pin> {
        let pin = Arc::new(pin);
        let mut pins = self.0.lock();
        pins.retain(|pin| pin.strong_count() > 0);
        pins.push(Arc::downgrade(&pin));
        pin
    }
}

impl Pin {
    /// Returns the weight with its frozen values, if they may have moved.
    pub fn restored(&self, weight: &AnyTensor) -> Option<AnyTensor> {
        let values = self.values.as_ref()?;
        if values.shape() != weight.shape() {
            return None;
        }
        // A copy that has failed leaves the weight as it is, on a device that has failed too.
        let mask = self.mask.on(&weight.device()).ok()?;
        let values = values.on(&weight.device()).ok()?.cast(weight.dtype());
        Some(weight.clone().replace_where(&mask, values))
    }

    /// Makes the pin for the weight that `mapper` has just made, or has loaded.
    pub fn after(&self, mapper: &mut impl ModuleMapper, was_loaded: bool) -> Arc<Self> {
        let (values, is_same) = match (self.trained_from.get(), &self.values) {
            _ if was_loaded => (None, false),
            (Some(weight), _) if is_optimizer(mapper, weight.dtype(), &weight.device()) => {
                (Some(weight.clone()), true)
            }
            // Any other mapper may edit the frozen elements too.
            (_, Some(values)) => {
                let mapped = self.mapped_as_weight(mapper, values);
                let is_same = mapped.as_ref().is_some_and(|own| own.is_clone_of(values));
                (mapped, is_same)
            }
            _ => (None, false),
        };
        let kept_edition = is_same.then_some(self.edition);
        self.siblings.add(Self {
            values,
            trained_from: Arc::default(),
            edition: kept_edition.unwrap_or_else(ParamId::new),
            ..self.clone()
        })
    }

    pub fn moved(&self, mask: AnyTensor) -> Arc<Self> {
        let on_device = |values: &AnyTensor| {
            let moved = values.on(&mask.device()).expect("the mask has moved");
            moved.in_context_of(&values.device())
        };
        self.siblings.add(Self {
            values: self.values.as_ref().map(on_device),
            mask,
            ..self.clone()
        })
    }

    /// Maps the values as if they were the weight. Returns `None` if the result is not plain floats.
    fn mapped_as_weight(
        &self,
        mapper: &mut impl ModuleMapper,
        values: &AnyTensor,
    ) -> Option<AnyTensor> {
        let is_trained = values.device().is_autodiff();
        mapper.exit_module(MASK_NAME, REPARAMETERIZATION);
        let mapped: AnyTensor = by_rank!(values.shape().len(), |RANK| {
            let leaf: Tensor<RANK> = values.clone().typed();
            let param = Param::initialized(self.id, leaf.set_require_grad(is_trained));
            mapper.map_float(param).base().into()
        });
        mapper.enter_module(MASK_NAME, REPARAMETERIZATION);
        let is_float = mapped.dtype().is_float();
        is_float.then(|| mapped.plain().in_context_of(&values.device()))
    }
}
