use std::{marker::PhantomData, ops::Deref};

use burn::{
    module::Module,
    tensor::{DType, Device, FloatDType},
};

use super::{Entry, Params, PerUse, Role, Slot};
use crate::{Error, tensor::AnyTensor};

/// A module whose weights are converted each time that they are used. It dereferences to the
/// module's own type, and its gradients are those of the module that it borrows.
///
/// It holds no converted copy, and it ends before that module can change, so it is never stale.
#[derive(Debug)]
pub struct View<'a, M> {
    module: M,
    source: PhantomData<&'a M>,
}

impl<M> Deref for View<'_, M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.module
    }
}

impl<'a, M: Module> View<'a, M> {
    pub(super) fn in_precision(module: &'a M, dtype: FloatDType) -> Result<Self, Error> {
        let mut params = Params::of(module)?;
        for entry in params
            .entries
            .iter_mut()
            .filter(|entry| entry.role != Role::Table)
        {
            if entry.dtype() != DType::from(dtype) {
                if entry.role == Role::Running {
                    return Err(entry.error("running statistics are not cast, so their layer would mix dtypes: take the view of the other submodules"));
                }
                AnyTensor::check_dtype(dtype.into(), &entry.device())
                    .map_err(|e| entry.error(e))?;
                entry.at_each_use(PerUse::Cast(dtype));
            }
        }
        Ok(Self {
            module: params.into_clone_of(module),
            source: PhantomData,
        })
    }

    pub(super) fn on_device(module: &'a M, device: &Device) -> Result<Self, Error> {
        let mut params = Params::of(module)?;
        for entry in params
            .entries
            .iter_mut()
            .filter(|entry| entry.device() != *device)
        {
            match entry.role {
                Role::Weight => entry.at_each_use(PerUse::Move(device.clone())),
                Role::Table => entry.set(entry.value().on(device)?, &entry.device()),
                // It is shared with the module, and Burn's norms fetch it themselves.
                Role::Running => {}
            }
        }
        Ok(Self {
            module: params.into_clone_of(module),
            source: PhantomData,
        })
    }
}

impl Entry {
    /// A field that has another reparameterization is converted at once instead.
    pub(crate) fn at_each_use(&mut self, step: PerUse) {
        for field in self
            .fields
            .iter_mut()
            .filter(|field| matches!(field.slot, Slot::Taken(_)))
        {
            let converted = step.apply(field.param.value(), None);
            field.param.set(converted);
        }
        self.per_use = Some(step);
    }
}
