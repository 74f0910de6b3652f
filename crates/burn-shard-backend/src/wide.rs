//! Sums of many half-precision terms, which are added in `f32`.
//!
//! Under mixed precision, autodiff makes a weight's gradient by a product in half precision, and much
//! later casts it to the weight's `f32`. Where the members can, that product's result is kept in `f32`
//! from the start, though its id is declared narrower, and so is an embedding's gradient. A cast then finds nothing to do. Any other op,
//! and a read, gets the value rounded as declared.

use burn_backend::DType;
use burn_ir::{
    BaseOperationIr, FloatOperationIr, IrVisitorMut, ModuleOperationIr, NumericOperationIr,
    OperationIr, TensorIr,
};
use burn_shard_kernels::MemberBackend;

use crate::{
    Placement,
    member::Members,
    tensor::{Content, MeshTensor},
};

/// Whether the op is in half precision, and Burn's backends would round each of its partial sums.
/// In `bf16`, adding 1 to 256 changes nothing. Their reductions and products keep sums in `f32`.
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
    );
    let gives = |dtype| op.outputs().any(|output| output.dtype == dtype);
    adds && gives(DType::BF16) || (adds || adds_in_f16) && gives(DType::F16)
}

/// The op with `f32` in the place of half precision.
pub(crate) fn in_f32(op: &OperationIr) -> OperationIr {
    struct Widen;
    impl IrVisitorMut for Widen {
        fn visit_tensor_mut(&mut self, tensor: &mut TensorIr) {
            if is_half(tensor.dtype) {
                tensor.dtype = DType::F32;
            }
        }
    }
    let mut op = op.clone();
    op.visit_mut(&mut Widen);
    op
}

fn is_half(dtype: DType) -> bool {
    matches!(dtype, DType::BF16 | DType::F16)
}

/// The op with a result in `f32`, if it makes a weight's gradient in half precision.
pub(crate) fn gradient<B: MemberBackend>(
    op: &OperationIr,
    inputs: &[MeshTensor<B>],
    members: &Members<B>,
) -> Option<OperationIr> {
    match op {
        OperationIr::Module(ModuleOperationIr::EmbeddingBackward(sum))
            if is_half(sum.out.dtype) =>
        {
            let mut sum = sum.clone();
            sum.out.dtype = DType::F32;
            Some(OperationIr::Module(ModuleOperationIr::EmbeddingBackward(
                sum,
            )))
        }
        _ => gradient_product(op, inputs, members),
    }
}

/// A product counts as one if it sums over a split batch.
fn gradient_product<B: MemberBackend>(
    op: &OperationIr,
    inputs: &[MeshTensor<B>],
    members: &Members<B>,
) -> Option<OperationIr> {
    let OperationIr::Float(dtype @ (DType::BF16 | DType::F16), FloatOperationIr::Matmul(product)) =
        op
    else {
        return None;
    };
    let is_gradient = product.out.shape.num_dims() == 2
        && Placement::is_matrix(&product.out.shape)
        && split_dim(&inputs[0]) == Some(1)
        && split_dim(&inputs[1]) == Some(0);
    let mut members = members.all().iter();
    if !is_gradient || !members.all(|member| B::has_wide_matmul(&member.device, *dtype)) {
        return None;
    }
    let mut product = product.clone();
    product.out.dtype = DType::F32;
    Some(OperationIr::Float(
        *dtype,
        FloatOperationIr::Matmul(product),
    ))
}

fn split_dim<B: MemberBackend>(tensor: &MeshTensor<B>) -> Option<usize> {
    match &tensor.placement {
        Placement::Split(slices) => Some(slices.dim()),
        _ => None,
    }
}

pub(crate) fn is_wider<B: MemberBackend>(tensor: &MeshTensor<B>, declared: &TensorIr) -> bool {
    tensor.dtype == DType::F32 && is_half(declared.dtype)
}

/// Gives the inputs the dtypes that the op declares, unless it casts them to `f32`.
pub(crate) fn round_inputs<B: MemberBackend>(
    op: &OperationIr,
    inputs: &mut [MeshTensor<B>],
    members: &Members<B>,
) {
    if let OperationIr::BaseFloat(BaseOperationIr::Cast(cast)) = op
        && cast.out.dtype == DType::F32
    {
        return;
    }
    for (input, ir) in inputs.iter_mut().zip(op.inputs()) {
        if is_wider(input, ir)
            && let Content::Shards(shards) = &mut input.content
        {
            for (shard, member) in shards.iter_mut().zip(members.all()) {
                *shard = shard.take().map(|shard| member.cast(shard, ir.dtype));
            }
            input.dtype = ir.dtype;
        }
    }
}
