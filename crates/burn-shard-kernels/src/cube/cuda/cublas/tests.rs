//! cuBLAS's products against Flex's in `f64`.

use burn_backend::{DType, Slice, TensorMetadata, ops::FloatTensorOps};
use burn_cubecl::{CubeBackend, CubeDevice, tensor::CubeTensor};
use burn_flex::FlexTensor;

use super::{MatrixLayout, Output, multiply, product, takes};
use crate::cube::cuda::guard::{self, Host};

/// The same values on the device and on the host.
type Operand = (CubeTensor, FlexTensor);

fn operand(shape: &[usize], dtype: DType, seed: u32) -> Operand {
    let device: CubeDevice = cubecl::cuda::CudaDevice::default().into();
    guard::input(&device, shape, dtype, seed)
}

fn swapped((tensor, host): Operand, first: usize, second: usize) -> Operand {
    (
        CubeBackend::float_swap_dims(tensor, first, second),
        Host::float_swap_dims(host, first, second),
    )
}

/// By row, by column, and the first columns of a wider matrix.
fn layouts([rows, columns]: [usize; 2], dtype: DType, seed: u32) -> [Operand; 3] {
    let (wider, host) = operand(&[rows, columns + 3], dtype, seed);
    let part: [Slice; 2] = [(0..rows).into(), (0..columns).into()];
    [
        operand(&[rows, columns], dtype, seed),
        swapped(operand(&[columns, rows], dtype, seed), 0, 1),
        (
            CubeBackend::float_slice(wider, &part),
            Host::float_slice(host, &part),
        ),
    ]
}

#[track_caller]
fn compare(lhs: &Operand, rhs: &Operand, dtype: DType) {
    assert!(takes(&lhs.0, &rhs.0));
    let want = Host::float_matmul(lhs.1.clone(), rhs.1.clone());
    let got = product(lhs.0.clone(), rhs.0.clone(), dtype);
    assert_eq!((got.shape(), got.dtype), (want.shape(), dtype));
    assert_eq!(
        guard::compare(got, want),
        Ok(()),
        "{:?} × {:?}",
        lhs.0.meta,
        rhs.0.meta
    );
}

#[test]
fn matrices_of_any_layout_are_multiplied_where_they_are() {
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        for [rows, inner, columns] in [[1, 1, 1], [1, 9, 5], [5, 1, 7], [7, 9, 1], [37, 130, 65]] {
            for lhs in layouts([rows, inner], dtype, 0) {
                for rhs in layouts([inner, columns], dtype, 1) {
                    assert!(
                        MatrixLayout::of(&lhs.0)
                            .and(MatrixLayout::of(&rhs.0))
                            .is_some()
                    );
                    compare(&lhs, &rhs, dtype);
                    compare(&lhs, &rhs, DType::F32);
                }
            }
        }
    }
}

#[test]
fn batches_may_be_broadcast_and_permuted() {
    let new = |shape: [usize; 4], seed| operand(&shape, DType::F32, seed);
    // The last has too many loops for a call each.
    for (lhs, rhs) in [
        ([2, 3], [2, 3]),
        ([2, 3], [1, 1]),
        ([2, 1], [1, 3]),
        ([1, 3], [2, 3]),
        ([66, 1], [1, 67]),
    ] {
        let rhs = new([rhs[0], rhs[1], 5, 7], 1);
        compare(&new([lhs[0], lhs[1], 4, 5], 0), &rhs, DType::F32);
        compare(
            &swapped(new([lhs[0], 4, lhs[1], 5], 0), 1, 2),
            &rhs,
            DType::F32,
        );
        // Neither its rows nor its columns are contiguous.
        compare(
            &swapped(new([5, lhs[1], 4, lhs[0]], 0), 0, 3),
            &rhs,
            DType::F32,
        );
    }
}

#[test]
fn half_precision_products_add_up_in_f32() {
    let lhs = operand(&[9, 33], DType::BF16, 0);
    let rhs = operand(&[33, 5], DType::BF16, 1);
    let sum = product(lhs.0.clone(), rhs.0.clone(), DType::F32);
    for _ in 0..20 {
        multiply(lhs.0.clone(), rhs.0.clone(), &sum, Output::Add);
    }
    let want = Host::float_mul_scalar(Host::float_matmul(lhs.1, rhs.1), 21.0.into());
    assert_eq!(guard::compare(sum, want), Ok(()));
}
