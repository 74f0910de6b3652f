use burn::{
    prelude::*,
    tensor::{
        IndexingUpdateOp::{Add, Assign},
        ops::PadMode,
        s,
    },
};

use super::harness::cases;

cases! {
    gradients "reshape" => |t| {
        let x = t.float([3, 4, 5]);
        t.check(x.clone().reshape([60]));
        t.check(x.clone().reshape([12, 5]));
        t.check(x.clone().reshape([3, 20]));
        t.check(x.clone().reshape([1, 3, 2, 2, 1, 5]));
        t.check(x.clone().reshape([6, 10]));
        t.check(x.clone().reshape([5, 12]));
        t.check(x.swap_dims(0, 2).reshape([4, 15]));
    };
    gradients "reshape of one element" => |t| {
        let x = t.float([1, 1]);
        t.check(x.reshape([1, 1, 1]));
    };
    gradients "permute and flip" => |t| {
        let x = t.float([2, 5, 3]);
        t.check(x.clone().permute([2, 0, 1]));
        t.check(x.clone().swap_dims(0, 1));
        t.check(x.clone().flip([1]));
        t.check(x.flip([0, 1, 2]));
    };
    gradients "expand and repeat" => |t| {
        let x = t.float([5, 1]);
        t.check(x.clone().expand([5, 4]));
        t.check(x.clone().expand([3, 5, 2]));
        t.check(x.clone().repeat_dim(0, 2));
        t.check(x.repeat_dim(1, 3));
    };
    gradients "slice" => |t| {
        let x = t.float([5, 7]);
        t.check(x.clone().slice(s![1..4]));
        t.check(x.clone().slice(s![.., -3..]));
        t.check(x.clone().slice(s![2..3, 1..6;2]));
        t.check(x.clone().slice(s![..;-1, ..]));
        t.check(x.clone().slice(s![.., ..]));
        t.check(x.roll_dim(2, 0));
    };
    gradients "slice_assign" => |t| {
        let (x, value) = (t.float([5, 7]), t.float([5, 3]));
        t.check(x.clone().slice_assign(s![.., 2..5], value.clone()));
        t.check(x.clone().slice_assign(s![..;-1, 0..6;2], value));
        t.check(x.slice_fill(s![1..3], 0.5));
    };
    gradients "windows on a vector" => |t| {
        let (x, value) = (t.float([1, 9]), t.float([1, 4]));
        t.check(x.clone().slice(s![.., 2..7]));
        t.check(x.clone().slice(s![.., 8..]));
        t.check(x.clone().slice_assign(s![.., 3..7], value.clone()));
        t.check(Tensor::cat(vec![value.clone(), x, value], 1));
    };
    gradients "windows on every dimension" => |t| {
        let (x, value) = (t.float([5, 6]), t.float([3, 2]));
        t.check(x.clone().slice(s![1..4, 0..6;2]));
        t.check(x.clone().slice_assign(s![2..5, 1..3], value.clone()));
        t.check(x.slice_assign(s![0..3, 1..5;-2], value));
    };
    gradients "cat" => |t| {
        let (a, b) = (t.float([5, 2]), t.float([5, 3]));
        t.check(Tensor::cat(vec![a.clone(), b.clone(), a.clone()], 1));
        t.check(Tensor::cat(vec![a.clone().transpose(), b.transpose()], 0));
        t.check(Tensor::stack::<3>(vec![a.clone(), a], 0));
    };
    gradients "pad and unfold" => |t| {
        let x = t.float([2, 4, 5]);
        t.check(x.clone().pad([(0, 0), (0, 0), (1, 2)], PadMode::Constant(0.5)));
        t.check(x.clone().pad([(0, 0), (2, 1), (1, 0)], PadMode::Reflect));
        t.check(x.clone().pad([(1, 0), (0, 0), (0, 0)], PadMode::Edge));
        t.check(x.unfold::<4, _>(1, 2, 2));
    };
    gradients "gather and scatter" => |t| {
        let (x, indices, values) = (t.float([5, 4]), t.int([5, 3], 4), t.float([5, 3]));
        t.check(x.clone().gather(1, indices.clone()));
        t.check(x.scatter(1, indices, values, Add));
    };
    gradients "select" => |t| {
        let (x, indices, values) = (t.float([5, 3]), t.int([7], 3), t.float([7, 3]));
        t.check(x.clone().select(0, indices.clone()));
        t.check(x.clone().select(1, indices.clone()));
        t.check(x.select_assign(0, indices, values, Add));
    };
    values "select_assign that overwrites" => |t| {
        let indices = t.input(Tensor::from_ints([4, 0, 2], &t.device));
        let (x, values) = (t.float([5, 2]), t.float([3, 2]));
        t.check(x.select_assign(0, indices, values, Assign));
    };
    gradients "by coordinates" => |t| {
        let (x, indices, values) = (t.float([4, 3, 2]), t.int([5, 2], 3), t.float([5, 2]));
        t.check(x.clone().gather_nd::<2, 2>(indices.clone()));
        t.check(x.scatter_nd(indices, values, Add));
    };
    values "integers" => |t| {
        let (x, indices) = (t.int([5, 4], 50), t.int([3], 4));
        t.check(x.clone().transpose().reshape([2, 10]).flip([1]));
        t.check(Tensor::cat(vec![x.clone().slice(s![1..3]), x.clone()], 0));
        t.check(x.clone().select_assign(1, indices.clone(), x.select(1, indices.clone()), Add));
        t.check(indices.one_hot::<2>(4));
    };
    values "booleans" => |t| {
        let (x, indices) = (t.bool([5, 4]), t.int([3], 4));
        t.check(x.clone().transpose().reshape([2, 10]).flip([1]));
        t.check(Tensor::cat(vec![x.clone().slice(s![1..3]), x.clone()], 0));
        t.check(x.clone().select_assign(1, indices.clone(), x.clone().select(1, indices).bool_not(), Add));
        t.check(x.argwhere());
    };
    values "no elements" => |t| {
        let x = t.float([5, 3]);
        let none = x.clone().slice(s![2..2]);
        t.check(none.clone().exp());
        t.check(none.clone().sum_dim(0));
        t.check(Tensor::cat(vec![none, x], 0));
    };
}
