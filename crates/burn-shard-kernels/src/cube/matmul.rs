//! Matrix products that keep the precision of their operands: cuBLAS's, or else CubeCL's.

use burn_backend::{DType, Shape, TensorMetadata, ops::FloatTensorOps};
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

#[cfg(feature = "cuda")]
use super::cuda::cublas;
use super::{
    has_kernel,
    launch::{element, empty},
};
use crate::floats::cast;

/// The product in `dtype`, which is the operands' or `f32`.
pub(crate) fn matmul(lhs: CubeTensor, rhs: CubeTensor, dtype: DType) -> CubeTensor {
    #[cfg(feature = "cuda")]
    if cublas::takes(&lhs, &rhs) {
        return cublas::product(lhs, rhs, dtype);
    }
    cast::<CubeBackend>(cubecl_matmul(lhs, rhs), dtype)
}

/// `sum + lhs × rhs`. The sum has the operands' dtype, or `f32`.
pub(crate) fn add_product([sum, lhs, rhs]: [CubeTensor; 3]) -> CubeTensor {
    #[cfg(feature = "cuda")]
    if cublas::takes(&lhs, &rhs) {
        let sum = super::launch::writable(burn_cubecl::kernel::into_contiguous(sum));
        cublas::multiply(lhs, rhs, &sum, cublas::Output::Add);
        return sum;
    }
    let product = matmul(lhs, rhs, sum.dtype);
    CubeBackend::float_add(sum, product)
}

/// Returns each of `parts` times `rhs`, one below the other, which makes `rows` rows.
pub(crate) fn stacked_matmuls(
    parts: impl Iterator<Item = CubeTensor>,
    rhs: &CubeTensor,
    rows: usize,
) -> CubeTensor {
    let columns = rhs.shape()[1];
    let mut out = empty(rhs, Shape::new([rows, columns]), rhs.dtype);
    let mut first = 0;
    for lhs in parts {
        let block = first..first + lhs.shape()[0];
        first = block.end;
        #[cfg(feature = "cuda")]
        if cublas::takes(&lhs, rhs) {
            // Burn's `slice` would copy the rows, unless they start at a multiple of 512 bytes.
            let mut view = out.clone();
            view.handle = view
                .handle
                .offset_start((block.start * columns * rhs.dtype.size()) as u64);
            view.meta.shape_mut()[0] = block.len();
            cublas::multiply(lhs, rhs.clone(), &view, cublas::Output::Replace);
            continue;
        }
        let product = cubecl_matmul(lhs, rhs.clone());
        out = CubeBackend::float_slice_assign(out, &[block.into(), (0..columns).into()], product);
    }
    out
}

/// Where tensor cores have TF32, Burn's product rounds `f32` operands to its 11 bits. This one then
/// does without them.
fn cubecl_matmul(lhs: CubeTensor, rhs: CubeTensor) -> CubeTensor {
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
    let strategy = Strategy::SimpleUnit(Default::default()).into();
    let binding = out.clone().binding();
    launch_ref(&strategy, &out.client, lhs, rhs, binding, &mut dtypes)
        .expect("this strategy asks nothing of the device");
    out
}
