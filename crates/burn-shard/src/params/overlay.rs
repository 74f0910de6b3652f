//! The reparameterization that masks a weight's gradient and, in a view, converts the weight at each
//! use. A `Param` has room for only one, so it does both.

use std::{cell::Cell, iter};

use burn::{
    module::{
        Devices, Module, ModuleMapper, ModuleVisitor, Param, ParamId, Reparameterization,
        Reparameterizer,
    },
    tensor::{Bool, Device, FloatDType, Tensor},
};
use burn_shard_kernels::{Kernel, Noise};

use crate::{
    autodiff::{attach, can_attach},
    tensor::{AnyTensor, run},
};

/// The last part of a mask's path.
pub(crate) const NAME: &str = "frozen_elements";

/// What a `Param` has as its one reparameterization.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Slot {
    Free,
    Overlay,
    Lora,
    /// One that we do not know, by name.
    Other(String),
}

#[derive(Clone, Debug, Default)]
pub(super) struct Overlay {
    pub mask: Option<(ParamId, AnyTensor)>,
    pub per_use: Vec<PerUse>,
}

/// A step from a weight to what a forward pass reads.
#[derive(Clone, Debug)]
pub(crate) enum PerUse {
    /// Only without autodiff.
    AddNoise(Noise),
    Move(Device),
    Cast(FloatDType),
}

impl PerUse {
    pub fn apply(&self, weight: AnyTensor, mask: Option<&AnyTensor>) -> AnyTensor {
        match self {
            Self::AddNoise(noise) => {
                let kept = mask.map(|mask| (mask, weight.clone()));
                let noisy = run(Kernel::AddNoise(*noise), [weight]).remove(0);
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
    const NAME: &'static str = NAME;

    fn apply<const D: usize>(&self, base: Tensor<D>) -> Tensor<D> {
        let mask = self.mask.as_ref().map(|(_, mask)| mask);
        let mut weight = base.into();
        if let Some(mask) = mask {
            weight = mask_gradient(weight, mask);
        }
        for step in &self.per_use {
            weight = step.apply(weight, mask);
        }
        weight.typed()
    }
}

/// Gives `$body` the mask as the `Param<Bool>` that Burn's visitors and mappers expect.
macro_rules! as_param {
    ($id:expr, $mask:expr, |$param:ident| $body:expr) => {
        as_param!($id, $mask, $param, $body; 1 2 3 4 5 6 7 8)
    };
    ($id:expr, $mask:expr, $param:ident, $body:expr; $($rank:literal)*) => {
        match $mask.shape().len() {
            $($rank => {
                let $param = Param::initialized($id, $mask.clone().typed::<$rank, Bool>());
                $body
            })*
            rank => unreachable!("Burn reparameterizes no tensor of rank {rank}"),
        }
    };
}

impl Module for Overlay {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        if let Exchange::Wanted = EXCHANGE.take() {
            EXCHANGE.set(Exchange::Found(self.clone()));
        } else if let Some((id, mask)) = &self.mask {
            as_param!(*id, mask, |param| visitor.visit_bool(&param));
        }
    }

    fn map<M: ModuleMapper>(mut self, mapper: &mut M) -> Self {
        if let Exchange::Replacement(overlay) = EXCHANGE.take() {
            return overlay;
        }
        // A mask that a record replaces gets the record's id, which shows that the notes are behind.
        self.mask = self.mask.map(|(id, mask)| {
            as_param!(id, mask, |param| {
                let param = mapper.map_bool(param);
                (param.id, AnyTensor::from(param.val()).plain())
            })
        });
        self
    }

    fn to_device(mut self, device: &Device) -> Self {
        if let Some((_, mask)) = &mut self.mask {
            // Burn's signature leaves no room for an error.
            *mask = mask.on(device).expect("the mask can be moved");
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
    /// Burn neither shows what is in a slot nor replaces it. It does visit and map an overlay straight
    /// after its weight, so the two meet here.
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
pub(super) fn install<M: Module>(module: M, overlays: impl Iterator<Item = (Slot, Overlay)>) -> M {
    let module = module.apply_reparameterization(Installer(overlays));
    EXCHANGE.take();
    module
}

/// Leaves every overlay in its slot, with nothing to do.
pub(super) fn clear<M: Module>(module: M) -> M {
    install(module, iter::repeat((Slot::Overlay, Overlay::default())))
}

struct Installer<I>(I);

impl<I: Iterator<Item = (Slot, Overlay)>> Reparameterizer for Installer<I> {
    type Reparam = Overlay;

    fn reparameterize<const D: usize>(
        &mut self,
        _path: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<Overlay>) {
        match self.0.next() {
            Some((Slot::Free, overlay)) if !overlay.is_empty() => return (param, Some(overlay)),
            Some((Slot::Overlay, overlay)) => EXCHANGE.set(Exchange::Replacement(overlay)),
            _ => {}
        }
        (param, None)
    }
}

/// The weight, with a gradient that is zero where the mask is true.
fn mask_gradient(weight: AnyTensor, mask: &AnyTensor) -> AnyTensor {
    if !weight.is_tracked() {
        return weight;
    }
    let (value, mask) = (weight.clone().plain(), mask.clone());
    if !can_attach(&weight.device()) {
        return weight.replace_where(&mask, value);
    }
    attach(&[weight], value, move |grad, _| {
        vec![Some(grad.zero_where(Some(&mask)))]
    })
}
