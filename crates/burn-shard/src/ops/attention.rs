use burn::tensor::Tensor;
use burn_shard_kernels::{FusedAttention, FusedAttentionBackward};

use super::{first, fused};
use crate::tensor::{AnyTensor, run};

/// Causal attention that keeps no matrix of scores for the backward pass.
///
/// All are `[rows, tokens, heads, width]`. `k` and `v` may have fewer heads, each of which serves a
/// group of consecutive query heads, and more tokens, of which the queries are then the last.
///
/// The [module](crate::ops) has an example.
pub fn causal_attention(q: Tensor<4>, k: Tensor<4>, v: Tensor<4>, scale: f64) -> Tensor<4> {
    let causal = options([&q, &k, &v], scale, None);
    attend(causal, vec![q.into(), k.into(), v.into()])
}

/// [`causal_attention`] from the key in `starts` on, which is `[rows, tokens]` in `f32`. The starts
/// must never fall along a row, and must leave each query from 1 to `reach` keys. That is not checked.
pub fn packed_attention(
    [q, k, v]: [Tensor<4>; 3],
    scale: f64,
    starts: Tensor<2>,
    reach: usize,
) -> Tensor<4> {
    let causal = options([&q, &k, &v], scale, Some(reach));
    attend(causal, vec![q.into(), k.into(), v.into(), starts.into()])
}

fn attend(causal: FusedAttention, inputs: Vec<AnyTensor>) -> Tensor<4> {
    fused(causal, inputs, first, |inputs, outputs| {
        let (qkv, starts) = inputs.split_at(3);
        let saved = [qkv, outputs].concat();
        let starts = starts.to_vec();
        move |dy, _: &[bool]| {
            let inputs = saved.into_iter().chain([dy]).chain(starts);
            let grads = run(FusedAttentionBackward(causal), inputs);
            grads.into_iter().map(Some).collect()
        }
    })
    .typed()
}

fn options([q, k, v]: [&Tensor<4>; 3], scale: f64, reach: Option<usize>) -> FusedAttention {
    let [rows, queries, heads, width] = q.dims();
    let [_, keys, groups, _] = k.dims();
    assert!(
        [k.dims(), v.dims()] == [[rows, keys, groups, width]; 2]
            && keys >= queries
            && heads.is_multiple_of(groups),
        "causal_attention: keys of {:?} and values of {:?} do not fit queries of {:?}",
        k.dims(),
        v.dims(),
        q.dims(),
    );
    assert_eq!(
        [k.dtype(), v.dtype()],
        [q.dtype(); 2],
        "causal_attention: the dtypes must agree"
    );
    FusedAttention {
        scale,
        offset: keys - queries,
        reach,
    }
}
