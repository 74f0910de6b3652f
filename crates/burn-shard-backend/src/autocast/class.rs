//! Sorts ops by what half precision does to them.

use burn_ir::{
    ActivationOperationIr as Activation, BaseOperationIr as Base, FloatOperationIr as Float,
    ModuleOperationIr as Module, NumericOperationIr as Numeric, OperationIr, TensorIr,
};
use burn_shard_kernels::Kernel;

use crate::rules::is_convolution;

/// An op that is not listed runs in `f32`, and its results stay so.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    /// A matrix product, a convolution or attention.
    Product,
    /// It only moves or picks elements, so it is exact in any dtype.
    Exact,
    /// `max(x, 0)`, which is exact too, and often follows a residual sum.
    Relu,
    /// A norm or an activation function, whose result usually goes to a product.
    Layer,
    /// The result is no more precise than its least precise factor.
    Scaling,
    /// The largest along a dimension, which is exact too.
    Maximum,
    /// A sum or a mean along dimensions.
    Total,
    /// Subtracts a smaller tensor, as does the first step of a norm or a softmax.
    Centering,
    /// Divides by a smaller tensor, as does their last step.
    Normalizing,
    /// Adds a vector.
    Bias,
    /// Any other sum or difference of two tensors.
    Sum,
    Exp,
    Log,
    Zeros,
    /// Makes ones, as autodiff does to start a backward pass.
    Ones,
    /// A kernel that changes or measures weights and their gradients.
    Update,
    Other,
}

impl Class {
    pub fn of(op: &OperationIr, kernel: Option<&Kernel>) -> Self {
        match (op, kernel) {
            (_, Some(kernel)) if kernel.has_products() => Self::Product,
            (_, Some(kernel)) if !kernel.activations().is_empty() => Self::Layer,
            (_, Some(_)) => Self::Update,
            (OperationIr::BaseFloat(op), _) => Self::of_base(op),
            (OperationIr::NumericFloat(_, op), _) => Self::of_numeric(op),
            (OperationIr::Float(_, op), _) => Self::of_float(op),
            (OperationIr::Activation(op), _) => Self::of_activation(op),
            (OperationIr::Module(op), _) => Self::of_module(op),
            _ => Self::Other,
        }
    }

    fn of_base(op: &Base) -> Self {
        use Base::*;
        match op {
            Reshape(_) | SwapDims(_) | Permute(_) | Flip(_) | Expand(_) | RepeatDim(_)
            | Slice(_) | SliceAssign(_) | Cat(_) | Unfold(_) | Select(_) | Gather(_)
            | MaskWhere(_) => Self::Exact,
            // A finite stand-in for an infinity must stay finite, or a row of them would give NaN.
            MaskFill(op) if !overflows(op.value.elem()) => Self::Scaling,
            Zeros(_) => Self::Zeros,
            Ones(_) => Self::Ones,
            _ => Self::Other,
        }
    }

    fn of_numeric(op: &Numeric) -> Self {
        use Numeric::*;
        let is_broadcast = |of: &TensorIr, rhs: &TensorIr| size(rhs) < size(of);
        match op {
            Neg(_) | Abs(_) | ArgMax(_) | ArgMin(_) => Self::Exact,
            MaxDim(_) => Self::Maximum,
            SumDim(_) | SumDims(_) | MeanDim(_) => Self::Total,
            // A square would overflow in `f16`, and is usually summed at once.
            Mul(op) if op.lhs.id == op.rhs.id => Self::Other,
            Sub(op) if is_broadcast(&op.lhs, &op.rhs) => Self::Centering,
            Div(op) if is_broadcast(&op.lhs, &op.rhs) => Self::Normalizing,
            Mul(_) | Div(_) | MulScalar(_) | DivScalar(_) => Self::Scaling,
            Add(op) if is_vector(&op.rhs) && size(&op.rhs) < size(&op.lhs) => Self::Bias,
            Add(_) | Sub(_) => Self::Sum,
            _ => Self::Other,
        }
    }

    fn of_float(op: &Float) -> Self {
        match op {
            // An outer product has no sum to speed up, and is how tables of angles are made.
            Float::Matmul(op) if op.lhs.shape.last() != Some(&1) => Self::Product,
            Float::Exp(_) => Self::Exp,
            Float::Log(_) => Self::Log,
            _ => Self::Other,
        }
    }

    /// Gates such as the sigmoid stay in `f32`, since 0.999 is 1 in `bf16`.
    fn of_activation(op: &Activation) -> Self {
        use Activation::*;
        match op {
            Relu(_) | ReluBackward(_) => Self::Relu,
            Gelu(_) | LeakyRelu(_) | PRelu(_) => Self::Layer,
            _ => Self::Other,
        }
    }

    fn of_module(op: &Module) -> Self {
        use Module::*;
        match op {
            Linear(_) | LinearXBackward(_) | LinearWeightBackward(_) => Self::Product,
            _ if is_convolution(op) => Self::Product,
            // A bias may be a mask, with a finite stand-in for an infinity.
            Attention(op) if op.attn_bias.is_none() => Self::Product,
            Embedding(_) | Unfold4d(_) | MaxPool1d(_) | MaxPool2d(_) => Self::Exact,
            MaxPool1dWithIndices(_) | MaxPool2dWithIndices(_) => Self::Exact,
            BatchNorm(_) | LayerNorm(_) => Self::Layer,
            AvgPool1d(_) | AvgPool2d(_) | Interpolate(_) => Self::Scaling,
            _ => Self::Other,
        }
    }
}

/// Only this product can give its result in `f32`.
pub(super) fn is_matmul(op: &OperationIr) -> bool {
    matches!(op, OperationIr::Float(_, Float::Matmul(_)))
}

/// Whether scaling any one input of this product scales its result alike.
pub(super) fn is_multilinear(op: &OperationIr) -> bool {
    use Module::*;
    match op {
        OperationIr::Module(Attention(_)) | OperationIr::Custom(_) => false,
        // The third input is a bias.
        OperationIr::Module(
            Linear(_) | Conv1d(_) | Conv2d(_) | Conv3d(_) | ConvTranspose1d(_) | ConvTranspose2d(_)
            | ConvTranspose3d(_),
        ) => op.inputs().count() == 2,
        _ => true,
    }
}

pub(super) fn size(tensor: &TensorIr) -> usize {
    tensor.shape.num_elements()
}

fn is_vector(tensor: &TensorIr) -> bool {
    tensor.shape.iter().filter(|len| **len > 1).count() <= 1
}

/// Whether a finite number is beyond the range of `f16`, which is the smaller one.
fn overflows(value: f64) -> bool {
    value.is_finite() && value.abs() > burn_backend::f16::MAX.to_f64()
}
