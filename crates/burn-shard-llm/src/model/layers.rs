//! Layers with Hugging Face's parameter names and layouts.

use burn::{
    module::{Param, ParamId},
    nn::Initializer,
    prelude::*,
    tensor::{DType, module::layer_norm},
};
use burn_shard::ops;

/// How a linear layer keeps its weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Layout {
    OutIn,
    /// As GPT-2 does.
    InOut,
}

impl Layout {
    fn apply(self, x: Tensor<2>, weight: Tensor<2>) -> Tensor<2> {
        match self {
            Self::OutIn => ops::project(x, weight),
            Self::InOut => x.matmul(weight),
        }
    }
}

#[derive(Module, Debug)]
pub(super) struct Linear {
    weight: Param<Tensor<2>>,
    bias: Option<Param<Tensor<1>>>,
    #[module(skip)]
    layout: Layout,
}

/// A lazy matrix, which a load replaces before it is ever drawn.
pub(super) fn matrix(shape: [usize; 2], device: &Device) -> Param<Tensor<2>> {
    Initializer::Normal {
        mean: 0.0,
        std: 0.02,
    }
    .init(shape, device)
}

impl Linear {
    pub fn new([from, to]: [usize; 2], layout: Layout, bias: bool, device: &Device) -> Self {
        Self {
            weight: matrix(
                if layout == Layout::OutIn {
                    [to, from]
                } else {
                    [from, to]
                },
                device,
            ),
            bias: bias.then(|| Initializer::Zeros.init([to], device)),
            layout,
        }
    }

    pub fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        self.forward_with(x.clone(), |first| self.layout.apply(x, first.val()))
    }

    /// `forward(swiglu(gate, up))`. Under a frozen weight only an adapter would keep that input, the
    /// widest of a block, so it makes the input again instead.
    pub fn forward_gated(&self, gate: Tensor<2>, up: Tensor<2>) -> Tensor<2> {
        let layout = self.layout;
        self.forward_with(ops::swiglu(gate.clone(), up.clone()), |first| {
            let inputs = (first.clone(), Param::initialized(ParamId::new(), up));
            ops::recompute(&inputs, gate, move |(first, up), gate| {
                layout.apply(ops::swiglu(gate, up.val()), first.val())
            })
        })
    }

    /// `reduce` applies an adapter's first factor to `x`.
    fn forward_with(
        &self,
        x: Tensor<2>,
        reduce: impl FnOnce(&Param<Tensor<2>>) -> Tensor<2>,
    ) -> Tensor<2> {
        let y = match self.weight.adapter() {
            None => self.layout.apply(x, self.weight.val()),
            // `val` would form the dense update.
            Some(lora) => {
                let [first, second] = match self.layout {
                    Layout::OutIn => [&lora.b, &lora.a],
                    Layout::InOut => [&lora.a, &lora.b],
                };
                // A view casts only the factors.
                let weight = self.weight.base().cast(x.dtype());
                self.layout.apply(x, weight)
                    + self.layout.apply(reduce(first) * lora.scale, second.val())
            }
        };
        match &self.bias {
            Some(bias) => y + bias.val().unsqueeze(),
            None => y,
        }
    }
}

/// LayerNorm if it has a bias, and otherwise RMSNorm. Either is computed in `f32`.
#[derive(Module, Debug)]
pub(super) struct Norm {
    weight: Param<Tensor<1>>,
    bias: Option<Param<Tensor<1>>>,
    epsilon: f64,
}

impl Norm {
    pub fn rms(width: usize, epsilon: f64, device: &Device) -> Self {
        Self {
            weight: Initializer::Ones.init([width], device),
            bias: None,
            epsilon,
        }
    }

    pub fn layer(width: usize, epsilon: f64, device: &Device) -> Self {
        Self {
            bias: Some(Initializer::Zeros.init([width], device)),
            ..Self::rms(width, epsilon, device)
        }
    }

    pub fn forward<const D: usize>(&self, x: Tensor<D>) -> Tensor<D> {
        let Some(bias) = &self.bias else {
            return ops::rms_norm(x, self.weight.val(), self.epsilon);
        };
        let ([weight, bias], dtype) = (
            [&self.weight, bias].map(|p| p.val().cast(DType::F32)),
            x.dtype(),
        );
        layer_norm(x.cast(DType::F32), weight, Some(bias), self.epsilon).cast(dtype)
    }
}
