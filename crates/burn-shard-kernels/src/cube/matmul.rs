//! Matrix products that keep the precision of their operands.

use burn_backend::{DType, ops::FloatTensorOps};
use burn_cubecl::{CubeBackend, kernel::matmul::init_matmul_output, tensor::CubeTensor};
use cubecl::ir::{ElemType, FloatKind};
use cubek::{
    matmul::{
        definition::{MatmulElems, MatmulGlobalElems},
        launch::launch_ref,
        multi_level::Strategy,
    },
    std::InputBinding,
};

use super::{has_kernel, launch::element};

/// Where tensor cores have TF32, Burn's product rounds `f32` operands to its 11 bits. This one then
/// does without them.
pub(super) fn matmul(lhs: CubeTensor, rhs: CubeTensor) -> CubeTensor {
    let properties = lhs.client.properties();
    let has_tf32 = properties.supports_type(ElemType::Float(FloatKind::TF32));
    let is_f32 = |operand: &CubeTensor| operand.dtype == DType::F32 && has_kernel(operand);
    if !(has_tf32 && is_f32(&lhs) && is_f32(&rhs)) {
        return CubeBackend::float_matmul(lhs, rhs);
    }
    let out = init_matmul_output(&lhs, &rhs, DType::F32);
    let f32 = element(&out);
    let mut dtypes = MatmulElems::from_globals(&MatmulGlobalElems {
        lhs: f32,
        rhs: f32,
        out: f32,
    });
    let [lhs, rhs] = [lhs, rhs].map(|operand| InputBinding::new(operand.binding(), f32));
    let (strategy, binding) = (
        Strategy::SimpleUnit(Default::default()),
        out.clone().binding(),
    );
    launch_ref(
        &strategy.into(),
        &out.client,
        lhs,
        rhs,
        binding,
        &mut dtypes,
    )
    .expect("this strategy asks nothing of the device");
    out
}
