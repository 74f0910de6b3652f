//! Ops that Burn sends in a form that a member would get wrong.
//!
//! Seen in Burn 0.22.1. Each case ends with the first version that sends the op as it is made here.

use burn_backend::DType;
use burn_ir::{
    BaseOperationIr, FloatOperationIr, IntOperationIr, OperationIr, TensorStatus, UnaryOpIr,
};

pub(crate) fn repaired(op: OperationIr) -> OperationIr {
    let dtype = op.outputs().next().map(|output| output.dtype);
    match op {
        // Fusion sends the permutations and flips of every kind of tensor as integer ops.
        OperationIr::BaseInt(op @ (BaseOperationIr::Permute(_) | BaseOperationIr::Flip(_))) => {
            match dtype {
                Some(DType::Bool(_)) => OperationIr::BaseBool(op),
                Some(dtype) if dtype.is_float() => OperationIr::BaseFloat(op),
                _ => OperationIr::BaseInt(op),
            }
        }
        // It also sends the product of two matrices of integers as a float op.
        OperationIr::Float(dtype, FloatOperationIr::Matmul(op)) if !dtype.is_float() => {
            OperationIr::Int(IntOperationIr::Matmul(op))
        }
        // The router spells `is_nan` as `x != x`, which on wgpu is false for a NaN too.
        OperationIr::BaseFloat(BaseOperationIr::NotEqual(op)) if op.lhs.id == op.rhs.id => {
            let is_last_use = op.lhs.status == TensorStatus::ReadWrite;
            let input = if is_last_use { op.lhs } else { op.rhs };
            let is_nan = UnaryOpIr { input, out: op.out };
            OperationIr::Float(is_nan.input.dtype, FloatOperationIr::IsNan(is_nan))
        }
        op => op,
    }
}
