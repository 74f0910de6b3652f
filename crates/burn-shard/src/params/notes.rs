//! What we know of a parameter that Burn has no field for.
//!
//! Burn's calls rebuild a `Param` freely: `Param::map` and `materialize` drop its reparameterization,
//! and `load_file` replaces its id. Only its mappers always survive, and each clone has its own. So
//! the notes live in a save mapper, which otherwise does what the parameter's own one did.

use std::{any::Any, cell::Cell, sync::Arc};

use burn::{
    module::{Param, ParamId, ParamMapper, Parameter},
    tensor::{Device, Tensor, TensorData, kind::Basic},
};

use super::{Policy, compact::Compact, pins::SharedPins, running::Settled};
use crate::{compat::params as compat, tensor::AnyTensor};

#[derive(Clone, Debug, Default)]
pub(crate) struct Notes {
    /// True where a partly frozen weight is frozen. The id is that of the copy on the device.
    pub mask: Option<(ParamId, Arc<TensorData>)>,
    /// Set from the weight's first mask on.
    pub(super) pins: Option<SharedPins>,
    pub policy: Policy,
    pub(super) compact: Option<Compact>,
    /// Each field of a declared tie has a mark of its own. A clone of a field repeats its mark.
    pub tie_mark: Option<ParamId>,
    /// The id under which an optimizer first met the weight.
    pub first_id: Option<ParamId>,
    /// The running statistics beside the weight, to which a rejected step goes back.
    pub(super) settled: Option<Settled>,
}

/// A parameter's notes, and the mappers that it had before it got any.
pub(super) type Noted<T> = Arc<(Notes, ParamMapper<T>)>;

#[derive(Default)]
enum Inquiry {
    #[default]
    None,
    Asked,
    Answered(Arc<dyn Any + Send + Sync>),
}

thread_local! {
    /// A mapper can only be called, so it answers here.
    static INQUIRY: Cell<Inquiry> = const { Cell::new(Inquiry::None) };
}

/// Returns a parameter's notes, and initialises nothing. `shape` is that of the parameter's value.
pub(super) fn read<const D: usize, K: Basic + 'static>(
    param: &Param<Tensor<D, K>>,
    shape: &[usize],
) -> Noted<Tensor<D, K>>
where
    Tensor<D, K>: Parameter,
{
    let (value, mapper) = if param.is_initialized() {
        let (_, value, mapper) = param.clone().consume();
        (value, mapper)
    } else if compat::has_save_mapper(param) {
        let stand_in = Tensor::<D, K>::empty([1; D], &Device::flex());
        let (_, _, mapper) = compat::holding(param, stand_in.clone()).consume();
        let dims: [usize; D] = std::array::from_fn(|dim| shape[dim]);
        (stand_in.expand(dims), mapper)
    } else {
        return Noted::default();
    };
    INQUIRY.set(Inquiry::Asked);
    mapper.on_save(value);
    match INQUIRY.take() {
        Inquiry::Answered(noted) => noted.downcast().expect("the mapper is this parameter's"),
        _ => Arc::new((Notes::default(), mapper)),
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
            INQUIRY.set(Inquiry::Answered(noted.clone()));
            return value;
        }
        let (notes, own) = &*noted;
        if let Some(pins) = &notes.pins {
            value = pins.restore(AnyTensor::from(value)).typed();
        }
        own.on_save(value)
    })
}
