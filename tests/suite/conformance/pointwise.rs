use burn::{
    prelude::*,
    tensor::{DType, activation::*},
};

use super::harness::cases;

cases! {
    gradients "float functions" => |t| {
        let x = t.float([5, 3]) * 0.9;
        let functions = [
            Tensor::exp, Tensor::log1p, Tensor::erf, Tensor::cos, Tensor::sin, Tensor::tan,
            Tensor::cosh, Tensor::sinh, Tensor::tanh, Tensor::acos, Tensor::asin, Tensor::atan,
            Tensor::asinh, Tensor::atanh, Tensor::abs, Tensor::neg, Tensor::sign, Tensor::round,
            Tensor::floor, Tensor::ceil, Tensor::trunc,
        ];
        for function in functions {
            t.check(function(x.clone()));
        }
        for function in [Tensor::log, Tensor::sqrt, Tensor::recip, Tensor::acosh] {
            t.check(function(x.clone() + 2.5));
        }
    };
    gradients "float and scalar" => |t| {
        let x = t.positive([2, 1, 7]);
        t.check((x.clone() + 1.5 - 0.25) * 3.0 / 7.0 % 0.4);
        t.check(x.clone().powf_scalar(1.7));
        t.check(x.clone().powi_scalar(5));
        t.check(x.clone().clamp(0.8, 1.2));
        t.check(x.clone().clamp_min(1.0));
        t.check(x.clamp_max(1.0));
    };
    gradients "activations" => |t| {
        let x = t.float([3, 5]);
        for function in [relu, gelu, sigmoid, log_sigmoid, silu] {
            t.check(function(x.clone()));
        }
        t.check(leaky_relu(x.clone(), 0.1));
        t.check(hard_sigmoid(x.clone(), 0.7, 0.5));
        let slopes = t.float([5]);
        t.check(prelu(x, slopes));
    };
    gradients "float arithmetic" => |t| {
        let (a, b) = (t.positive([5, 3]), t.positive([5, 3]));
        let functions = [
            Tensor::add, Tensor::sub, Tensor::mul, Tensor::div, Tensor::remainder, Tensor::powf,
            Tensor::atan2, Tensor::hypot,
        ];
        for function in functions {
            t.check(function(a.clone(), b.clone()));
        }
    };
    gradients "broadcasting both ways" => |t| {
        let (a, b) = (t.float([5, 1, 2]), t.positive([1, 3, 2]));
        t.check(a.clone() * b.clone());
        t.check(a / b);
    };
    gradients "one element" => |t| {
        let (a, b) = (t.float([1, 1]), t.float([4, 1]));
        t.check(a.clone().exp());
        t.check(a - b);
    };
    gradients "one tensor twice" => |t| {
        let x = t.float([4, 4]);
        t.check(x.clone() * x.clone());
        t.check(x.clone() - x.clone().transpose());
        t.check(x.clone().matmul(x));
    };
    gradients "masks" => |t| {
        let (x, mask, y) = (t.float([5, 3]), t.bool([5, 3]), t.float([5, 3]));
        t.check(x.clone().mask_where(mask.clone(), y));
        t.check(x.mask_fill(mask, 0.5));
    };
    gradients "a broadcast mask" => |t| {
        let (x, mask) = (t.float([2, 3, 5]), t.bool([1, 3, 1]));
        t.check(x.mask_fill(mask, -2.0));
    };
    values "float comparisons" => |t| {
        let (a, b) = ((t.float([5, 3]) * 2.0).round(), (t.float([1, 3]) * 2.0).round());
        let functions = [
            Tensor::equal, Tensor::not_equal, Tensor::greater, Tensor::greater_equal, Tensor::lower,
            Tensor::lower_equal,
        ];
        for function in functions {
            t.check(function(a.clone(), b.clone()));
        }
        t.check((a.clone() / b.clone()).is_nan());
        t.check((a / b).is_inf());
    };
    values "comparisons with a scalar" => |t| {
        let x = t.int([7], 3);
        let functions = [
            Tensor::equal_scalar, Tensor::not_equal_scalar, Tensor::greater_scalar,
            Tensor::greater_equal_scalar, Tensor::lower_scalar, Tensor::lower_equal_scalar,
        ];
        for function in functions {
            t.check(function(x.clone(), 1));
        }
    };
    values "int arithmetic" => |t| {
        let (a, b) = (t.int([5, 3], 40) - 20, t.int([5, 3], 3) + 1);
        let functions = [
            Tensor::add, Tensor::sub, Tensor::mul, Tensor::div, Tensor::remainder,
            Tensor::bitwise_and, Tensor::bitwise_or, Tensor::bitwise_xor, Tensor::bitwise_left_shift,
        ];
        for function in functions {
            t.check(function(a.clone(), b.clone()));
        }
        t.check(a.clone().abs().powi(b.clone()));
        t.check(a.abs().bitwise_right_shift(b));
    };
    values "int and scalar" => |t| {
        let x = t.int([2, 7], 100);
        let functions = [
            Tensor::bitwise_and_scalar, Tensor::bitwise_or_scalar, Tensor::bitwise_xor_scalar,
            Tensor::bitwise_left_shift_scalar, Tensor::bitwise_right_shift_scalar,
            Tensor::div_scalar, Tensor::remainder_scalar, Tensor::mul_scalar,
        ];
        for function in functions {
            t.check(function(x.clone(), 3));
        }
        t.check(x.bitwise_not().neg().sign());
    };
    values "logic" => |t| {
        let (a, b) = (t.bool([5, 3]), t.bool([5, 3]));
        for function in [Tensor::bool_and, Tensor::bool_or, Tensor::bool_xor, Tensor::equal] {
            t.check(function(a.clone(), b.clone()));
        }
        t.check(a.bool_not());
    };
    values "casts" => |t| {
        let x = t.float([3, 5]) * 9.0;
        t.check(x.clone().cast(DType::F16).cast(DType::F32));
        t.check(x.clone().int().float());
        t.check(x.clone().int().cast(DType::I64).add_scalar(1i64 << 40));
        // WGSL has no bytes.
        let narrow = if x.device().supports_dtype(DType::U8) { DType::U8 } else { DType::U32 };
        t.check(x.clone().abs().int().cast(narrow));
        t.check(x.clone().greater_scalar(0).int());
        t.check(x.lower_scalar(0).float());
    };
    gradients "constants" => |t| {
        let x = t.float([5, 3]);
        t.check(x.ones_like() * 2.0 * x.clone() + x.zeros_like());
        t.check(x.full_like(0.5).transpose().reshape([5, 3]) - x.clone());
        t.check(x.empty_like().slice_assign([0..5, 0..3], x));
    };
}
