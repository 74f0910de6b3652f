//! Fused attention, against Burn's own autodiff of its definition.

use burn::{prelude::*, tensor::activation::softmax};
use burn_shard::ops;

use crate::fused_ops::assert_alike;

#[test]
fn causal_attention() {
    let shaped = |[q, k, v]: [Tensor<1>; 3]| {
        [
            q.reshape([2, 37, 6, 4]),
            k.reshape([2, 40, 2, 4]),
            v.reshape([2, 40, 2, 4]),
        ]
    };
    assert_alike(
        [2 * 37 * 24, 2 * 40 * 8, 2 * 40 * 8],
        |inputs| {
            let [q, k, v] = shaped(inputs);
            ops::causal_attention(q, k, v, 0.2)
        },
        |inputs| {
            let [q, k, v] = shaped(inputs).map(|x| x.swap_dims(1, 2));
            let [k, v] =
                [k, v].map(|x| x.select(1, Tensor::from_ints([0, 0, 0, 1, 1, 1], &q.device())));
            let later =
                Tensor::<2, Bool>::tril_mask([37, 40], 3, &q.device()).expand([2, 6, 37, 40]);
            let scores = (q.matmul(k.transpose()) * 0.2).mask_fill(later, f32::NEG_INFINITY);
            softmax(scores, 3).matmul(v).swap_dims(1, 2)
        },
    );
}
