//! Every kernel against its plain-tensor version on Flex, and that against the definition.

use burn_backend::{
    DType, FloatDType, TensorData, TensorMetadata, ops::FloatTensorOps, tensor::FloatTensor,
};
use burn_flex::{Flex, FlexDevice};
use burn_ir::HandleKind;
use burn_std::future::block_on;

use crate::{AdamWStep, Buffer, Kernel, MemberBackend, reference};

const STEP: AdamWStep = AdamWStep {
    lr: 0.01,
    beta_1: 0.9,
    beta_2: 0.999,
    epsilon: 1e-8,
    weight_decay: 0.3,
    grad_scale: 0.7,
    time: 3,
};

/// Less than a vector, odd, a multiple of every vector size, and several chunks with a rest.
const SHAPES: [[usize; 2]; 4] = [[1, 1], [7, 13], [32, 16], [263, 301]];

fn wave(len: usize, phase: usize) -> Vec<f32> {
    let at = |i: usize| (i as f32 * 0.37 + phase as f32 * 1.3).sin();
    (0..len).map(at).collect()
}

fn tensor<B: MemberBackend>(shape: [usize; 2], phase: usize, on: &B::Device) -> FloatTensor<B> {
    B::float_from_data(TensorData::new(wave(shape[0] * shape[1], phase), shape), on)
}

fn values<B: MemberBackend>(tensor: FloatTensor<B>) -> Vec<f32> {
    let data = block_on(B::float_into_data(tensor)).unwrap();
    data.iter().collect()
}

fn buffer<B: MemberBackend>(tensor: &FloatTensor<B>) -> Buffer {
    B::buffer(&HandleKind::Float(tensor.clone()))
}

#[track_caller]
fn assert_close(got: &[f32], want: &[f32], tolerance: f32) {
    assert_eq!(got.len(), want.len());
    for (index, (got, want)) in got.iter().zip(want).enumerate() {
        let limit = tolerance * want.abs().max(1.0);
        assert!((got - want).abs() <= limit, "[{index}]: {got} != {want}");
    }
}

fn adamw_inputs<B: MemberBackend>(shape: [usize; 2], on: &B::Device) -> [FloatTensor<B>; 4] {
    [
        tensor::<B>(shape, 0, on),
        B::float_transpose(tensor::<B>([shape[1], shape[0]], 1, on)),
        tensor::<B>(shape, 2, on),
        B::float_add_scalar(tensor::<B>(shape, 3, on), 1.01.into()),
    ]
}

fn adamw_matches_the_reference<B: MemberBackend>(device: &B::Device) {
    for shape in SHAPES {
        let got = B::adamw(&STEP, adamw_inputs::<B>(shape, device));
        let want = reference::adamw::<Flex>(&STEP, adamw_inputs::<Flex>(shape, &FlexDevice));
        for (got, want) in got.into_iter().zip(want) {
            assert_close(&values::<B>(got), &values::<Flex>(want), 1e-6);
        }
    }
}

fn adamw_works_in_place<B: MemberBackend>(device: &B::Device) {
    let inputs = adamw_inputs::<B>([32, 16], device);
    let before = [0, 2, 3].map(|i| buffer::<B>(&inputs[i]));
    let outputs = B::adamw(&STEP, inputs);
    assert_eq!(outputs.each_ref().map(buffer::<B>), before);
}

fn adamw_leaves_a_clone_alone<B: MemberBackend>(device: &B::Device) {
    let inputs = adamw_inputs::<B>([32, 16], device);
    let clone = inputs[0].clone();
    let [weight, ..] = B::adamw(&STEP, inputs);
    assert_ne!(values::<B>(weight), wave(512, 0));
    assert_eq!(values::<B>(clone), wave(512, 0));
}

fn sum_squares_matches_the_reference<B: MemberBackend>(device: &B::Device) {
    for shape in SHAPES {
        let got = B::sum_squares(B::float_transpose(tensor::<B>(shape, 1, device)));
        let want = reference::sum_squares::<Flex>(tensor::<Flex>(shape, 1, &FlexDevice));
        assert_close(&values::<B>(got), &values::<Flex>(want), 1e-5);
    }
}

fn sum_squares_keeps_a_non_finite_value<B: MemberBackend>(device: &B::Device) {
    for bad in [f32::NAN, f32::NEG_INFINITY] {
        let mut data = wave(1000, 0);
        data[777] = bad;
        let sum = B::sum_squares(B::float_from_data(TensorData::new(data, [1000]), device));
        assert!(!values::<B>(sum)[0].is_finite());
    }
}

