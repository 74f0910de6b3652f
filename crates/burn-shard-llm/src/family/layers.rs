//! Layers with Hugging Face's parameter names and layouts.

use burn::{
    module::Param,
    nn::Initializer,
    prelude::*,
    tensor::{
        DType,
        activation::{gelu, gelu_approximate, relu, silu},
        module::layer_norm,
    },
};
use burn_shard::{
    Storage,
    ops::{self, Weight},
};

/// An embedding or the output layer, which have one layout so that they can be one weight. A
/// [`Pass`](super::Pass) looks tokens up in it. The [module](crate::family) has an example.
#[derive(Module, Debug)]
pub struct Table {
    /// `[rows, width]`.
    pub weight: Param<Tensor<2>>,
}

impl Table {
    /// Makes a table with a lazy weight.
    pub fn new(rows: usize, width: usize, device: &Device) -> Self {
        Self {
            weight: matrix([rows, width], device),
        }
    }
}

/// PyTorch's linear layer, whose weight is `[outputs, inputs]`. LoRA adapts these, and their forward
/// pass never forms an adapter's dense product.
///
/// ```
/// # use burn::prelude::*;
/// # use burn_shard_llm::family::Linear;
/// # let device = Device::flex();
/// let [gate, up] = [(); 2].map(|()| Linear::new(8, 20, false, &device));
/// let down = Linear::new(20, 8, false, &device);
/// let x = Tensor::ones([5, 8], &device);
/// assert_eq!(down.forward_gated(gate.forward(x.clone()), up.forward(x)).dims(), [5, 8]);
/// ```
#[derive(Module, Debug)]
pub struct Linear {
    weight: Param<Tensor<2>>,
    bias: Option<Param<Tensor<1>>>,
}

impl Linear {
    /// Makes a layer with lazy parameters.
    pub fn new(inputs: usize, outputs: usize, bias: bool, device: &Device) -> Self {
        Self {
            weight: matrix([outputs, inputs], device),
            bias: bias.then(|| Initializer::Zeros.init([outputs], device)),
        }
    }

    /// From `[tokens, inputs]` to `[tokens, outputs]`.
    pub fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        biased(
            Weight::of(&self.weight).transposed().linear(x),
            self.bias.as_ref(),
        )
    }

    /// `forward(silu(gate) × up)`, in less memory: a layer with an adapter computes that product
    /// again in the backward pass, in place of keeping it.
    pub fn forward_gated(&self, gate: Tensor<2>, up: Tensor<2>) -> Tensor<2> {
        let weight = Weight::of(&self.weight).transposed();
        biased(weight.linear_gated(gate, up), self.bias.as_ref())
    }
}

/// transformers' name for GPT-2's linear layer, whose weight is `[inputs, outputs]`. LoRA adapts these
/// too.
///
/// ```
/// # use burn::prelude::*;
/// # use burn_shard_llm::family::Conv1D;
/// # let device = Device::flex();
/// assert_eq!(Conv1D::new(8, 20, &device).forward(Tensor::ones([5, 8], &device)).dims(), [5, 20]);
/// ```
#[derive(Module, Debug)]
pub struct Conv1D {
    weight: Param<Tensor<2>>,
    bias: Param<Tensor<1>>,
}

impl Conv1D {
    /// Makes a layer with lazy parameters.
    pub fn new(inputs: usize, outputs: usize, device: &Device) -> Self {
        Self {
            weight: matrix([inputs, outputs], device),
            bias: Initializer::Zeros.init([outputs], device),
        }
    }

    /// From `[tokens, inputs]` to `[tokens, outputs]`.
    pub fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        biased(Weight::of(&self.weight).linear(x), Some(&self.bias))
    }
}

/// How a linear layer keeps its weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WeightLayout {
    OutIn,
    InOut,
}

