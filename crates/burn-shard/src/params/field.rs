//! One `Param` of a module, of any rank and kind.

use std::{any::Any, convert::identity};

use burn::{
    module::{Module, Param, ParamId, ParamMapper, Parameter},
    optim::GradientsParams,
    tensor::{Device, Shape, Tensor, kind::Basic},
};

use super::{
    notes::{self, Notes},
    overlay::{Overlay, Slot},
    pins,
};
use crate::tensor::AnyTensor;

pub(crate) struct Field {
    pub name: String,
    pub slot: Slot,
    pub param: Box<dyn AnyParam>,
    /// What its slot is to hold, unless something else is there.
    pub(super) overlay: Overlay,
    /// Empty until they are read. Change them with [`Field::update_notes`].
    pub notes: Notes,
    /// The type that has it, as Burn's visitors name that.
    pub(super) container: String,
    /// Whether it belongs to another field's reparameterization, as a LoRA factor does.
    pub(super) is_attached: bool,
}

impl Field {
    /// Whether it is the table of Burn's `Embedding`.
    pub(super) fn is_embedding(&self) -> bool {
        self.container == "Struct:Embedding"
    }

    pub fn update_notes(&mut self, update: impl FnOnce(&mut Notes)) {
        update(&mut self.notes);
        self.param.write_notes(self.notes.clone());
    }
}

pub(crate) trait AnyParam: Any + Send {
    fn is_initialized(&self) -> bool;

    fn device(&self) -> Device;

    /// Initialises it if need be.
    fn value(&self) -> AnyTensor;

    /// Gives up the value until the next [`AnyParam::set`], so that it can change in place.
    fn release(&mut self);

    fn set(&mut self, value: AnyTensor);

    fn set_trainable(&mut self, trainable: bool);

    /// Burn's record of the user's wish, whatever the tensor says. It initialises the parameter.
    fn was_left_trainable(&self) -> bool;

    /// It takes effect at the next [`AnyParam::set`].
    fn set_id(&mut self, id: ParamId);

    fn boxed_clone(&self) -> Box<dyn AnyParam>;

    /// Unless the other has another rank or kind.
    fn become_clone_of(&mut self, other: &dyn AnyParam) -> bool;

    fn read_notes(&self) -> Notes;

    fn write_notes(&mut self, notes: Notes);

    /// Whether Burn's records may have it in another layout.
    fn has_save_mapper(&self) -> bool;

    /// Has Burn's records wait until the device has their values, so that the file can then be deleted.
    fn load_eagerly(&mut self);

    /// Has each load of one of Burn's records [tell](pins::note_load) the overlay, and wait as above.
    fn note_loads(&mut self);

    /// A value in the layout that Burn's records have for this parameter.
    fn to_saved(&self, value: AnyTensor) -> AnyTensor;

    /// Sets it from such a value, without initialising it first.
    fn load_saved(&mut self, saved: AnyTensor);

    fn take_gradient(&self, grads: &mut GradientsParams) -> Option<AnyTensor>;

    fn register_gradient(&self, grads: &mut GradientsParams, grad: AnyTensor);

    /// The `Param` itself, unless it is released.
    fn take_param(&mut self) -> Option<Box<dyn Any>>;
}

#[derive(Clone)]
pub(super) struct Typed<const D: usize, K: Basic>
where
    Tensor<D, K>: Parameter,
{
    id: ParamId,
    shape: Vec<usize>,
    param: Option<Param<Tensor<D, K>>>,
    released: Option<ParamMapper<Tensor<D, K>>>,
}

impl<const D: usize, K: Basic> Typed<D, K>
where
    Tensor<D, K>: Parameter,
{
    pub fn new(param: &Param<Tensor<D, K>>, shape: &[usize]) -> Self {
        Self {
            id: param.id,
            shape: shape.to_vec(),
            param: Some(param.clone()),
            released: None,
        }
    }

    fn param(&self) -> &Param<Tensor<D, K>> {
        self.param.as_ref().expect("the parameter is not released")
    }
}

