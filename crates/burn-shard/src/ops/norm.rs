use burn::tensor::Tensor;
use burn_shard_kernels::{RowNorm, RowNormBackward};

use super::{first, fused};
use crate::tensor::{AnyTensor, run};

/// `x` over its root mean square along the last dimension, times `weight`.
///
/// The [module](crate::ops) has an example.
pub fn rms_norm<const D: usize>(x: Tensor<D>, weight: Tensor<1>, epsilon: f64) -> Tensor<D> {
    normalize(x, weight, None, epsilon)
}

/// Burn's `layer_norm`, with its signature, as one op that keeps only its inputs for the backward pass.
///
/// ```
/// # use burn::{nn::LayerNormConfig, prelude::*};
/// # let device = Device::flex();
/// let norm = LayerNormConfig::new(2).init(&device);
/// let x = Tensor::<2>::from_floats([[1.0, 5.0]], &device);
/// let y = burn_shard::ops::layer_norm(x, norm.gamma.val(), norm.beta.map(|beta| beta.val()), 0.0);
/// assert_eq!(y.into_data(), TensorData::from([[-1.0f32, 1.0]]));
/// ```
pub fn layer_norm<const D: usize>(
    x: Tensor<D>,
    gamma: Tensor<1>,
    beta: Option<Tensor<1>>,
    epsilon: f64,
) -> Tensor<D> {
    let beta = beta.unwrap_or_else(|| gamma.zeros_like());
    normalize(x, gamma, Some(beta), epsilon)
}

/// With a bias, it is a layer norm.
fn normalize<const D: usize>(
    x: Tensor<D>,
    weight: Tensor<1>,
    bias: Option<Tensor<1>>,
    epsilon: f64,
) -> Tensor<D> {
    let width = x.dims()[D - 1];
    for vector in [&weight].into_iter().chain(&bias) {
        assert_eq!(
            vector.dims(),
            [width],
            "a norm's weight and bias must be as long as a row"
        );
    }
    let forward = RowNorm {
        epsilon,
        centered: bias.is_some(),
    };
    let backward = RowNormBackward {
        forward,
        frozen: !weight.is_tracked(),
    };
    let trained_bias = bias
        .as_ref()
        .filter(|bias| bias.is_tracked())
        .map(Tensor::dtype);
    let mut inputs = vec![x.into(), weight.into()];
    inputs.extend(bias.map(AnyTensor::from));

    fused(forward, inputs, first, |inputs, _| {
        let saved = inputs[..2].to_vec();
        move |dy: AnyTensor, _: &[bool]| {
            let dbias = trained_bias.map(|dtype| {
                let dy: Tensor<D> = dy.clone().typed();
                let rows = dy.reshape([-1, width as i64]);
                AnyTensor::from(rows.sum_dim(0).reshape([width])).cast(dtype)
            });
            let mut grads = run(backward, saved.into_iter().chain([dy])).into_iter();
            vec![grads.next(), grads.next(), dbias]
        }
    })
    .typed()
}
