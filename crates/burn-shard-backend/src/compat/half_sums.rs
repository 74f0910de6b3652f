//! Seen in Burn 0.22.1. It ends with the first version whose backends add these in `f32`.

use burn_backend::DType;
use burn_ir::{BaseOperationIr, ModuleOperationIr, NumericOperationIr, OperationIr};

use crate::{rules::is_convolution, wide::is_half};

/// Returns whether Burn's backends keep this op's sums in half precision, where 256 + 1 is 256.
pub(crate) fn adds_in_its_own_dtype(op: &OperationIr) -> bool {
    use ModuleOperationIr::*;
    let adds = matches!(
        op,
        OperationIr::BaseFloat(
            BaseOperationIr::SelectAssign(_)
                | BaseOperationIr::Scatter(_)
                | BaseOperationIr::ScatterNd(_)
        ) | OperationIr::NumericFloat(_, NumericOperationIr::CumSum(_))
            | OperationIr::Module(
                InterpolateBackward(_)
                    | AvgPool1dBackward(_)
                    | AvgPool2dBackward(_)
                    | AdaptiveAvgPool1dBackward(_)
                    | AdaptiveAvgPool2dBackward(_)
                    | AdaptiveAvgPool3dBackward(_)
                    | MaxPool1dWithIndicesBackward(_)
                    | MaxPool2dWithIndicesBackward(_)
            )
    );
    // Flex widens a convolution in `bf16` itself.
    let adds_in_f16 = matches!(
        op,
        OperationIr::Module(
            Conv1dWeightBackward(_)
                | Conv2dWeightBackward(_)
                | Conv3dWeightBackward(_)
                | ConvTranspose1dWeightBackward(_)
                | ConvTranspose2dWeightBackward(_)
                | ConvTranspose3dWeightBackward(_)
        )
    ) || is_weight_gradient_in_disguise(op);
    let gives = |dtype| op.outputs().any(|output| output.dtype == dtype);
    adds && gives(DType::BF16) || (adds || adds_in_f16) && gives(DType::F16)
}

/// Returns whether it is a convolution in half precision, or its gradient. CubeCL's direct kernels keep the
/// sums of all those in half precision.
pub(crate) fn is_half_convolution(op: &OperationIr) -> bool {
    matches!(op, OperationIr::Module(module) if is_convolution(module))
        && op.outputs().any(|output| is_half(output.dtype))
}

/// Fusion sends a transposed convolution's weight gradient as a convolution whose kernel is a whole input.
fn is_weight_gradient_in_disguise(op: &OperationIr) -> bool {
    /// Few layers have a kernel of more positions, and widening theirs does no harm.
    const LARGEST_KERNEL: usize = 256;

    use ModuleOperationIr::{Conv1d, Conv2d, Conv3d};
    let kernel = match op {
        OperationIr::Module(Conv1d(conv)) => &conv.weight,
        OperationIr::Module(Conv2d(conv)) => &conv.weight,
        OperationIr::Module(Conv3d(conv)) => &conv.weight,
        _ => return false,
    };
    kernel.shape[2..].iter().product::<usize>() > LARGEST_KERNEL
}