fn a_copy_of_a_slice_holds_only_the_slice<B: MemberBackend>(device: &B::Device) {
    let slice = B::float_slice(tensor::<B>([256, 64], 0, device), &[(64..128).into()]);
    let HandleKind::Float(copy) = B::copy(HandleKind::Float(slice)) else {
        panic!("a copy keeps its kind");
    };
    assert_eq!(buffer::<B>(&copy).bytes, 64 * 64 * 4);
    assert_eq!(values::<B>(copy), wave(256 * 64, 0)[64 * 64..128 * 64]);
}

macro_rules! on_backend {
    ($module:ident, $backend:ty, $device:expr) => {
        on_backend!($module, $backend, $device; adamw_matches_the_reference, adamw_works_in_place,
            adamw_leaves_a_clone_alone, sum_squares_matches_the_reference,
            sum_squares_keeps_a_non_finite_value, a_copy_of_a_slice_holds_only_the_slice);
    };
    ($module:ident, $backend:ty, $device:expr; $($test:ident),*) => {
        mod $module {
            $(#[test]
            fn $test() {
                super::$test::<$backend>(&$device);
            })*
        }
    };
}

on_backend!(flex, burn_flex::Flex, burn_flex::FlexDevice);
#[cfg(feature = "wgpu")]
on_backend!(
    wgpu,
    burn_cubecl::CubeBackend,
    cubecl::wgpu::WgpuDevice::default().into()
);
#[cfg(feature = "cuda")]
on_backend!(
    cuda,
    burn_cubecl::CubeBackend,
    cubecl::cuda::CudaDevice::default().into()
);

#[test]
fn the_reference_adamw_follows_the_definition() {
    let inputs = adamw_inputs::<Flex>([7, 13], &FlexDevice);
    let [w, g, m, v] = inputs.clone().map(values::<Flex>);
    let want = (0..w.len()).map(|i| {
        let g = f64::from(g[i]) * 0.7;
        let m = (0.9 * f64::from(m[i]) + 0.1 * g) / (1.0 - 0.9f64.powi(3));
        let v = (0.999 * f64::from(v[i]) + 0.001 * g * g) / (1.0 - 0.999f64.powi(3));
        let w = f64::from(w[i]);
        (w - 0.01 * (m / (v.sqrt() + 1e-8) + 0.3 * w)) as f32
    });
    let [got, ..] = reference::adamw::<Flex>(&STEP, inputs);
    assert_close(&values::<Flex>(got), &want.collect::<Vec<_>>(), 1e-6);
}

#[test]
fn a_half_precision_weight_keeps_f32_moments() {
    let [weight, grad, moment_1, moment_2] = adamw_inputs::<Flex>([7, 13], &FlexDevice);
    let [weight, grad] = [weight, grad].map(|t| Flex::float_cast(t, FloatDType::BF16));
    let outputs = Kernel::AdamW(STEP).run::<Flex>(vec![weight, grad, moment_1, moment_2]);
    let dtypes: Vec<_> = outputs.iter().map(TensorMetadata::dtype).collect();
    assert_eq!(dtypes, [DType::BF16, DType::F32, DType::F32]);
}

/// Row-major, transposed, a slice of a wider matrix, and flipped.
fn layouts(shape: [usize; 2], phase: usize) -> [FloatTensor<Flex>; 4] {
    let [rows, columns] = shape;
    let new = |shape| tensor::<Flex>(shape, phase, &FlexDevice);
    [
        new(shape),
        new([columns, rows]).transpose(0, 1),
        new([rows + 1, columns + 3])
            .narrow(0, 1, rows)
            .narrow(1, 2, columns),
        Flex::float_flip(new(shape), &[0, 1]),
    ]
}

#[test]
fn the_tiled_matmul_matches_flex() {
    for [rows, inner, columns] in [[1, 1, 1], [5, 33, 7], [1027, 9, 1601]] {
        let pairs = layouts([rows, inner], 0)
            .into_iter()
            .zip(layouts([inner, columns], 1).into_iter().rev());
        for (lhs, rhs) in pairs {
            let want = Flex::float_matmul(lhs.to_contiguous(), rhs.to_contiguous());
            let got = Flex::member_matmul(lhs, rhs);
            assert_close(&values::<Flex>(got), &values::<Flex>(want), 1e-5);
        }
    }
}

#[test]
fn shards_of_any_layout_add_up_and_join() {
    for shape in SHAPES {
        let mixed = layouts(shape, 0).to_vec();
        let transposed = (0..3).map(|phase| layouts(shape, phase)[1].clone());
        for shards in [mixed, transposed.collect()] {
            let want = reference::sum_shards::<Flex>(shards.clone());
            let got = Flex::sum_shards(shards.clone());
            assert_eq!(values::<Flex>(got), values::<Flex>(want));
            for dim in 0..2 {
                let want = Flex::float_cat(shards.clone(), dim);
                let got = Flex::join_shards(shards.clone(), dim);
                assert_eq!(got.shape(), want.shape());
                assert_eq!(values::<Flex>(got), values::<Flex>(want));
            }
        }
    }
}
