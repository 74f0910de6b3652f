//! Weight gradients that go straight into `f32`.
//!
//! Under mixed precision, autodiff makes a weight's gradient by a product in half precision, and much
//! later casts it to the weight's `f32`. Where the members can, that product's result is kept in `f32`
//! from the start, though its id is declared narrower. A cast then finds nothing to do. Any other op,
//! and a read, gets the value rounded as declared.

use burn_backend::DType;
use burn_ir::{BaseOperationIr, FloatOperationIr, OperationIr, TensorIr};
use burn_shard_kernels::MemberBackend;

use crate::{
    Placement,
    member::Members,
    tensor::{Content, MeshTensor},
};

/// The op with a result in `f32`, if it is a half-precision product that sums over a split batch.
pub(crate) fn gradient_product<B: MemberBackend>(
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
    tensor.dtype == DType::F32 && matches!(declared.dtype, DType::BF16 | DType::F16)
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
