use burn::{
    prelude::*,
    tensor::{DType, activation::*},
};

use super::harness::cases;

cases! {
    gradients "to one value" => |t| {
        let x = t.positive([5, 1, 3]);
        for reduce in [Tensor::sum, Tensor::mean, Tensor::max, Tensor::min, Tensor::max_abs] {
            t.check(reduce(x.clone()));
        }
        t.check(x.prod());
    };
    gradients "along a dimension" => |t| {
        let x = t.float([5, 2, 3]);
        let reductions = [
            Tensor::sum_dim, Tensor::mean_dim, Tensor::prod_dim, Tensor::max_dim, Tensor::min_dim,
            Tensor::max_abs_dim,
        ];
        for reduce in reductions {
            for dim in 0..3 {
                t.check(reduce(x.clone(), dim));
            }
        }
    };
    gradients "along several" => |t| {
        let x = t.float([3, 4, 2]);
        t.check(x.clone().sum_dims(&[0, 2]));
        t.check(x.clone().mean_dims(&[0, 1]));
        t.check(x.var(1));
    };
    gradients "a vector" => |t| {
        let x = t.float([7]);
        t.check(x.clone().mean_dim(0));
        t.check(x.clone().argmax(0));
        t.check(x.clone().cumsum(0));
        t.check(softmax(x, 0));
    };
    values "integers" => |t| {
        let x = t.int([5, 3], 7) - 3;
        for reduce in [Tensor::sum, Tensor::mean, Tensor::max, Tensor::min, Tensor::max_abs] {
            t.check(reduce(x.clone()));
        }
        for reduce in [Tensor::sum_dim, Tensor::mean_dim, Tensor::prod_dim, Tensor::max_dim, Tensor::min_dim] {
            t.check(reduce(x.clone(), 0));
        }
        t.check(x.clone().argmax(0));
        t.check(x.clone().argmax(1).cast(DType::I32) + x.clone());
        t.check(x.sort(1));
    };
    values "any and all" => |t| {
        let x = t.bool([5, 3]);
        for dim in 0..2 {
            t.check(x.clone().any_dim(dim));
            t.check(x.clone().all_dim(dim));
            t.check(x.clone().float().any_dim(dim));
        }
        t.check(x.clone().any());
        t.check(x.clone().all());
        t.check(x.clone().int().all());
        t.check(x.clone().bool_or(x.clone().bool_not()).all());
        t.check(x.clone().bool_and(x.bool_not()).any());
    };
    values "infinities" => |t| {
        let (x, mask) = (t.float([5, 3]), t.bool([5, 3]));
        let x = x.mask_fill(mask, f32::NEG_INFINITY);
        for reduce in [Tensor::sum_dim, Tensor::mean_dim, Tensor::max_dim, Tensor::min_dim] {
            t.check(reduce(x.clone(), 0));
        }
    };
    gradients "with indices" => |t| {
        let x = t.float([5, 4]);
        for dim in 0..2 {
            t.check(x.clone().argmax(dim));
            t.check(x.clone().argmin(dim));
            for reduce in [Tensor::max_dim_with_indices, Tensor::min_dim_with_indices] {
                let (values, indices) = reduce(x.clone(), dim);
                t.check(values);
                t.check(indices);
            }
        }
    };
    gradients "cumulative" => |t| {
        let x = t.positive([5, 3]);
        for scan in [Tensor::cumsum, Tensor::cumprod, Tensor::cummin, Tensor::cummax] {
            for dim in 0..2 {
                t.check(scan(x.clone(), dim));
            }
        }
    };
    gradients "sorting" => |t| {
        let x = t.float([5, 4]);
        for dim in 0..2 {
            t.check(x.clone().sort_descending(dim));
            t.check(x.clone().argsort(dim));
            let (values, indices) = x.clone().sort_with_indices(dim);
            t.check(values);
            t.check(indices);
        }
    };
    values "top k" => |t| {
        let x = t.float([5, 4]);
        for dim in 0..2 {
            t.check(x.clone().topk(2, dim));
            t.check(x.clone().argtopk(3, dim));
            let (values, indices) = x.clone().topk_with_indices(2, dim);
            t.check(values);
            t.check(indices);
        }
    };
    gradients "softmax" => |t| {
        let x = t.float([3, 2, 5]) * 3.0;
        t.check(softmax(x.clone(), 0));
        t.check(log_softmax(x.clone(), 2));
        t.check(softmin(x, 1));
    };
    gradients "matmul" => |t| {
        let (a, b) = (t.float([5, 7]), t.float([7, 3]));
        t.check(a.matmul(b));
    };
    gradients "a broadcast batch of matmuls" => |t| {
        let (a, b) = (t.float([2, 1, 3, 5]), t.float([1, 3, 5, 2]));
        t.check(a.matmul(b));
    };
    gradients "inner and outer products" => |t| {
        let (a, b) = (t.float([1, 7]), t.float([7, 1]));
        t.check(a.clone().matmul(b.clone()));
        t.check(b.matmul(a));
    };
    values "int matmul" => |t| {
        let (a, b) = (t.int([5, 4], 9), t.int([4, 3], 9));
        t.check(a.matmul(b));
    };
    gradients "cross" => |t| {
        let (a, b) = (t.float([5, 3]), t.float([5, 3]));
        t.check(a.cross(b, 1));
    };
}
