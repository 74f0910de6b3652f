//! The reparameterization that carries a weight's mask and, in a view, what is done at each use.
//! A `Param` has room for only one, so it does both.

use std::{cell::Cell, collections::HashMap, vec};

use burn::{
    module::{
        Devices, Module, ModuleMapper, ModuleVisitor, Param, ParamId, Reparameterization,
        Reparameterizer,
    },
    tensor::{Bool, Device, FloatDType, Tensor},
};
use burn_shard_kernels::{Kernel, Noise};

use super::Slot;
use crate::{
    ops,
    tensor::{AnyTensor, run},
};

/// The last part of a mask's path.
pub(super) const NAME: &str = "frozen_elements";

#[derive(Clone, Debug, Default)]
pub(super) struct Overlay {
    mask: Option<(ParamId, AnyTensor)>,
    per_use: Vec<PerUse>,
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
                kept.into_iter()
                    .fold(noisy, |noisy, (mask, kept)| noisy.replace_where(mask, kept))
            }
            Self::Move(device) => weight.float().to_device(device).into(),
            Self::Cast(dtype) => weight.float().cast(*dtype).into(),
        }
    }
}

impl Reparameterization for Overlay {
    const NAME: &'static str = NAME;

    fn apply<const D: usize>(&self, base: Tensor<D>) -> Tensor<D> {
        let mask = self.mask.as_ref().map(|(_, mask)| mask);
        let weight = mask.into_iter().fold(base.into(), ops::mask_gradient);
        self.per_use
            .iter()
            .fold(weight, |weight, step| step.apply(weight, mask))
            .typed()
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
        if let Some((id, mask)) = &self.mask {
            as_param!(*id, mask, |param| visitor.visit_bool(&param));
        }
    }

    fn map<M: ModuleMapper>(mut self, mapper: &mut M) -> Self {
        if let Some(patch) = PENDING.take() {
            return patch.applied_to(self);
        }
        if let Some((id, mask)) = &mut self.mask {
            *mask = as_param!(*id, mask, |param| AnyTensor::from(
                mapper.map_bool(param).val()
            ))
            .plain();
        }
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

/// A change to one field's overlay.
pub(super) struct Patch {
    /// The new mask or its removal, with an id.
    pub mask: Option<Option<(ParamId, AnyTensor)>>,
    pub per_use: Option<PerUse>,
}

impl Patch {
    fn is_empty(&self) -> bool {
        self.mask.is_none() && self.per_use.is_none()
    }

    fn applied_to(self, mut overlay: Overlay) -> Overlay {
        overlay.mask = self.mask.unwrap_or(overlay.mask);
        overlay.per_use.extend(self.per_use);
        overlay
    }
}

thread_local! {
    /// Burn can fill a free slot, but keeps whatever is in a taken one. It does call the overlay's
    /// `map` straight after the weight's, so a patch waits here between the two.
    static PENDING: Cell<Option<Patch>> = const { Cell::new(None) };
}

/// Applies a patch to each float field, in the order of a visit.
pub(super) fn patch<M: Module>(module: M, mut patches: Vec<(Slot, Patch)>) -> M {
    if patches.iter().all(|(_, patch)| patch.is_empty()) {
        return module;
    }
    // The fields of a tied weight get one id for their mask.
    let mut ids = HashMap::new();
    for (id, _) in patches
        .iter_mut()
        .filter_map(|(_, patch)| patch.mask.as_mut()?.as_mut())
    {
        *id = *ids.entry(*id).or_insert_with(ParamId::new);
    }
    module.apply_reparameterization(Patcher(patches.into_iter()))
}

struct Patcher(vec::IntoIter<(Slot, Patch)>);

impl Reparameterizer for Patcher {
    type Reparam = Overlay;

    fn reparameterize<const D: usize>(
        &mut self,
        _path: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<Overlay>) {
        match self.0.next().filter(|(_, patch)| !patch.is_empty()) {
            Some((Slot::Free, patch)) => {
                return (param, Some(patch.applied_to(Overlay::default())));
            }
            Some((Slot::Overlay, patch)) => PENDING.set(Some(patch)),
            Some((Slot::Taken(_), _)) | None => {}
        }
        (param, None)
    }
}
