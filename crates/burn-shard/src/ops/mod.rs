//! Fused ops for any Burn model, on a mesh or on a plain device.
//!
//! Each has a backward pass of its own that keeps little but the op's inputs, and computes in at least
//! `f32` whatever their dtype. Like Burn's own ops, they panic if the shapes, the dtypes or the
//! devices of their inputs do not fit.
//!
//! This is a tiny language model of one block:
//!
//! ```
//! use burn::{prelude::*, tensor::Distribution};
//! use burn_shard::ops;
//!
//! let device = Device::flex().autodiff();
//! let weight = |rows| Tensor::<2>::random([rows, 8], Distribution::Default, &device).require_grad();
//! let (table, ids) = (weight(100), Tensor::from_ints([[5, 17, 42]], &device));
//!
//! let x = ops::rms_norm(ops::embedding(table.clone(), ids), Tensor::ones([8], &device), 1e-6);
//! let [q, k, v] = [(); 3].map(|()| ops::project(x.clone().flatten(0, 1), weight(8)).reshape([1, 3, 2, 4]));
//! let angles = Tensor::<2>::from_floats([[0.0, 0.0], [1.0, 0.01], [2.0, 0.02]], &device);
//! let [q, k] = [q, k].map(|x| ops::rotary(x, angles.clone().cos(), angles.clone().sin()));
//! let x = ops::causal_attention(q, k, v, 0.5).reshape([3, 8]);
//! let x = ops::swiglu(ops::project(x.clone(), weight(8)), ops::project(x, weight(8)));
//!
//! let losses = ops::linear_cross_entropy(x, table.clone(), Tensor::from_ints([17, 42, -100], &device));
//! assert!(table.grad(&losses.sum().backward()).is_some());
//! ```

mod adapted;
mod attention;
mod linear;
mod norm;
mod recompute;

use burn::{
    backend::Dispatch,
    tensor::{DType, FloatDType, Int, Tensor, module},
};
use burn_shard_kernels::{
    CrossEntropy, CrossEntropyBackward, Kernel, Rotary, SwiGlu, SwiGluBackward, reference,
};

pub use attention::{
    Attention, AttentionMasks, ForwardFused, PackedRows, attention, causal_attention,
};
pub use linear::{Weight, linear};
pub use norm::{layer_norm, rms_norm};
pub use recompute::{TensorMapper, Tensors, recompute};

use crate::{
    autodiff::{attach, can_attach, context},
    tensor::{AnyTensor, run, site},
};

/// `x × weightᵀ`, for a weight that is kept as `[out, in]`. Unlike with `matmul` and `transpose`, the
/// weight's gradient comes out in the weight's own layout.
///
/// The [module](crate::ops) has an example.
pub fn project(x: Tensor<2>, weight: Tensor<2>) -> Tensor<2> {
    if !can_attach(&x.device()) {
        return x.matmul(weight.transpose());
    }
    let inputs = [x.clone().into(), weight.clone().into()];
    let [x, weight] = [x, weight].map(Tensor::without_autodiff);
    let y = x.clone().matmul(weight.clone().transpose());
    // Under a frozen weight, the input is not needed again.
    let x = AnyTensor::is_tracked(&inputs[1]).then_some(x);
    attach(&inputs, y.into(), move |dy, tracked| {
        let dy: Tensor<2> = dy.typed();
        let dx = tracked[0].then(|| dy.clone().matmul(weight).into());
        vec![dx, x.map(|x| dy.transpose().matmul(x).into())]
    })
    .typed()
}

/// Burn's `embedding`, whose gradient is added up in at least `f32` on a plain device too. On a mesh,
/// Burn's own does that.
///
/// The [module](crate::ops) has an example.
pub fn embedding(table: Tensor<2>, ids: Tensor<2, Int>) -> Tensor<3> {
    let device = table.device();
    let dtype = table.dtype();
    if dtype.size() >= 4 || !table.is_tracked() || site::is_mesh(&device) {
        return module::embedding(table, ids);
    }
    module::embedding(table.cast(FloatDType::F32), ids).cast(dtype)
}

/// `silu(gate) × up`.
///
/// The [module](crate::ops) has an example.
pub fn swiglu<const D: usize>(gate: Tensor<D>, up: Tensor<D>) -> Tensor<D> {
    assert_eq!(
        (gate.dims(), gate.dtype()),
        (up.dims(), up.dtype()),
        "swiglu: the inputs must be alike"
    );
    with_backward(SwiGlu, SwiGluBackward, vec![gate.into(), up.into()]).typed()
}

/// Rotary position embedding of `[rows, tokens, heads, width]`. Element `i` of a head turns with
/// element `i + width / 2`, as in Hugging Face's Llama. The tables are `[tokens, width / 2]`, get no
/// gradient, and may be `f32` when `x` is not.
///
/// The [module](crate::ops) has an example.
pub fn rotary(x: Tensor<4>, cos: Tensor<2>, sin: Tensor<2>) -> Tensor<4> {
    let [_, tokens, _, width] = x.dims();
    assert!(
        width.is_multiple_of(2) && [cos.dims(), sin.dims()] == [[tokens, width / 2]; 2],
        "rotary: tables of {:?} and {:?} do not fit {:?}",
        cos.dims(),
        sin.dims(),
        x.dims(),
    );
    assert!(
        !cos.is_tracked() && !sin.is_tracked(),
        "rotary: the tables get no gradient"
    );
    let inputs = vec![x.into(), cos.into(), sin.into()];
    fused(Rotary { inverse: false }, inputs, first, |inputs, _| {
        let tables = inputs[1..].to_vec();
        move |dy, _: &[bool]| {
            let dx = run(Rotary { inverse: true }, [dy].into_iter().chain(tables));
            vec![dx.into_iter().next(), None, None]
        }
    })
    .typed()
}

