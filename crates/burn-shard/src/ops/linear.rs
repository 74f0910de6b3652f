//! A layer's weight in the ops that use it, however it is held and whatever adapter it has.

use burn::{
    module::{Param, Reparameterization},
    nn::Linear,
    tensor::{DType, Int, Tensor},
};

use super::{
    adapted::{Adapted, Base, Input},
    embedding, linear_cross_entropy, project,
};
use crate::{
    autodiff::attach,
    params::packed_weight,
    tensor::{AnyTensor, Packed},
};

/// Burn's `Linear::forward`, in less time and memory for a layer that has a LoRA adapter or a
/// [`Storage`](crate::Storage). [`Weight`] does the same for a layer of your own.
///
/// ```
/// use burn::{module::{Lora, ParamGroup}, nn::LinearConfig, prelude::*};
/// use burn_shard::{NamedParams, Storage, ops};
///
/// let device = Device::flex().autodiff();
/// let mut layer = LinearConfig::new(8, 5).init(&device);
/// layer.freeze_as(ParamGroup::all(), Storage::Bf16)?;
/// let layer = layer.apply_lora(Lora::new(2, 4.0));
/// assert_eq!(ops::linear(Tensor::<3>::ones([2, 3, 8], &device), &layer).dims(), [2, 3, 5]);
/// # Ok::<(), burn_shard::Error>(())
/// ```
pub fn linear<const D: usize>(x: Tensor<D>, layer: &Linear) -> Tensor<D> {
    let weight = Weight::of(&layer.weight);
    weight.by_token(x.dims(), |flat| {
        let y = weight.multiply(Input::Plain(reshaped(x, flat)));
        match &layer.bias {
            Some(bias) => y + bias.val().dequantize().unsqueeze(),
            None => y,
        }
    })
}

/// A matrix parameter, to use in place of its `val()`.
///
/// With a LoRA adapter, `val()` is a dense matrix, which takes the memory of the weight and of its
/// gradient. The products here multiply by the two factors in turn. They also keep no widened copy of
/// a weight that has a [`Storage`](crate::Storage).
///
/// ```
/// use burn::{nn::EmbeddingConfig, prelude::*};
/// use burn_shard::ops::Weight;
///
/// let device = Device::flex().autodiff();
/// let table = EmbeddingConfig::new(100, 8).init(&device);
/// let weight = Weight::of(&table.weight);
///
/// let hidden = weight.embedding(Tensor::from_ints([[5, 17, 42]], &device));
/// let logits = weight.clone().transposed().linear(hidden.clone());
/// assert_eq!(logits.dims(), [1, 3, 100]);
/// assert_eq!(weight.linear_gated(logits.clone(), logits).dims(), [1, 3, 8]);
/// let losses = weight.cross_entropy(hidden.flatten(0, 1), Tensor::from_ints([17, 42, -100], &device));
/// ```
#[derive(Clone, Debug)]
pub struct Weight {
    param: Param<Tensor<2>>,
    transposed: bool,
}

impl Weight {
    /// Takes a weight that is `[inputs, outputs]`, as in Burn's `Linear`.
    pub fn of(param: &Param<Tensor<2>>) -> Self {
        Self {
            param: param.clone(),
            transposed: false,
        }
    }

    /// Stands for the transpose, as for a weight that is kept as `[outputs, inputs]`.
    #[must_use]
    pub fn transposed(mut self) -> Self {
        self.transposed = !self.transposed;
        self
    }

    /// `x × weight`, from `[.., inputs]` to `[.., outputs]`.
    pub fn linear<const D: usize>(&self, x: Tensor<D>) -> Tensor<D> {
        self.by_token(x.dims(), |flat| {
            self.multiply(Input::Plain(reshaped(x, flat)))
        })
    }

    /// `linear(swiglu(gate, up))`. With an adapter, the backward pass computes that input again, in place
    /// of keeping it.
    pub fn linear_gated<const D: usize>(&self, gate: Tensor<D>, up: Tensor<D>) -> Tensor<D> {
        assert_eq!(
            gate.dims(),
            up.dims(),
            "linear_gated: the inputs must be alike"
        );
        self.by_token(gate.dims(), |flat| {
            self.multiply(Input::Gated([gate, up].map(|x| reshaped(x, flat))))
        })
    }

