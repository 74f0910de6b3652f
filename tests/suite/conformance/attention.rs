use burn::tensor::ops::AttentionModuleOptions;
use burn_shard::ops::{Attention, PackedRows, attention, causal_attention};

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
        let rows = PackedRows::new(&[vec![2, 3], vec![1, 3, 1]], &t.device).unwrap();
        t.check(Attention::causal(0.7).with_packed_rows(&rows).forward_by_token(q, k, v));
    };
    gradients "attention in a window on both sides" => |t| {
        let (q, k, v) = (t.float([2, 5, 6, 2]), t.float([2, 5, 3, 2]), t.float([2, 5, 3, 2]));
        let rows = PackedRows::new(&[vec![5], vec![2, 3]], &t.device).unwrap();
        let attention = Attention::new(Default::default()).with_packed_rows(&rows);
        t.check(attention.with_window(2).forward_by_token(q, k, v));
    };
    gradients "cross attention with a mask and biases" => |t| {
        let (q, k) = (t.float([2, 4, 5, 2]), t.float([2, 2, 3, 2]));
        let (mask, bias) = (t.bool([2, 1, 5, 3]), t.float([1, 4, 5, 3]));
        let by_key = t.float([2, 1, 1, 3]);
        let capped = AttentionModuleOptions { softcap: Some(1.0), ..Default::default() };
        t.check(attention(q.clone(), k.clone(), k.clone(), Some(mask), Some(bias), capped));
        t.check(attention(q, k.clone(), k, None, Some(by_key), Default::default()));
    };
}
