use std::{marker::PhantomData, ops::Deref};

use burn::{
    module::Module,
    tensor::{DType, Device, FloatDType},
};

use super::{
    Entry, EntryKind, ParamSlot, Params, PerUse,
    slots::{self, FetchingAdapter},
    walk,
};
use crate::{
    Error,
    compat::modules::{EMBEDDING, first_float_constant},
    tensor::{AnyTensor, site},
};

/// A module whose weights are converted each time that they are used. It dereferences to the
/// module's own type, and its gradients are those of the module that it borrows.
///
/// It holds no converted copy, and it ends before that module can change, so it is never stale.
///
/// ```
/// # use burn::{nn::LinearConfig, prelude::*};
/// # let mesh = burn_shard::Mesh::cpu(3)?;
/// # let device = mesh.device().autodiff();
/// # let mut model = mesh.shard(LinearConfig::new(8, 5).init(&device))?;
/// use burn::tensor::{DType, FloatDType};
/// use burn_shard::NamedParams;
///
/// let x = Tensor::<2>::ones([4, 8], (&device, DType::BF16));
/// assert_eq!(model.in_precision(FloatDType::BF16)?.forward(x.clone()).dtype(), DType::BF16);
/// assert_eq!(model.weights_in_precision(FloatDType::BF16)?.forward(x).dtype(), DType::BF16);
/// assert_eq!(model.weight.dtype(), DType::F32);
/// # Ok::<(), burn_shard::Error>(())
/// ```
#[derive(Debug)]
pub struct View<'a, M>(M, PhantomData<&'a M>);

impl<M> Deref for View<'_, M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.0
    }
}

/// What a view in another precision does about float fields that are not parameters.
#[derive(PartialEq)]
pub(crate) enum Constants {
    Refuse,
    Leave,
}

impl<'a, M: Module> View<'a, M> {
    pub(crate) fn in_precision(
        module: &'a M,
        dtype: FloatDType,
        constants: Constants,
    ) -> Result<Self, Error> {
        let mut params = Params::of_fields(module);
        let mut casts = false;
        for entry in &mut params.entries {
            if entry.kind == EntryKind::Discrete {
                continue;
            }
            if entry.dtype() == DType::from(dtype) {
                continue;
            }
            if entry.is_running() {
                return Err(entry.error("running statistics are not cast, so their layer would mix dtypes: use `Mesh::with_autocast`, or take the view of the other submodules"));
            }
            AnyTensor::check_dtype(dtype.into(), &entry.device()).map_err(|e| entry.error(e))?;
            if dtype == FloatDType::F16 && entry.takes_gradients() {
                return Err(entry.error(
                    "small gradients would become 0 in F16, which a view does not scale: train in \
                     BF16 or with `Mesh::with_autocast`, and take a view in F16 only of `model.valid()`",
                ));
            }
            check_sums_are_wide(entry, dtype)?;
            casts = true;
            // Burn's adapter casts its weight to the dtype of its factors, at each use.
            if entry.fields[0].slot != ParamSlot::Lora {
                entry.at_each_use(PerUse::Cast(dtype));
            }
        }
        if casts
            && constants == Constants::Refuse
            && let Some(name) = first_float_constant(module)
        {
            return Err(Error::invalid(format!(
                "the field `{name}` is a plain `Tensor`, which no view can cast: use `Mesh::with_autocast`, take \
                 the view of the other submodules, or cast it in the forward pass and use `weights_in_precision`"
            )));
        }
        Ok(Self(params.into_clone_of(module), PhantomData))
    }

    pub(crate) fn on_device(module: &'a M, device: &Device) -> Result<Self, Error> {
        let mut params = Params::of_fields(module);
        let mut view = walk::hollow(module.clone(), &params.running_ids());
        let can_vacate = slots::can_vacate(&params);
        let mut fetches_adapted = false;
        for entry in &mut params.entries {
            if entry.device() == *device {
                continue;
            }
            match entry.kind {
                EntryKind::Weight if entry.fields[0].slot == ParamSlot::Lora && can_vacate => {
                    fetches_adapted = true;
                }
                EntryKind::Weight => entry.at_each_use(PerUse::Move(device.clone())),
                EntryKind::Discrete => entry.set(entry.value().on(device)?, &entry.device()),
                // It is shared with the module, and Burn's norms fetch it themselves. This undoes
                // the move below.
                EntryKind::Running => entry.set(entry.value(), &entry.device()),
            }
        }
        // Only `to_device` reaches the plain `Tensor` fields.
        view = view.to_device(device);
        if fetches_adapted {
            view = slots::vacate(view, &mut params, FetchingAdapter);
        }
        Ok(Self(walk::put(&mut params, view), PhantomData))
    }
}

/// A plain device adds up an embedding's gradient in the embedding's dtype, which no view can change.
fn check_sums_are_wide(entry: &Entry, dtype: FloatDType) -> Result<(), Error> {
    if entry.fields[0].container == EMBEDDING
        && entry.takes_gradients()
        && DType::from(dtype).size() < 4
        && !site::is_mesh(&entry.device())
    {
        return Err(entry.error(format!(
            "on a plain device, Burn would add up its gradient in {dtype:?}, which is wrong for frequent \
             tokens: use a mesh, even of one member, or take the view of the other submodules"
        )));
    }
    Ok(())
}

impl Entry {
    /// Adds a step to each field's overlay. A field with another reparameterization takes the step at once.
    pub(crate) fn at_each_use(&mut self, step: PerUse) {
        for field in &mut self.fields {
            match field.slot {
                ParamSlot::Free | ParamSlot::Overlay => field.overlay.per_use.push(step.clone()),
                ParamSlot::Lora | ParamSlot::Other(_) => {
                    let converted = step.apply(field.param.value(), None);
                    field.param.set(converted);
                }
            }
        }
    }
}
