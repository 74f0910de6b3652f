//! The reparameterization that masks a weight's gradient and, in a view, converts the weight at each
//! use: for mixed precision, MeZO's noise, or another device. A `Param` has room for only one, so it does
//! both. The mask is a `Param<Bool>` to Burn, whose own moves therefore carry it with the weight.
//! Conversions are added only to a borrowed clone, so the module's own slot stays free for LoRA.

use std::{
    cell::Cell,
    iter,
    sync::{Arc, OnceLock},
};

use burn::{
    module::{
        Devices, Module, ModuleMapper, ModuleVisitor, Param, ParamId, Reparameterization,
        Reparameterizer,
    },
    tensor::{Device, FloatDType, Tensor},
};
use burn_shard_kernels::AddNoise;

use super::pins::{self, MASK_NAME, Pin};
use crate::{
    autodiff::{attach, can_attach},
    tensor::{AnyTensor, by_rank, run},
};

/// What a `Param` has as its one reparameterization.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum ParamSlot {
    Free,
    Overlay,
    Lora,
    /// One that we do not know, by name.
    Other(String),
}

#[derive(Clone, Debug, Default)]
pub(super) struct Overlay {
    pub mask: Option<(ParamId, AnyTensor)>,
    /// Set whenever there is a mask.
    pub pin: Option<Arc<Pin>>,
    pub per_use: Vec<PerUse>,
}

/// A step from a weight to what a forward pass reads.
#[derive(Clone, Debug)]
pub(crate) enum PerUse {
    /// Only for a weight without autodiff.
    AddNoise(AddNoise),
    Move(Device),
    Cast(FloatDType),
}

impl PerUse {
    pub fn apply(&self, weight: AnyTensor, mask: Option<&AnyTensor>) -> AnyTensor {
        match self {
            Self::AddNoise(noise) => {
                let kept = mask.map(|mask| (mask, weight.clone()));
                let noisy = run(*noise, [weight]).remove(0);
                match kept {
                    Some((mask, kept)) => noisy.replace_where(mask, kept),
                    None => noisy,
                }
            }
            Self::Move(device) => weight.float().to_device(device).into(),
            Self::Cast(dtype) => weight.float().cast(*dtype).into(),
        }
    }
}

impl Overlay {
    pub fn is_empty(&self) -> bool {
        self.mask.is_none() && self.per_use.is_empty()
    }
}

impl Reparameterization for Overlay {
    const NAME: &'static str = MASK_NAME;

    fn apply<const D: usize>(&self, base: Tensor<D>) -> Tensor<D> {
        let mask = self.mask.as_ref().map(|(_, mask)| mask);
        let mut weight = base.into();
        if let Some(mask) = mask {
            let pin = self.pin.as_ref();
            let trained_from = pin.map(|pin| pin.trained_from.clone()).unwrap_or_default();
            let restored = pin.and_then(|pin| pin.restored(&weight));
            weight = mask_gradient(restored.unwrap_or(weight), mask, trained_from);
        }
        for step in &self.per_use {
            weight = step.apply(weight, mask);
        }
        weight.typed()
    }
}

impl Module for Overlay {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        if let Exchange::Wanted = EXCHANGE.take() {
            EXCHANGE.set(Exchange::Found(self.clone()));
        } else if let Some((id, mask)) = &self.mask {
            by_rank!(mask.shape().len(), |RANK| {
                visitor.visit_bool::<RANK>(&Param::initialized(*id, mask.clone().typed()));
            });
        }
    }

    fn map<M: ModuleMapper>(mut self, mapper: &mut M) -> Self {
        let was_loaded = pins::take_load();
        if let Exchange::Replacement(overlay) = EXCHANGE.take() {
            return overlay;
        }
        self.pin = self.pin.map(|pin| pin.after(mapper, was_loaded));
        // A mask that a record replaces gets the record's id, which shows that the notes are behind.
        self.mask = self.mask.map(|(id, mask)| {
            by_rank!(mask.shape().len(), |RANK| {
                let param = mapper.map_bool::<RANK>(Param::initialized(id, mask.typed()));
                (param.id, AnyTensor::from(param.val()).plain())
            })
        });
        self
    }

    fn to_device(mut self, device: &Device) -> Self {
        if let Some((_, mask)) = &mut self.mask {
            // Burn's signature leaves no room for an error.
            *mask = mask.on(device).expect("the mask can be moved");
            self.pin = self.pin.map(|pin| pin.moved(mask.clone()));
        }
        self
    }

    fn fork(self, device: &Device) -> Self {
        self.to_device(device)
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        devices
    }

    fn train(self) -> Self {
        self
    }

    fn valid(&self) -> Self {
        self.clone()
    }

    fn materialize(self) -> Self {
        self
    }
}

#[derive(Default)]
enum Exchange {
    #[default]
    None,
    Wanted,
    Found(Overlay),
    Replacement(Overlay),
}

thread_local! {
    /// Burn neither shows a visitor what is in a slot nor lets a mapper replace it. It does visit and map
    /// an overlay straight after its weight, so the two meet here.
    static EXCHANGE: Cell<Exchange> = const { Cell::new(Exchange::None) };
}

/// Makes the overlay that is visited next hand itself to [`found`], instead of showing its mask.
pub(super) fn want() {
    EXCHANGE.set(Exchange::Wanted);
}

pub(super) fn found() -> Overlay {
    match EXCHANGE.take() {
        Exchange::Found(overlay) => overlay,
        _ => Overlay::default(),
    }
}

/// Gives each float field, in the order of a visit, its overlay.
pub(super) fn install<M: Module>(
    module: M,
    overlays: impl Iterator<Item = (ParamSlot, Overlay)>,
) -> M {
    let module = module.apply_reparameterization(Installer(overlays));
    EXCHANGE.take();
    module
}

/// Leaves every overlay in its slot, with nothing to do.
pub(super) fn clear<M: Module>(module: M) -> M {
    let empty = (ParamSlot::Overlay, Overlay::default());
    install(module, iter::repeat(empty))
}

struct Installer<I>(I);

impl<I: Iterator<Item = (ParamSlot, Overlay)>> Reparameterizer for Installer<I> {
    type Reparam = Overlay;

    fn reparameterize<const D: usize>(
        &mut self,
        _path: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<Overlay>) {
        match self.0.next() {
            Some((ParamSlot::Free, overlay)) if !overlay.is_empty() => {
                return (param, Some(overlay));
            }
            Some((ParamSlot::Overlay, overlay)) => EXCHANGE.set(Exchange::Replacement(overlay)),
            _ => {}
        }
        (param, None)
    }
}

/// Returns the weight, with a gradient that is zero where the mask is true. The backward pass leaves its
/// value in `trained_from`.
fn mask_gradient(
    weight: AnyTensor,
    mask: &AnyTensor,
    trained_from: Arc<OnceLock<AnyTensor>>,
) -> AnyTensor {
    if !weight.is_tracked() {
        return weight;
    }
    let value = weight.clone().plain();
    let mask = mask.clone();
    let seen = value.clone().in_context_of(&weight.device());
    if !can_attach(&weight.device()) {
        trained_from.get_or_init(|| seen);
        return weight.replace_where(&mask, value);
    }
    attach(&[weight], value, move |grad, _| {
        trained_from.get_or_init(|| seen);
        vec![Some(grad.zero_where(Some(&mask)))]
    })
}
