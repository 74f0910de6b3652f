//! What a `Param` knows but has no getter for. It shows in its `Debug` text, or in what it does to a
//! stand-in for its value.

use std::{convert::identity, fmt::Debug};

use burn::{
    module::{Module, Param, Parameter},
    tensor::{Device, Shape, Tensor},
};

/// Whether a `Param` or a `ParamMapper` has a save mapper. It formats text, so keep it out of passes.
pub fn has_save_mapper(param: &impl Debug) -> bool {
    format!("{param:?}").contains("save: true")
}

/// Whether it has a load mapper. It formats text, so keep it out of passes.
pub fn has_load_mapper<T: Parameter>(param: &Param<T>) -> bool {
    format!("{param:?}").contains("load: true")
}

/// Returns a clone that holds `value`, without initialising the parameter or calling its load mapper.
pub fn holding<T: Parameter + 'static>(param: &Param<T>, value: T) -> Param<T> {
    let unmapped = param.clone().load_mapper(identity);
    unmapped.transform_for_load(value, param.id)
}

/// Whether the user wants the weight trained. The tensor does not tell if it is lazy, in inference
/// mode, or the result of `to_device`.
pub fn is_trainable<const D: usize>(param: &Param<Tensor<D>>) -> bool {
    if param.is_initialized()
        && param.is_autodiff()
        && param.is_tracked() == param.is_require_grad()
    {
        return param.is_require_grad();
    }
    let stand_in = Tensor::empty([1; D], &param.lazy_device());
    holding(param, stand_in).train().is_require_grad()
}

/// Whether this very clone was left trainable. [`is_trainable`] gives one answer for all clones of a
/// lazy weight, since they share its initialisation. This initialises the weight.
pub fn was_left_trainable<const D: usize>(param: &Param<Tensor<D>>) -> bool {
    let (id, _, mapper) = param.clone().consume();
    let stand_in = Tensor::empty([1; D], &Device::flex());
    Param::from_mapped_value(id, stand_in, mapper)
        .train()
        .is_require_grad()
}

/// Returns the shape of the value. `lazy_shape` is the shape in files, which differs for `LinearLayout::Col`.
pub fn true_shape<const D: usize>(param: &Param<Tensor<D>>) -> Shape {
    if param.is_initialized() || !has_load_mapper(param) {
        return param.lazy_shape();
    }
    let stand_in = Tensor::empty(param.lazy_shape(), &param.lazy_device());
    param.clone().transform_for_load(stand_in, param.id).shape()
}

#[cfg(test)]
mod tests {
    use burn::nn::{LinearConfig, LinearLayout};

    use super::*;

    #[test]
    fn a_lazy_parameter_shows_its_mappers_its_shape_and_whether_it_is_trained() {
        let config = LinearConfig::new(2, 3).with_layout(LinearLayout::Col);
        let layer = config.init(&Device::flex().autodiff());
        let weight = layer.weight;
        let bias = layer.bias.unwrap();
        assert!(has_save_mapper(&weight) && has_load_mapper(&weight));
        assert!(!has_save_mapper(&bias) && !has_load_mapper(&bias));
        assert_eq!(true_shape(&weight).dims(), [2, 3]);
        assert!(is_trainable(&bias) && !weight.is_initialized() && !bias.is_initialized());

        let frozen = bias.clone().set_require_grad(false);
        assert!(!is_trainable(&bias) && !is_trainable(&frozen));
        assert!(was_left_trainable(&bias) && !was_left_trainable(&frozen));
        assert!(has_save_mapper(&weight.consume().2));
    }
}
