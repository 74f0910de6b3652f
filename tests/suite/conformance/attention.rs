use burn::prelude::*;
use burn_shard::ops::*;

use super::harness::cases;

cases! {
    gradients "attention in groups" => |t| {
        let (q, k, v) = (t.float([2, 5, 6, 2]), t.float([2, 5, 3, 2]), t.float([2, 5, 3, 2]));
        t.check(causal_attention(q, k, v, 0.7));
    };
    gradients "attention of one row to one head and a past" => |t| {
        let (q, k, v) = (t.float([1, 4, 3, 2]), t.float([1, 7, 1, 2]), t.float([1, 7, 1, 2]));
        t.check(causal_attention(q, k, v, 0.7));
    };
    gradients "attention of packed rows" => |t| {
        let (q, k, v) = (t.float([2, 5, 6, 2]), t.float([2, 5, 3, 2]), t.float([2, 5, 3, 2]));
        let starts = t.input(Tensor::<2>::from_floats([[0, 0, 2, 2, 2], [0, 1, 1, 1, 4]], &t.device));
        t.check(packed_attention([q, k, v], 0.7, starts, 3));
    };
    gradients "attention in a window" => |t| {
        let (q, k, v) = (t.float([2, 5, 6, 2]), t.float([2, 5, 3, 2]), t.float([2, 5, 3, 2]));
        let starts = t.input(Tensor::<2>::from_floats([[0, 0, 1, 2, 3], [0, 0, 2, 2, 3]], &t.device));
        t.check(packed_attention([q, k, v], 0.7, starts, 2));
    };
}
