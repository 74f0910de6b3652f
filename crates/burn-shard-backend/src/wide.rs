//! Sums of many half-precision terms, which are added in `f32`.
//!
//! Under mixed precision, autodiff makes a weight's gradient by a product in half precision, and much
//! later casts it to the weight's `f32`. Where the members can, that product's result is kept in `f32`
//! from the start, though its id is declared narrower, and so is an embedding's gradient. A cast then
//! finds nothing to do. Any other op, and a read, gets the value rounded as declared.

use burn_backend::DType;
use burn_ir::{IrVisitorMut, OperationIr, TensorIr, TensorStatus};
use burn_shard_kernels::Kernel;

/// The op with `f32` in the place of half precision.
pub(crate) fn in_f32(op: &OperationIr) -> OperationIr {
    widened(op, |_| true)
}

/// Returns the op with only its result in `f32`.
pub(crate) fn with_result_in_f32(op: &OperationIr) -> OperationIr {
    widened(op, |tensor| tensor.status == TensorStatus::NotInit)
}

/// Returns the op with half precision in the place of `f32`. A kernel takes only its activations so.
pub(crate) fn in_half(op: &OperationIr, kernel: Option<&Kernel>, half: DType) -> OperationIr {
    if let (OperationIr::Custom(custom), Some(kernel)) = (op, kernel) {
        let mut inputs = custom.inputs.clone();
        for index in kernel.activations() {
            inputs[*index].dtype = half;
        }
        let mut ids = custom.outputs.iter().map(|output| output.id);
        return OperationIr::Custom(
            kernel.to_ir(&inputs, || ids.next().expect("as many as before")),
        );
    }
    let mut op = op.clone();
    edit_tensors(&mut op, |_, tensor| {
        if tensor.dtype.is_float() {
            tensor.dtype = half;
        }
    });
    if let OperationIr::NumericFloat(dtype, _) | OperationIr::Float(dtype, _) = &mut op {
        *dtype = half;
    }
    op
}

fn widened(op: &OperationIr, is_chosen: fn(&TensorIr) -> bool) -> OperationIr {
    let mut op = op.clone();
    edit_tensors(&mut op, |_, tensor| {
        if is_half(tensor.dtype) && is_chosen(tensor) {
            tensor.dtype = DType::F32;
        }
    });
    op
}

/// Calls `edit` with each input and then each output, and its place among them.
pub(crate) fn edit_tensors(op: &mut OperationIr, edit: impl FnMut(usize, &mut TensorIr)) {
    struct Editor<F>(usize, F);
    impl<F: FnMut(usize, &mut TensorIr)> IrVisitorMut for Editor<F> {
        fn visit_tensor_mut(&mut self, tensor: &mut TensorIr) {
            self.1(self.0, tensor);
            self.0 += 1;
        }
    }
    op.visit_mut(&mut Editor(0, edit));
}

pub(crate) fn is_half(dtype: DType) -> bool {
    matches!(dtype, DType::BF16 | DType::F16)
}

/// Whether the first is `f32` and the other is half precision.
pub(crate) fn is_wider(dtype: DType, other: DType) -> bool {
    dtype == DType::F32 && is_half(other)
}