    /// [`embedding`] in a table that is `[rows, width]`. It merges an adapter with the table.
    pub fn embedding(&self, ids: Tensor<2, Int>) -> Tensor<3> {
        match self.half() {
            Some((table, dtype)) => embedding(table, ids).cast(dtype),
            None => embedding(self.dense(), ids),
        }
    }

    /// [`linear_cross_entropy`] with a weight that is `[classes, width]`. It merges an adapter with the
    /// weight.
    pub fn cross_entropy(&self, hidden: Tensor<2>, targets: Tensor<1, Int>) -> Tensor<1> {
        let weight = match (self.half(), hidden.dtype()) {
            (Some((half, _)), DType::F32) => half,
            (Some((half, _)), dtype) => half.cast(dtype),
            (None, _) => self.dense(),
        };
        linear_cross_entropy(hidden, weight, targets)
    }

    /// Gives `layer` the shape `[tokens, inputs]` of an input, and its result the input's leading dimensions.
    fn by_token<const D: usize>(
        &self,
        mut dims: [usize; D],
        layer: impl FnOnce([usize; 2]) -> Tensor<2>,
    ) -> Tensor<D> {
        let shape = self.param.dims();
        let inputs = shape[usize::from(self.transposed)];
        assert!(
            dims[D - 1] == inputs,
            "linear: a weight with {inputs} inputs does not fit {dims:?}"
        );
        let y = layer([dims[..D - 1].iter().product(), inputs]);
        dims[D - 1] = y.dims()[1];
        reshaped(y, dims)
    }

    fn multiply(&self, input: Input) -> Tensor<2> {
        let Self { param, transposed } = self;
        let packed = packed_weight(param).map(|(packed, _)| packed);
        let Some(lora) = param.adapter() else {
            return match packed {
                Some(packed) => multiply_packed(input.value(), packed, *transposed),
                None if *transposed => project(input.value(), param.val().dequantize()),
                None => input.value().matmul(param.val()),
            };
        };
        let factors = match transposed {
            true => [lora.b.val(), lora.a.val()],
            false => [lora.a.val(), lora.b.val()],
        };
        // A view casts only the factors.
        let plain = || Base::Plain(param.base().dequantize().cast(factors[0].dtype()));
        let adapted = Adapted {
            base: packed.map_or_else(plain, Base::Packed),
            factors,
            scale: lora.scale,
            transposed: *transposed,
        };
        adapted.forward(input)
    }

    /// Returns its `val()` as floats. On the CPU, reading that of a packed weight would expand it for good.
    fn dense(&self) -> Tensor<2> {
        let param = &self.param;
        let value = match packed_weight(param) {
            Some((packed, dtype)) => {
                let base = packed.expanded().in_context_of(&param.device());
                match param.adapter() {
                    Some(lora) => lora.apply(base.typed()),
                    None => base.cast(dtype).typed(),
                }
            }
            None => param.val().dequantize(),
        };
        super::operand(&value, self.transposed)
    }

    /// Returns a weight that is held in half precision and has no adapter, and the dtype of its view.
    fn half(&self) -> Option<(Tensor<2>, DType)> {
        let (packed, dtype) =
            packed_weight(&self.param).filter(|_| self.param.adapter().is_none())?;
        let context = self.param.device();
        let half = packed.half()?.transposed_if(self.transposed);
        Some((half.in_context_of(&context).typed(), dtype))
    }
}

/// Between a layer's shapes and those of its matrices, which spares an op if they are the same.
fn reshaped<const FROM: usize, const TO: usize>(x: Tensor<FROM>, dims: [usize; TO]) -> Tensor<TO> {
    match FROM == TO {
        true => AnyTensor::from(x).typed(),
        false => x.reshape(dims),
    }
}

/// The backward pass widens the weight again.
fn multiply_packed(x: Tensor<2>, weight: Packed, transposed: bool) -> Tensor<2> {
    let y = weight.product(x.clone().without_autodiff(), transposed);
    attach(&[x.into()], y.into(), move |dy, _| {
        vec![Some(weight.product(dy.typed(), !transposed).into())]
    })
    .typed()
}
