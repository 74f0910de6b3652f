//! What we know of a parameter that Burn has no field for.
//!
//! Burn's calls rebuild a `Param` freely: `Param::map` and `materialize` drop its reparameterization,
//! and `load_file` replaces its id. Only its mappers always survive, and each clone has its own. So
//! the notes live in a save mapper, which otherwise does what the parameter's own one did.

use std::{any::Any, cell::Cell, convert::identity, sync::Arc};

use burn::{
    module::{Param, ParamId, ParamMapper, Parameter},
    tensor::{Device, Tensor, TensorData, kind::Basic},
};

use super::{Compact, Policy, pins::Family, running::Settled};
use crate::tensor::AnyTensor;

#[derive(Clone, Debug, Default)]
pub(crate) struct Notes {
    /// True where a partly frozen weight is frozen. The id is that of the copy on the device.
    pub mask: Option<(ParamId, Arc<TensorData>)>,
    /// From the weight's first mask on.
    pub(super) pins: Option<Family>,
    pub policy: Policy,
    pub compact: Option<Compact>,
    /// Each field of a declared tie has a mark of its own. A clone of a field repeats its mark.
    pub tie_mark: Option<ParamId>,
    /// The id under which an optimizer first met the weight.
    pub first_id: Option<ParamId>,
    /// The running statistics beside the weight, to which a rejected step goes back.
    pub(super) settled: Option<Settled>,
}

/// A parameter's notes, and its mappers without them if one of those is for saving.
pub(super) type Noted<T> = (Notes, Option<ParamMapper<T>>);

#[derive(Default)]
enum Inquiry {
    #[default]
    None,
    Asked,
    Answered(Box<dyn Any>),
}

thread_local! {
    /// A mapper can only be called, so it answers here.
    static INQUIRY: Cell<Inquiry> = const { Cell::new(Inquiry::None) };
}

/// Initialises nothing. `shape` is that of the parameter's value.
pub(super) fn read<const D: usize, K: Basic + 'static>(
    param: &Param<Tensor<D, K>>,
    shape: &[usize],
) -> Noted<Tensor<D, K>>
where
    Tensor<D, K>: Parameter,
{
    // Only `Debug` tells whether there is a mapper.
    if !format!("{param:?}").contains("save: true") {
        return (Notes::default(), None);
    }
    let (value, mapper) = if param.is_initialized() {
        let (_, value, mapper) = param.clone().consume();
        (value, mapper)
    } else {
        let stand_in = Tensor::<D, K>::empty([1; D], &Device::flex());
        let holding = param.clone().load_mapper(identity);
        let holding = holding.transform_for_load(stand_in.clone(), param.id);
        let dims: [usize; D] = std::array::from_fn(|dim| shape[dim]);
        (stand_in.expand(dims), holding.consume().2)
    };
    INQUIRY.set(Inquiry::Asked);
    mapper.on_save(value);
    match INQUIRY.take() {
        Inquiry::Answered(noted) => *noted.downcast().expect("the mapper is this parameter's"),
        _ => (Notes::default(), Some(mapper)),
    }
}

pub(super) fn write<const D: usize, K: Basic + 'static>(
    param: Param<Tensor<D, K>>,
    noted: Noted<Tensor<D, K>>,
) -> Param<Tensor<D, K>>
where
    Tensor<D, K>: Parameter,
{
    param.save_mapper(move |mut value| {
        if let Inquiry::Asked = INQUIRY.take() {
            INQUIRY.set(Inquiry::Answered(Box::new(noted.clone())));
            return value;
        }
        let (notes, own) = &noted;
        if let Some(pins) = &notes.pins {
            value = pins.restore(AnyTensor::from(value)).typed();
        }
        match own {
            Some(own) => own.on_save(value),
            None => value,
        }
    })
}