/// The cross-entropy of each row's target under the logits `hidden × weightᵀ`, in at least `f32`.
///
/// `weight` is `[classes, width]`, like an embedding, with at most 2²⁴ classes. The logits exist only
/// a tile at a time, and on a mesh a weight that is larger than the batch is not gathered. A negative
/// target is ignored: its loss is 0. One that is too large gives NaN.
///
/// With `hidden` in `f32`, a frozen weight may be in half precision. It is widened a tile at a time.
///
/// The [module](crate::ops) has an example.
pub fn linear_cross_entropy(
    hidden: Tensor<2>,
    weight: Tensor<2>,
    targets: Tensor<1, Int>,
) -> Tensor<1> {
    let [rows, width] = hidden.dims();
    let [classes, _] = weight.dims();
    assert!(
        weight.dims()[1] == width && targets.dims() == [rows] && classes <= 1 << 24,
        "linear_cross_entropy: a weight of {:?} and targets of {:?} do not fit {:?}",
        weight.dims(),
        targets.dims(),
        hidden.dims(),
    );
    let is_widened =
        hidden.dtype() == DType::F32 && weight.dtype().size() == 2 && !weight.is_tracked();
    assert!(
        hidden.dtype() == weight.dtype() || is_widened,
        "linear_cross_entropy: the dtypes must agree"
    );
    // Kernels take floats, and every class is exact in `f32`.
    let targets = targets.without_autodiff().cast(FloatDType::F32);
    let inputs = vec![hidden.into(), weight.into(), targets.clone().into()];
    let forward = CrossEntropy { first_class: 0 };
    let loss = |mut both: Vec<AnyTensor>| (both.remove(0).float() - both.remove(0).float()).into();
    let losses = fused(forward, inputs, loss, |inputs, outputs| {
        let saved = [inputs, &outputs[..1]].concat();
        move |dloss, tracked: &[bool]| {
            let kernel = CrossEntropyBackward {
                forward,
                wants_hidden: tracked[0],
                wants_weight: tracked[1],
            };
            let mut grads = run(kernel, saved.into_iter().chain([dloss])).into_iter();
            let grad = |tracked: &bool| tracked.then(|| grads.next()).flatten();
            tracked.iter().map(grad).collect()
        }
    });
    let is_ignored = targets.clone().lower_scalar(0);
    let losses = losses.float().mask_fill(is_ignored, 0.0);
    losses.mask_fill(targets.greater_equal_scalar(classes as f64), f32::NAN)
}

/// A weight as the right side of a product.
fn operand(weight: &Tensor<2>, transposed: bool) -> Tensor<2> {
    match transposed {
        true => weight.clone().transpose(),
        false => weight.clone(),
    }
}

/// A kernel whose backward kernel takes its inputs and the output's gradient.
fn with_backward(
    forward: impl Into<Kernel>,
    backward: impl Into<Kernel>,
    inputs: Vec<AnyTensor>,
) -> AnyTensor {
    let backward = backward.into();
    fused(forward, inputs, first, |inputs, _| {
        let saved = inputs.to_vec();
        move |dy, _: &[bool]| {
            let grads = run(backward, saved.into_iter().chain([dy]));
            grads.into_iter().map(Some).collect()
        }
    })
}

fn first(mut outputs: Vec<AnyTensor>) -> AnyTensor {
    outputs.remove(0)
}

/// Runs a kernel, and gives the `result` of its outputs. `derivative` gets the inputs and the outputs
/// without autodiff, keeps what it needs, and returns the backward pass.
fn fused<F>(
    kernel: impl Into<Kernel>,
    inputs: Vec<AnyTensor>,
    result: fn(Vec<AnyTensor>) -> AnyTensor,
    derivative: impl FnOnce(&[AnyTensor], &[AnyTensor]) -> F,
) -> AnyTensor
where
    F: FnOnce(AnyTensor, &[bool]) -> Vec<Option<AnyTensor>> + Send + 'static,
{
    let kernel = kernel.into();
    let context = context(&inputs);
    assert!(
        inputs.iter().all(|input| input.device() == context),
        "{kernel:?}: the inputs must be on one device"
    );
    if !inputs.iter().any(AnyTensor::is_tracked) {
        return result(run(kernel, inputs.into_iter().map(AnyTensor::plain)))
            .in_context_of(&context);
    }
    if !can_attach(&context) {
        let outputs =
            reference::run::<Dispatch>(&kernel, inputs.into_iter().map(|x| x.0).collect());
        return result(outputs.into_iter().map(AnyTensor).collect());
    }
    let plain: Vec<_> = inputs.iter().cloned().map(AnyTensor::plain).collect();
    let outputs = run(kernel, plain.clone());
    let derivative = derivative(&plain, &outputs);
    attach(&inputs, result(outputs), derivative)
}
