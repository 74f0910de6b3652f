//! What a mesh needs of every backend beside the kernels.

use burn_backend::{DType, FloatDType, TensorData, TensorMetadata};
use burn_ir::HandleKind;

use super::{buffer, on_every_backend, tensor, values, wave};
use crate::MemberBackend;

on_every_backend!(
    shards_are_added_in_f32,
    a_product_keeps_every_bit_of_f32,
    a_sum_is_added_up_in_f32,
    an_embedding_gradient_is_added_up_in_f32,
    a_sum_of_one_matrix_is_that_matrix,
    a_copy_of_a_slice_holds_only_the_slice,
    a_new_tensor_is_no_larger_than_was_reckoned
);

fn shards_are_added_in_f32<B: MemberBackend>(device: &B::Device) {
    let shard = |value: f32| {
        let data = TensorData::new(vec![value; 12], [3, 4]);
        B::float_from_data(data.convert_dtype(DType::F16), device)
    };
    // In `f16`, 2048 + 1 is 2048.
    let sum = B::sum_shards([2048.0, 1.0, 1.0, 1.0, 1.0].map(shard).into());
    assert_eq!(sum.dtype(), DType::F16);
    assert_eq!(values::<B>(sum), vec![2052.0; 12]);
}

fn a_product_keeps_every_bit_of_f32<B: MemberBackend>(device: &B::Device) {
    let ones = (0..64 * 64).map(|at| f32::from(at / 64 == at % 64));
    let identity = B::float_from_data(TensorData::new(ones.collect(), [64, 64]), device);
    let product = B::member_matmul(tensor::<B>([64, 64], 0, device), identity, DType::F32);
    assert_eq!(values::<B>(product), wave(64 * 64, 0));
}

fn a_sum_is_added_up_in_f32<B: MemberBackend>(device: &B::Device) {
    for dtype in [DType::F32, DType::F16] {
        for shape in [[1, 1], [7, 13], [263, 301]] {
            let data = TensorData::new(vec![0.25f32; shape[0] * shape[1]], shape);
            let quarters = B::float_from_data(data.convert_dtype(dtype), device);
            let sum = B::member_sum(B::float_transpose(quarters));
            assert_eq!((sum.dtype(), sum.shape()), (dtype, [1].into()));
            let want = TensorData::from([0.25 * (shape[0] * shape[1]) as f32]).convert_dtype(dtype);
            assert_eq!(values::<B>(sum), want.iter().collect::<Vec<f32>>());
        }
    }
}

fn an_embedding_gradient_is_added_up_in_f32<B: MemberBackend>(device: &B::Device) {
    for [rows, width] in [[1, 1], [5, 7], [300, 24]] {
        // One id is so frequent that its sum would stop growing in `f16`.
        let id = |token: usize| match token % 5 {
            0 => token * 37 % rows,
            _ => rows - 1,
        };
        let ids: Vec<_> = (0..3 * 1001).map(id).collect();
        let terms: Vec<_> = (0..ids.len() * width)
            .map(|at| (1 + at % 3) as f32)
            .collect();
        let mut want = vec![0.0; rows * width];
        for (at, term) in terms.iter().enumerate() {
            want[ids[at / width] * width + at % width] += term;
        }
        let ids = ids.into_iter().map(|id| id as i32).collect();
        let ids = B::int_from_data(TensorData::new(ids, [3, 1001]), device);
        let terms = TensorData::new(terms, [3, 1001, width]).convert_dtype(DType::F16);
        let got = B::embedding_gradient(rows, B::float_from_data(terms, device), ids);
        assert_eq!(got.dtype(), DType::F32);
        assert_eq!(got.shape(), [rows, width].into());
        assert_eq!(values::<B>(got), want);
    }
}

fn a_sum_of_one_matrix_is_that_matrix<B: MemberBackend>(device: &B::Device) {
    let batch = B::float_reshape(tensor::<B>([28, 35], 0, device), [1, 28, 35].into());
    let HandleKind::Float(batch) = B::repair(HandleKind::Float(batch)) else {
        panic!("a repair keeps the kind");
    };
    assert_eq!(values::<B>(B::float_sum_dim(batch, 0)), wave(28 * 35, 0));
}

fn a_copy_of_a_slice_holds_only_the_slice<B: MemberBackend>(device: &B::Device) {
    let slice = B::float_slice(tensor::<B>([256, 64], 0, device), &[(64..128).into()]);
    let HandleKind::Float(copy) = B::copy(HandleKind::Float(slice)) else {
        panic!("a copy keeps its kind");
    };
    assert_eq!(buffer::<B>(&copy).bytes, 64 * 64 * 4);
    assert_eq!(values::<B>(copy), wave(256 * 64, 0)[64 * 64..128 * 64]);
}

fn a_new_tensor_is_no_larger_than_was_reckoned<B: MemberBackend>(device: &B::Device) {
    for shape in [[1, 1], [300, 1], [7, 3], [5, 33], [9, 129], [4, 256]] {
        let tensor = B::float_empty(shape.into(), device, FloatDType::F32);
        let reckoned = B::allocated_bytes(&shape, DType::F32);
        assert!(buffer::<B>(&tensor).bytes <= reckoned, "{shape:?}");
    }
}
