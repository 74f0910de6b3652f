//! Frozen matrices that stand for `f32`, and are held in less.
//!
//! One in half precision becomes `f32` when it is unfrozen or changed. One in four bits never leaves
//! `burn-shard-llm`, which does neither.

use burn::{
    module::{Module, ModuleVisitor, Param},
    tensor::{DType, Tensor},
};
use burn_shard_format::Storage;

use super::{
    Entry, Params, PerUse, notes,
    overlay::{self, Overlay},
    pins::{MASK_NAME, REPARAMETERIZATION},
};
use crate::{Error, ops::compact::CompactWeight, tensor::AnyTensor};

/// Burn's own calls can unfreeze such a weight without widening it, and small updates would round away.
const NOT_WIDENED: &str = "was loaded frozen, in half precision, and Burn's own calls do not widen it \
                           for training: call `unfreeze_matching` on it";

/// What the notes say of such a weight. With [`Storage::Half`], its value may be `f32` all the same.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Compact {
    pub storage: Storage,
    /// That of the weight, which packed words do not show.
    pub shape: [usize; 2],
}

/// Says how frozen, lazy matrices will be held. `storage` gets the first name of each.
pub fn hold_compact<M: Module>(
    module: &mut M,
    storage: &dyn Fn(&str) -> Option<Storage>,
) -> Result<(), Error> {
    Params::edit(module, |params| {
        for entry in params.entries.iter_mut().filter(|entry| entry.frozen) {
            if let (Some(storage), &[rows, columns]) = (storage(entry.name()), &entry.shape[..]) {
                let shape = [rows, columns];
                entry.note_compact(Some(Compact { storage, shape }));
            }
        }
        Ok(())
    })
}

impl Entry {
    pub(crate) fn storage(&self) -> Option<Storage> {
        Some(self.fields[0].notes.compact?.storage)
    }

    pub(crate) fn is_quantized(&self) -> bool {
        self.storage().is_some_and(Storage::is_quantized)
    }

    /// The dtype that it stands for.
    pub(crate) fn wide_dtype(&self) -> DType {
        match self.storage() {
            Some(_) => DType::F32,
            None => self.dtype(),
        }
    }

    /// Its value in that dtype.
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
        self.note_compact(None);
    }

    pub(super) fn check_compact_is_frozen(&self) -> Result<(), Error> {
        if self.frozen || self.dtype() == self.wide_dtype() {
            return Ok(());
        }
        Err(self.error(format!("it {NOT_WIDENED}")))
    }

    fn note_compact(&mut self, compact: Option<Compact>) {
        for field in &mut self.fields {
            field.update_notes(|notes| notes.compact = compact);
        }
    }
}

impl CompactWeight {
    /// That of a parameter which has one, without any LoRA adapter.
    pub fn of(param: &Param<Tensor<2>>) -> Option<Self> {
        let mut held = param.base();
        let compact = notes::read(param, &held.dims()).0.compact?;
        assert!(
            !held.is_tracked() || held.dtype() == DType::F32,
            "a weight {NOT_WIDENED}"
        );
        let mut finder = OverlayFinder::default();
        if param.adapter().is_none() {
            param.visit(&mut finder);
        }
        if finder.has_other || held.is_tracked() {
            return None;
        }
        let mut dtype = DType::F32;
        for step in finder.overlay.per_use {
            match step {
                PerUse::Cast(own) => dtype = own.into(),
                PerUse::Move(device) => held = held.to_device(&device),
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

#[derive(Default)]
struct OverlayFinder {
    overlay: Overlay,
    /// Whether the parameter has some other reparameterization.
    has_other: bool,
}

impl ModuleVisitor for OverlayFinder {
    fn enter_module(&mut self, name: &str, container: &str) {
        match (name, container) {
            (MASK_NAME, REPARAMETERIZATION) => overlay::want(),
            _ => self.has_other = true,
        }
    }

    fn exit_module(&mut self, name: &str, container: &str) {
        if (name, container) == (MASK_NAME, REPARAMETERIZATION) {
            self.overlay = overlay::found();
        }
    }
}