impl WeightLayout {
    /// Returns the layout of a linear layer, given the name that Burn's derive tells a visitor.
    pub fn of_container(container: &str) -> Option<Self> {
        match container {
            "Struct:Linear" => Some(Self::OutIn),
            "Struct:Conv1D" => Some(Self::InOut),
            _ => None,
        }
    }

    /// Returns NF4 with the blocks that bitsandbytes gives such a layer.
    pub fn nf4(self) -> Storage {
        match self {
            Self::OutIn => Storage::Nf4Rows,
            Self::InOut => Storage::Nf4Columns,
        }
    }
}

fn biased(y: Tensor<2>, bias: Option<&Param<Tensor<1>>>) -> Tensor<2> {
    match bias {
        Some(bias) => y + bias.val().unsqueeze(),
        None => y,
    }
}

/// A lazy matrix, which a load replaces before it is ever drawn.
fn matrix(shape: [usize; 2], device: &Device) -> Param<Tensor<2>> {
    Initializer::Normal {
        mean: 0.0,
        std: 0.02,
    }
    .init(shape, device)
}

/// RMSNorm or LayerNorm along the last dimension. Either is computed in `f32`.
///
/// ```
/// # use burn::prelude::*;
/// # use burn_shard_llm::family::Norm;
/// # let device = Device::flex();
/// let x = Tensor::<2>::full([5, 8], 3.0, &device);
/// assert_eq!(Norm::rms(8, 0.0, &device).forward(x.clone()).mean().into_scalar::<f32>(), 1.0);
/// assert_eq!(Norm::layer(8, 1e-5, &device).forward(x).mean().into_scalar::<f32>(), 0.0);
/// ```
#[derive(Module, Debug)]
pub struct Norm {
    weight: Param<Tensor<1>>,
    bias: Option<Param<Tensor<1>>>,
    epsilon: f64,
    adds_one: bool,
}

impl Norm {
    /// RMSNorm, which has a `weight`.
    pub fn rms(width: usize, epsilon: f64, device: &Device) -> Self {
        Self {
            weight: Initializer::Ones.init([width], device),
            bias: None,
            epsilon,
            adds_one: false,
        }
    }

    /// Gemma's RMSNorm, which multiplies by one more than its `weight`.
    pub(super) fn rms_plus_one(width: usize, epsilon: f64, device: &Device) -> Self {
        Self {
            weight: Initializer::Zeros.init([width], device),
            adds_one: true,
            ..Self::rms(width, epsilon, device)
        }
    }

    /// LayerNorm, which has a `weight` and a `bias`.
    pub fn layer(width: usize, epsilon: f64, device: &Device) -> Self {
        Self {
            bias: Some(Initializer::Zeros.init([width], device)),
            ..Self::rms(width, epsilon, device)
        }
    }

    /// The result has the input's shape and dtype.
    pub fn forward<const D: usize>(&self, x: Tensor<D>) -> Tensor<D> {
        if self.adds_one {
            // In bf16, adding 1 would round a small weight away.
            return ops::rms_norm(x, self.weight.val().cast(DType::F32) + 1.0, self.epsilon);
        }
        let Some(bias) = &self.bias else {
            return ops::rms_norm(x, self.weight.val(), self.epsilon);
        };
        let [weight, bias] = [&self.weight, bias].map(|param| param.val().cast(DType::F32));
        let dtype = x.dtype();
        layer_norm(x.cast(DType::F32), weight, Some(bias), self.epsilon).cast(dtype)
    }
}

/// An activation function that a config may name. The [module](crate::family) has an example.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    /// `x × sigmoid(x)`.
    Silu,
    /// With the error function.
    Gelu,
    /// With the approximation by `tanh`.
    GeluTanh,
    /// `max(x, 0)`.
    Relu,
}

impl Activation {
    /// Applies it to each element.
    pub fn apply(self, x: Tensor<2>) -> Tensor<2> {
        match self {
            Self::Silu => silu(x),
            Self::Gelu => gelu(x),
            Self::GeluTanh => gelu_approximate(x),
            Self::Relu => relu(x),
        }
    }
}
