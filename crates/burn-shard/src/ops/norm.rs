use burn::tensor::Tensor;
use burn_shard_kernels::{RmsNorm, RmsNormBackward};

use super::with_backward;
use crate::tensor::AnyTensor;

/// `x` over its root mean square along the last dimension, times `weight`.
///
/// The [module](crate::ops) has an example.
pub fn rms_norm<const D: usize>(x: Tensor<D>, weight: Tensor<1>, epsilon: f64) -> Tensor<D> {
    assert_eq!(
        [x.dims()[D - 1]],
        weight.dims(),
        "rms_norm: the weight must be as long as a row"
    );
    let inputs = vec![x.into(), weight.into()];
    let backward = RmsNormBackward {
        epsilon,
        frozen: !AnyTensor::is_tracked(&inputs[1]),
    };
    with_backward(RmsNorm { epsilon }, backward, inputs).typed()
}
