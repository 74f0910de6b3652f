//! One `Param` of a module, of any rank and kind.

use std::{any::Any, sync::Arc};

use burn::{
    module::{Param, ParamId, ParamMapper, Parameter},
    optim::GradientsParams,
    tensor::{Device, Tensor, kind::Basic},
};

use super::{
    notes::{self, Notes},
    overlay::{Overlay, ParamSlot},
    pins,
};
use crate::{compat::params as compat, tensor::AnyTensor};

pub(crate) struct Field {
    pub name: String,
    pub slot: ParamSlot,
    pub param: Box<dyn AnyParam>,
    /// What its slot is to hold, unless another reparameterization is there.
    pub(super) overlay: Overlay,
    /// Empty until they are read. Change them with [`Field::update_notes`].
    pub notes: Notes,
    /// The name that Burn's visitors give the type that has this field.
    pub(super) container: String,
    /// Whether it belongs to another field's reparameterization, as a LoRA factor does.
    pub(super) is_attached: bool,
}

impl Field {
    pub fn update_notes(&mut self, update: impl FnOnce(&mut Notes)) {
        update(&mut self.notes);
        self.param.write_notes(self.notes.clone());
    }
}

pub(crate) trait AnyParam: Any + Send {
    fn is_initialized(&self) -> bool;

    fn device(&self) -> Device;

    /// Returns its value, and initialises it if need be.
    fn value(&self) -> AnyTensor;

    /// Gives up the value until the next [`AnyParam::set`], so that it can change in place.
    fn release(&mut self);

    fn set(&mut self, value: AnyTensor);

    fn set_trainable(&mut self, trainable: bool);

    /// See [`compat::was_left_trainable`].
    fn was_left_trainable(&self) -> bool;

    /// The id takes effect at the next [`AnyParam::set`].
    fn set_id(&mut self, id: ParamId);

    fn boxed_clone(&self) -> Box<dyn AnyParam>;

    /// Returns false, and changes nothing, if the other has another rank or kind.
    fn become_clone_of(&mut self, other: &dyn AnyParam) -> bool;

    fn read_notes(&self) -> Notes;

    fn write_notes(&mut self, notes: Notes);

    /// Whether Burn's records may have it in another layout.
    fn has_save_mapper(&self) -> bool;

    fn has_load_mapper(&self) -> bool;

    /// Makes the load of one of Burn's records wait until the device has the value, so that the file can
    /// then be deleted.
    fn load_eagerly(&mut self);

    /// Like [`AnyParam::load_eagerly`], and makes each such load [tell](pins::note_load) the overlay.
    fn note_loads(&mut self);

    /// Converts a value to the layout that Burn's records have for this parameter.
    fn to_saved(&self, value: AnyTensor) -> AnyTensor;

    /// Sets it from such a value, without initialising it first.
    fn load_saved(&mut self, saved: AnyTensor);

    /// Passes the value of a lazy weight through `change`, if it is ever initialised.
    fn map_initial_value(&mut self, change: Box<dyn Fn(AnyTensor) -> AnyTensor + Send + Sync>);

    fn take_gradient(&self, grads: &mut GradientsParams) -> Option<AnyTensor>;

    fn register_gradient(&self, grads: &mut GradientsParams, grad: AnyTensor);

    /// Takes out the `Param` itself, unless it is released.
    fn take_param(&mut self) -> Option<Box<dyn Any>>;
}

#[derive(Clone)]
pub(super) struct TypedParam<const D: usize, K: Basic>
where
    Tensor<D, K>: Parameter,
{
    id: ParamId,
    shape: Vec<usize>,
    param: Option<Param<Tensor<D, K>>>,
    released: Option<ParamMapper<Tensor<D, K>>>,
}

impl<const D: usize, K: Basic> TypedParam<D, K>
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

    fn map(&mut self, change: impl FnOnce(Param<Tensor<D, K>>) -> Param<Tensor<D, K>>) {
        self.param = self.param.take().map(change);
    }
}

impl<const D: usize, K: Basic + 'static> AnyParam for TypedParam<D, K>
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
        self.map(|param| param.set_require_grad(trainable));
    }

    fn was_left_trainable(&self) -> bool {
        let weight = (self.param() as &dyn Any).downcast_ref::<Param<Tensor<D>>>();
        weight.is_some_and(compat::was_left_trainable)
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
        notes::read(self.param(), &self.shape).0.clone()
    }

    fn write_notes(&mut self, notes: Notes) {
        let own_mapper = notes::read(self.param(), &self.shape).1.clone();
        self.map(|param| notes::write(param, Arc::new((notes, own_mapper))));
    }

    fn has_save_mapper(&self) -> bool {
        compat::has_save_mapper(&notes::read(self.param(), &self.shape).1)
    }

    fn has_load_mapper(&self) -> bool {
        compat::has_load_mapper(self.param())
    }

    fn load_eagerly(&mut self) {
        // The mapper of `LinearLayout::Col` waits too.
        if !self.has_load_mapper() {
            self.map(|param| param.load_mapper(wait_for_device));
        }
    }

    fn note_loads(&mut self) {
        let mut own = ParamMapper::default();
        if self.has_load_mapper() {
            let mut holding = self.param().clone();
            if !holding.is_initialized() {
                let stand_in = Tensor::empty(holding.lazy_shape(), &holding.lazy_device());
                holding = holding.transform_for_load(stand_in, self.id);
            }
            own = holding.consume().2;
        }
        let noted = move |value| {
            pins::note_load();
            wait_for_device(own.on_load(value))
        };
        self.map(|param| param.load_mapper(noted));
    }

    fn to_saved(&self, value: AnyTensor) -> AnyTensor {
        let holding = compat::holding(self.param(), value.typed());
        holding.transform_for_save().base().into()
    }

    fn load_saved(&mut self, saved: AnyTensor) {
        let id = self.id;
        self.map(|param| param.transform_for_load(saved.typed(), id));
    }

    fn map_initial_value(&mut self, change: Box<dyn Fn(AnyTensor) -> AnyTensor + Send + Sync>) {
        self.map(|param| param.init_mapper(move |value| change(value.into()).typed()));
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

fn wait_for_device<const D: usize, K: Basic>(value: Tensor<D, K>) -> Tensor<D, K> {
    // A failure shows again when the value is read.
    let _ = value.device().sync();
    value
}
