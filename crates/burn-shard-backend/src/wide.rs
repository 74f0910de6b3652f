//! Sums of many half-precision terms, which are added in `f32`.
//!
//! Under mixed precision, autodiff makes a weight's gradient by a product in half precision, and much
//! later casts it to the weight's `f32`. Where the members can, that product's result is kept in `f32`
//! from the start, though its id is declared narrower, and so is an embedding's gradient. A cast then
//! finds nothing to do. Any other op, and a read, gets the value rounded as declared.

use burn_backend::DType;
use burn_ir::{IrVisitorMut, OperationIr, TensorIr, TensorStatus};

/// The op with `f32` in the place of half precision.
pub(crate) fn in_f32(op: &OperationIr) -> OperationIr {
    widened(op, |_| true)
}

/// Returns the op with only its result in `f32`.
pub(crate) fn with_result_in_f32(op: &OperationIr) -> OperationIr {
    widened(op, |tensor| tensor.status == TensorStatus::NotInit)
}

fn widened(op: &OperationIr, is_chosen: fn(&TensorIr) -> bool) -> OperationIr {
    struct Widen(fn(&TensorIr) -> bool);
    impl IrVisitorMut for Widen {
        fn visit_tensor_mut(&mut self, tensor: &mut TensorIr) {
            if is_half(tensor.dtype) && self.0(tensor) {
                tensor.dtype = DType::F32;
            }
        }
    }
    let mut op = op.clone();
    op.visit_mut(&mut Widen(is_chosen));
    op
}

pub(crate) fn is_half(dtype: DType) -> bool {
    matches!(dtype, DType::BF16 | DType::F16)
}

/// Whether a tensor is kept in `f32`, though its id is declared narrower.
pub(crate) fn is_wider(dtype: DType, declared: DType) -> bool {
    dtype == DType::F32 && is_half(declared)
}
