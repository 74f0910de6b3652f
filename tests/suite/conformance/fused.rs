use burn::prelude::*;
use burn_shard::{
    __private::{Adapted, Base, Input, packed_attention},
    ops::*,
};

use super::harness::cases;

cases! {
    gradients "project" => |t| {
        let (x, weight) = (t.float([5, 3]), t.float([7, 3]));
        t.check(project(x, weight));
    };
    gradients "adapted" => |t| {
        let (x, base, factors) = (t.float([5, 3]), t.float([7, 3]), [t.float([2, 3]), t.float([7, 2])]);
        let base = Base::Plain(base.without_autodiff());
        t.check(Adapted { base, factors, scale: 0.7, transposed: true }.forward(Input::Plain(x)));
    };
    gradients "rms_norm" => |t| {
        let (x, weight) = (t.float([3, 2, 5]), t.float([5]));
        t.check(rms_norm(x.clone(), weight.clone(), 1e-3));
        t.check(rms_norm(x, weight.without_autodiff(), 1e-3));
    };
    gradients "swiglu" => |t| {
        let (gate, up) = (t.float([5, 3]), t.float([5, 3]));
        t.check(swiglu(gate, up));
    };
    gradients "rotary" => |t| {
        let (x, angles) = (t.float([2, 5, 3, 4]), t.int([5, 2], 9).float());
        t.check(rotary(x, angles.clone().cos(), angles.sin()));
    };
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
    gradients "cross-entropy over many classes" => |t| {
        let (hidden, weight, targets) = (t.float([5, 3]), t.float([23, 3]), t.int([5], 26) - 3);
        t.check(linear_cross_entropy(hidden.clone(), weight.clone(), targets.clone()));
        t.check(linear_cross_entropy(hidden.clone().without_autodiff(), weight.clone(), targets.clone()));
        t.check(linear_cross_entropy(hidden, weight.without_autodiff(), targets));
    };
    gradients "cross-entropy over many rows" => |t| {
        let (hidden, weight, targets) = (t.float([23, 3]), t.float([4, 3]), t.int([23], 4));
        t.check(linear_cross_entropy(hidden, weight, targets));
    };
}
