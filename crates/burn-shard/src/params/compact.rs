//! Frozen matrices that stand for `f32`, and are held in less.
//!
//! One in half precision becomes `f32` when it is unfrozen or changed. One in four bits never leaves
//! `burn-shard-llm`, which does neither.

use burn::{
    module::{Module, Param},
    tensor::{DType, Tensor},
};
use burn_shard_format::Storage;

use super::{
    Entry, Params, PerUse,
    notes::{self, Compact},
    overlay::Overlay,
};
use crate::{Error, compat::modules::visited_names, tensor::AnyTensor};

/// Burn's own calls can unfreeze such a weight without widening it, and small updates would round away.
const NOT_WIDENED: &str = "was loaded frozen, in half precision, and Burn's own calls do not widen it \
                           for training: call `unfreeze_matching` on it";

/// A frozen matrix as it is held, for one use.
#[derive(Clone, Debug)]
pub struct CompactWeight {
    pub(crate) held: Tensor<2>,
    pub(crate) compact: Compact,
    /// What the module's view computes in.
    pub(crate) dtype: DType,
}

/// Sets how each frozen, lazy matrix will be held. `storage` is asked with its first name.
pub fn hold_compact<M: Module>(
    module: &mut M,
    storage: &dyn Fn(&str) -> Option<Storage>,
) -> Result<(), Error> {
    Params::edit(module, |params| {
        for entry in params.entries.iter_mut().filter(|entry| entry.frozen) {
            if let Some(storage) = storage(entry.name())
                && let Ok(shape) = entry.shape[..].try_into()
            {
                entry.update_notes(|notes| notes.compact = Some(Compact { storage, shape }));
            }
        }
        Ok(())
    })
}

impl Entry {
    pub(crate) fn storage(&self) -> Option<Storage> {
        Some(self.notes().compact?.storage)
    }

    pub(crate) fn is_quantized(&self) -> bool {
        self.storage().is_some_and(Storage::is_quantized)
    }

    /// Returns `F32` for a compact weight, and any other's own dtype.
    pub(crate) fn wide_dtype(&self) -> DType {
        match self.storage() {
            Some(_) => DType::F32,
            None => self.dtype(),
        }
    }

    /// Returns its value in its [wide dtype](Entry::wide_dtype).
    pub(crate) fn wide_value(&self) -> AnyTensor {
        assert!(!self.is_quantized(), "`{}` is in four bits", self.name());
        match self.storage() {
            Some(_) => self.value().float().cast(DType::F32).into(),
            None => self.value(),
        }
    }

    /// Makes it an ordinary weight.
    pub(super) fn widen(&mut self) {
        if self.storage().is_none() {
            return;
        }
        if self.is_initialized() {
            self.set(self.wide_value(), &self.device());
        }
        self.update_notes(|notes| notes.compact = None);
    }

    pub(super) fn check_compact_is_frozen(&self) -> Result<(), Error> {
        if self.frozen || self.dtype() == self.wide_dtype() {
            return Ok(());
        }
        Err(self.error(format!("it {NOT_WIDENED}")))
    }
}

impl CompactWeight {
    /// Returns the compact base weight, without any LoRA adapter, or `None` if the parameter is stored
    /// normally. Every linear layer calls it in every pass.
    pub fn of(param: &Param<Tensor<2>>) -> Option<Self> {
        let mut held = param.base();
        if held.is_tracked() && held.dtype() == DType::F32 {
            return None;
        }
        let compact = notes::read(param, &held.dims()).0.compact?;
        assert!(!held.is_tracked(), "a weight {NOT_WIDENED}");
        let steps = match param.reparameterization::<Overlay>() {
            Some(overlay) => &overlay.per_use[..],
            None if param.adapter().is_some() || visited_names(param).is_empty() => &[],
            // Only `val` applies a reparameterization of another type.
            None => return None,
        };
        let mut dtype = DType::F32;
        for step in steps {
            match step {
                PerUse::Cast(own) => dtype = (*own).into(),
                PerUse::Move(device) => held = held.to_device(device),
                PerUse::AddNoise(_) => return None,
            }
        }
        Some(Self {
            held,
            compact,
            dtype,
        })
    }
}