impl<const D: usize, K: Basic + 'static> AnyParam for Typed<D, K>
where
    Tensor<D, K>: Parameter,
{
    fn is_initialized(&self) -> bool {
        self.param().is_initialized()
    }

    fn device(&self) -> Device {
        self.param().lazy_device()
    }

    fn value(&self) -> AnyTensor {
        self.param().base().into()
    }

    fn release(&mut self) {
        if let Some(param) = self.param.take() {
            self.released = Some(param.consume().2);
        }
    }

    fn set(&mut self, value: AnyTensor) {
        self.release();
        let mapper = self.released.take().expect("it was just released");
        self.param = Some(Param::from_mapped_value(self.id, value.typed(), mapper));
    }

    fn set_trainable(&mut self, trainable: bool) {
        self.param = self
            .param
            .take()
            .map(|param| param.set_require_grad(trainable));
    }

    fn was_left_trainable(&self) -> bool {
        let (id, _, mapper) = self.param().clone().consume();
        let stand_in = Tensor::empty([1; D], &Device::flex());
        let holding: Box<dyn Any> = Box::new(Param::from_mapped_value(id, stand_in, mapper));
        let weight = holding.downcast::<Param<Tensor<D>>>();
        weight.is_ok_and(|weight| weight.train().is_require_grad())
    }

    fn set_id(&mut self, id: ParamId) {
        self.id = id;
    }

    fn boxed_clone(&self) -> Box<dyn AnyParam> {
        Box::new(self.clone())
    }

    fn become_clone_of(&mut self, other: &dyn AnyParam) -> bool {
        let Some(other) = (other as &dyn Any).downcast_ref::<Self>() else {
            return false;
        };
        *self = other.clone();
        true
    }

    fn read_notes(&self) -> Notes {
        notes::read(self.param(), &self.shape).0
    }

    fn write_notes(&mut self, notes: Notes) {
        let (_, own_mapper) = notes::read(self.param(), &self.shape);
        let write = |param| notes::write(param, (notes, own_mapper));
        self.param = self.param.take().map(write);
    }

    fn has_save_mapper(&self) -> bool {
        notes::read(self.param(), &self.shape).1.is_some()
    }

    fn load_eagerly(&mut self) {
        // The mapper of `LinearLayout::Col` waits too.
        if !has_load_mapper(self.param()) {
            self.param = self.param.take().map(|param| param.load_mapper(arrived));
        }
    }

    fn note_loads(&mut self) {
        let own = has_load_mapper(self.param()).then(|| {
            let mut holding = self.param().clone();
            if !holding.is_initialized() {
                let stand_in = Tensor::empty(holding.lazy_shape(), &holding.lazy_device());
                holding = holding.transform_for_load(stand_in, self.id);
            }
            holding.consume().2
        });
        let noted = move |value| {
            pins::note_load();
            arrived(match &own {
                Some(own) => own.on_load(value),
                None => value,
            })
        };
        self.param = self.param.take().map(|param| param.load_mapper(noted));
    }

    fn to_saved(&self, value: AnyTensor) -> AnyTensor {
        let holding = self.param().clone().load_mapper(identity);
        holding
            .transform_for_load(value.typed(), self.id)
            .transform_for_save()
            .base()
            .into()
    }

    fn load_saved(&mut self, saved: AnyTensor) {
        self.param = self
            .param
            .take()
            .map(|param| param.transform_for_load(saved.typed(), self.id));
    }

    fn take_gradient(&self, grads: &mut GradientsParams) -> Option<AnyTensor> {
        grads.remove::<D>(self.id).map(AnyTensor::from)
    }

    fn register_gradient(&self, grads: &mut GradientsParams, grad: AnyTensor) {
        grads.register::<D>(self.id, grad.typed());
    }

    fn take_param(&mut self) -> Option<Box<dyn Any>> {
        Some(Box::new(self.param.take()?))
    }
}

/// Whether the user wants the weight trained. Burn keeps that apart from the tensor, and shows it
/// only by acting on it, so a lazy weight, one in inference mode, or one that `to_device` has made
/// the result of an op, is asked through a stand-in of one element.
pub(super) fn is_trainable<const D: usize>(param: &Param<Tensor<D>>) -> bool {
    if param.is_initialized()
        && param.is_autodiff()
        && param.is_tracked() == param.is_require_grad()
    {
        return param.is_require_grad();
    }
    let stand_in = Tensor::empty([1; D], &param.lazy_device());
    let holding = param
        .clone()
        .load_mapper(identity)
        .transform_for_load(stand_in, param.id);
    holding.train().is_require_grad()
}

/// A lazy parameter reports the shape that it has in files, which for `LinearLayout::Col` is not its own.
pub(super) fn true_shape<const D: usize>(param: &Param<Tensor<D>>) -> Shape {
    if param.is_initialized() || !has_load_mapper(param) {
        return param.lazy_shape();
    }
    let stand_in = Tensor::empty(param.lazy_shape(), &param.lazy_device());
    param.clone().transform_for_load(stand_in, param.id).shape()
}

fn arrived<const D: usize, K: Basic>(value: Tensor<D, K>) -> Tensor<D, K> {
    // A failure shows again when the value is read.
    let _ = value.device().sync();
    value
}

/// Only `Debug` tells.
fn has_load_mapper<T: Parameter>(param: &Param<T>) -> bool {
    format!("{param:?}").contains("load: true")
}
