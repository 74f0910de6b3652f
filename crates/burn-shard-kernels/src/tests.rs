//! Every kernel against its plain-tensor version on Flex, and that against the definition.

use burn_backend::{
    DType, FloatDType, TensorData, TensorMetadata, ops::FloatTensorOps, tensor::FloatTensor,
};
use burn_flex::{Flex, FlexDevice};
use burn_ir::HandleKind;
use burn_shard_format::nf4;
use burn_std::future::block_on;

use crate::{
    AdamWStep, Buffer, Causal, Gradient, Kernel, Kernels, MemberBackend, Nf4Product, Noise,
    reference,
};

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

fn words<B: MemberBackend>(weight: &[f32], on: &B::Device) -> FloatTensor<B> {
    let (bytes, shape) = (nf4::quantize(weight), nf4::packed_shape(weight.len()));
    B::float_from_data(TensorData::from_bytes_vec(bytes, shape, DType::F32), on)
}

/// Calls of every kernel, with sizes below a vector, odd, and over several blocks.
pub(crate) fn calls<B: MemberBackend>(
    on: &B::Device,
    dtype: DType,
) -> Vec<(Kernel, Vec<FloatTensor<B>>)> {
    let from = |values: Vec<f32>, shape: &[usize], dtype| {
        B::float_from_data(
            TensorData::new(values, shape.to_vec()).convert_dtype(dtype),
            on,
        )
    };
    let new = |shape: &[usize], phase| from(wave(shape.iter().product(), phase), shape, dtype);
    let wide =
        |shape: &[usize], phase| from(wave(shape.iter().product(), phase), shape, DType::F32);
    let mut calls = Vec::new();

    for shape in SHAPES {
        let (x, weight) = (|phase| new(&shape, phase), || new(&shape[1..], 5));
        let transposed = || B::float_transpose(new(&[shape[1], shape[0]], 1));
        let noise = Kernel::AddNoise(Noise::new(0x1234_5678_9abc_def0, 0.3, 0.9));
        let whole = [shape[0], shape[1] + 5];
        calls.extend([
            (Kernel::AdamW(STEP), adamw_inputs::<B>(shape, on).into()),
            (Kernel::SumSquares, vec![transposed()]),
            (
                Kernel::Perturb {
                    scale: 0.3,
                    floor: None,
                },
                vec![x(0), transposed()],
            ),
            (
                Kernel::Perturb {
                    scale: -2.0,
                    floor: Some(0.01),
                },
                vec![x(0), x(1)],
            ),
            (noise, vec![x(0)]),
            (noise.within(0, &whole, 1, 2..2 + shape[1]), vec![x(0)]),
            (
                Kernel::RmsNorm { epsilon: 0.01 },
                vec![transposed(), weight()],
            ),
            (
                Kernel::RmsNormBackward {
                    epsilon: 0.01,
                    frozen: false,
                },
                vec![x(0), weight(), transposed()],
            ),
            (
                Kernel::RmsNormBackward {
                    epsilon: 0.01,
                    frozen: true,
                },
                vec![x(0), weight(), x(1)],
            ),
            (
                Kernel::AddProduct,
                vec![
                    transposed(),
                    new(&[shape[0], 3], 2),
                    B::float_transpose(new(&[shape[1], 3], 3)),
                ],
            ),
            (
                Kernel::SwiGlu,
                vec![B::float_mul_scalar(x(0), 16.0.into()), transposed()],
            ),
            (
                Kernel::SwiGluBackward,
                vec![B::float_mul_scalar(x(0), 4.0.into()), x(1), x(2)],
            ),
        ]);
    }
    for [rows, queries, keys, heads, groups, width] in [
        [1, 1, 1, 1, 1, 2],
        [2, 37, 37, 6, 2, 8],
        [3, 5, 24, 3, 1, 6],
    ] {
        let (q, k) = (
            |p| new(&[rows, queries, heads, width], p),
            |p| new(&[rows, keys, groups, width], p),
        );
        let table = |phase| wide(&[queries, width / 2], phase);
        // The last keys of the third case are later than every query.
        let causal = Causal {
            scale: 0.7,
            offset: (keys - queries) / 2,
            reach: None,
        };
        // Runs of 7 or 8 tokens.
        let start = |at: usize| {
            let (position, len) = (causal.offset + at % queries, 7 + at / queries % 2);
            (position / len * len) as f32
        };
        let starts = (0..rows * queries).map(start).collect();
        let starts = from(starts, &[rows, queries], DType::F32);
        let packed = Causal {
            reach: Some(8),
            ..causal
        };
        let in_window =
            (0..rows * queries).map(|at| (causal.offset + at % queries).saturating_sub(7) as f32);
        let in_window = from(in_window.collect(), &[rows, queries], DType::F32);
        calls.extend([
            (
                Kernel::Rotary { inverse: false },
                vec![q(0), table(1), table(2)],
            ),
            (
                Kernel::Rotary { inverse: true },
                vec![q(0), table(1), table(2)],
            ),
        ]);
        for (causal, starts) in [
            (causal, vec![]),
            (packed, vec![starts]),
            (packed, vec![in_window]),
        ] {
            let qkv = vec![q(0), k(1), k(2)];
            let inputs = [qkv.clone(), starts.clone()].concat();
            let saved = B::run_kernel(&Kernel::Attention(causal), inputs.clone());
            let backward = [qkv, saved, vec![q(3)], starts].concat();
            calls.push((Kernel::Attention(causal), inputs));
            calls.push((Kernel::AttentionBackward(causal), backward));
        }
    }
    for shape in [[1, 1], [7, 13], [16, 40]] {
        for transposed in [false, true] {
            let x = new(&[5, shape[usize::from(transposed)]], 0);
            let inputs = vec![x, words::<B>(&wave(shape[0] * shape[1], 1), on)];
            calls.push((Kernel::Nf4Product(Nf4Product { shape, transposed }), inputs));
        }
    }
    for [rows, classes, width] in [[1, 1, 1], [37, 263, 5], [8, 64, 4]] {
        // Some targets belong to the classes before these, and some to those after.
        let targets = (0..rows)
            .map(|row| (row * 53 % (classes + 20)) as f32)
            .collect();
        let inputs = vec![
            new(&[rows, width], 0),
            new(&[classes, width], 1),
            from(targets, &[rows], DType::F32),
        ];
        calls.push((Kernel::CrossEntropy { first_class: 9 }, inputs.clone()));
        for (hidden, weight) in [(true, true), (true, false), (false, true)] {
            let total = B::float_add_scalar(wide(&[rows], 2), 6.0.into());
            let inputs = [inputs.clone(), vec![total, wide(&[rows], 3)]].concat();
            let wanted = Gradient { hidden, weight };
            calls.push((
                Kernel::CrossEntropyBackward {
                    first_class: 9,
                    wanted,
                },
                inputs,
            ));
        }
    }
    calls
}

/// The reference runs on Flex in `f64`, from the same rounded inputs.
fn match_the_reference<B: MemberBackend>(device: &B::Device, dtype: DType, tolerance: f32) {
    for (kernel, inputs) in calls::<B>(device, dtype) {
        let described: Vec<_> = inputs.iter().map(|x| (x.shape(), x.dtype())).collect();
        let exact = inputs.iter().enumerate().map(|(index, x)| {
            let mut data = block_on(B::float_into_data(x.clone())).unwrap();
            if !matches!((kernel, index), (Kernel::Nf4Product(_), 1)) {
                data = data.convert_dtype(DType::F64);
            }
            Flex::float_from_data(data, &FlexDevice)
        });
        let want = reference::run::<Flex>(&kernel, exact.collect());
        let got = B::run_kernel(&kernel, inputs);

        println!("{kernel:?} of {described:?}");
        let declared: Vec<_> = got.iter().map(|x| (x.shape(), x.dtype())).collect();
        assert_eq!(declared, kernel.outputs(&described));
        for (got, want) in got.into_iter().zip(want) {
            assert_close(&values::<B>(got), &values::<Flex>(want), tolerance);
        }
    }
}

fn every_kernel_matches_the_reference<B: MemberBackend>(device: &B::Device) {
    match_the_reference::<B>(device, DType::F32, 2e-5);
}

fn every_kernel_matches_in_half_precision<B: MemberBackend>(device: &B::Device) {
    // Eight units in the last place: a GPU rounds between the products of attention.
    for (dtype, unit) in [(DType::F16, 1.0 / 1024.0), (DType::BF16, 1.0 / 128.0)] {
        if B::supports_dtype(device, dtype) {
            match_the_reference::<B>(device, dtype, 8.0 * unit);
        }
    }
}

/// The lowest and the highest level make words that would be subnormal numbers or NaNs.
fn four_bit_weights_keep_their_bits_through_a_gather<B: MemberBackend>(device: &B::Device) {
    let level = |at: usize| {
        nf4::LEVELS[[usize::from(at.is_multiple_of(8)), 15 - at % 8 / 7, at % 16][at / 64 % 3]]
    };
    let weight: Vec<_> = (0..12 * 32)
        .map(|at| level(at) * (1 + at / 64) as f32)
        .collect();
    let shards = weight.chunks(4 * 64).map(|part| words::<B>(part, device));
    let identity: Vec<f32> = (0..12 * 12)
        .map(|at| u8::from(at % 13 == 0).into())
        .collect();
    let identity = B::float_from_data(TensorData::new(identity, [12, 12]), device);
    let product = Nf4Product {
        shape: [12, 32],
        transposed: false,
    };
    let inputs = vec![identity, B::join_shards(shards.collect(), 0)];
    let want: Vec<_> = nf4::expand(&nf4::quantize(&weight), weight.len());
    assert_eq!(
        values::<B>(B::run_kernel(&Kernel::Nf4Product(product), inputs).remove(0)),
        want
    );
}

fn a_narrow_output_layer_gives_the_bits_of_a_widened_one<B: MemberBackend>(device: &B::Device) {
    let halves = [DType::F16, DType::BF16].into_iter();
    for half in halves.filter(|half| B::supports_dtype(device, *half)) {
        for (kernel, mut inputs) in calls::<B>(device, DType::F32) {
            let is_frozen =
                matches!(kernel, Kernel::CrossEntropyBackward { wanted, .. } if !wanted.weight);
            if is_frozen || matches!(kernel, Kernel::CrossEntropy { .. }) {
                let results = [half, DType::F32].map(|dtype| {
                    inputs[1] = B::float_cast(inputs[1].clone(), dtype.into());
                    Vec::from_iter(
                        B::run_kernel(&kernel, inputs.clone())
                            .into_iter()
                            .map(values::<B>),
                    )
                });
                assert_eq!(results[0], results[1]);
            }
        }
    }
}

fn shards_are_added_in_f32<B: MemberBackend>(device: &B::Device) {
    let shard = |value: f32| {
        B::float_from_data(
            TensorData::new(vec![value; 12], [3, 4]).convert_dtype(DType::F16),
            device,
        )
    };
    // In `f16`, 2048 + 1 is 2048.
    let sum = B::sum_shards([2048.0, 1.0, 1.0, 1.0, 1.0].map(shard).into());
    assert_eq!(
        (sum.dtype(), values::<B>(sum)),
        (DType::F16, vec![2052.0; 12])
    );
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
        let id = |token: usize| [rows - 1, token * 37 % rows][usize::from(token.is_multiple_of(5))];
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
        assert_eq!(
            (got.dtype(), got.shape()),
            (DType::F32, [rows, width].into())
        );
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

fn adamw_works_in_place<B: MemberBackend>(device: &B::Device) {
    let inputs = adamw_inputs::<B>([32, 16], device);
    let before = [0, 2, 3].map(|i| buffer::<B>(&inputs[i]));
    let outputs = B::run_kernel(&Kernel::AdamW(STEP), inputs.into());
    assert!(outputs.iter().map(buffer::<B>).eq(before));
}

fn adamw_leaves_a_clone_alone<B: MemberBackend>(device: &B::Device) {
    let inputs = adamw_inputs::<B>([32, 16], device);
    let clone = inputs[0].clone();
    let weight = B::run_kernel(&Kernel::AdamW(STEP), inputs.into()).remove(0);
    assert_ne!(values::<B>(weight), wave(512, 0));
    assert_eq!(values::<B>(clone), wave(512, 0));
}

fn sum_squares_keeps_a_non_finite_value<B: MemberBackend>(device: &B::Device) {
    for bad in [f32::NAN, f32::NEG_INFINITY] {
        let mut data = wave(1000, 0);
        data[777] = bad;
        let tensor = B::float_from_data(TensorData::new(data, [1000]), device);
        let sum = B::run_kernel(&Kernel::SumSquares, vec![tensor]).remove(0);
        assert!(!values::<B>(sum)[0].is_finite());
    }
}

fn sum_squares_loses_no_digits_over_millions<B: MemberBackend>(device: &B::Device) {
    for len in [9_000_001, 1 << 23] {
        let tensor = B::float_from_data(TensorData::new(vec![0.3f32; len], [len]), device);
        let sum = B::run_kernel(&Kernel::SumSquares, vec![tensor]).remove(0);
        assert_close(&values::<B>(sum), &[(0.09 * len as f64) as f32], 2e-5);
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

fn a_new_tensor_is_no_larger_than_was_reckoned<B: MemberBackend>(device: &B::Device) {
    for shape in [[1, 1], [300, 1], [7, 3], [5, 33], [9, 129], [4, 256]] {
        let tensor = B::float_empty(shape.into(), device, FloatDType::F32);
        let reckoned = B::allocated_bytes(&shape, DType::F32);
        assert!(buffer::<B>(&tensor).bytes <= reckoned, "{shape:?}");
    }
}

macro_rules! on_backend {
    ($module:ident, $backend:ty, $device:expr) => {
        on_backend!($module, $backend, $device; every_kernel_matches_the_reference, every_kernel_matches_in_half_precision,
            four_bit_weights_keep_their_bits_through_a_gather,
            a_narrow_output_layer_gives_the_bits_of_a_widened_one,
            shards_are_added_in_f32, a_product_keeps_every_bit_of_f32,
            a_sum_is_added_up_in_f32, an_embedding_gradient_is_added_up_in_f32,
            a_sum_of_one_matrix_is_that_matrix, adamw_works_in_place,
            adamw_leaves_a_clone_alone, sum_squares_loses_no_digits_over_millions,
            sum_squares_keeps_a_non_finite_value, a_copy_of_a_slice_holds_only_the_slice,
            a_new_tensor_is_no_larger_than_was_reckoned);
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
    let got = reference::run::<Flex>(&Kernel::AdamW(STEP), inputs.into()).remove(0);
    assert_close(&values::<Flex>(got), &want.collect::<Vec<_>>(), 1e-6);
}

#[test]
fn a_half_precision_weight_keeps_f32_moments() {
    let [weight, grad, moment_1, moment_2] = adamw_inputs::<Flex>([7, 13], &FlexDevice);
    let [weight, grad] = [weight, grad].map(|t| Flex::float_cast(t, FloatDType::BF16));
    let outputs = Flex::run_kernel(&Kernel::AdamW(STEP), vec![weight, grad, moment_1, moment_2]);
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
    for [rows, inner, columns] in [[1, 1, 1], [1, 70, 999], [5, 33, 7], [1027, 9, 1601]] {
        let pairs = layouts([rows, inner], 0)
            .into_iter()
            .zip(layouts([inner, columns], 1).into_iter().rev());
        for (lhs, rhs) in pairs {
            let want = Flex::float_matmul(lhs.to_contiguous(), rhs.to_contiguous());
            let got = Flex::member_matmul(lhs, rhs, DType::F32);
            assert_close(&values::<Flex>(got), &values::<Flex>(want), 1e-5);
        }
    }
}

#[test]
fn slices_that_are_read_in_place_give_the_bits_of_the_whole() {
    let lhs = tensor::<Flex>([13, 301], 0, &FlexDevice);
    for (layout, rhs) in layouts([301, 70], 1).into_iter().enumerate() {
        let want = values::<Flex>(Flex::member_matmul(lhs.clone(), rhs.clone(), DType::F32));
        for dim in 0..2 {
            let cuts = [(0, 33), (33, 2), (35, rhs.shape()[dim] - 35)];
            let slices = cuts.map(|(start, len)| rhs.narrow(dim, start, len));
            let got = Flex::matmul_in_place(&lhs, &slices, dim, DType::F32);
            let keeps_runs = [(0, 0), (1, 1), (2, 0)].contains(&(layout, dim));
            assert_eq!(got.map(values::<Flex>), keeps_runs.then(|| want.clone()));
        }
    }
}

#[test]
fn bf16_of_any_layout_is_cast_added_and_multiplied_as_by_flex() {
    let narrow = |x| Flex::float_cast(x, FloatDType::BF16);
    let wide = |x| Flex::float_cast(x, FloatDType::F32);
    for shape @ [rows, columns] in SHAPES {
        for x in layouts(shape, 0) {
            let (got, want) = (Flex::member_cast(x.clone(), DType::BF16), narrow(x));
            let got = Flex::member_cast(got, DType::F32);
            assert_eq!(values::<Flex>(got), values::<Flex>(want));
        }
        let x = narrow(tensor::<Flex>(shape, 0, &FlexDevice));
        let y = narrow(tensor::<Flex>([columns, rows], 1, &FlexDevice));
        let got = Flex::member_add(x.clone(), y.transpose(0, 1));
        let want = Flex::float_add(x.clone(), y.transpose(0, 1));
        assert_eq!(values::<Flex>(got), values::<Flex>(want));
        let got = Flex::member_matmul(x.clone(), y.clone(), DType::F32);
        let want = Flex::float_matmul(wide(x), wide(y));
        assert_close(&values::<Flex>(got), &values::<Flex>(want), 1e-4);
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

#[test]
fn a_large_sum_has_the_same_bits_on_any_number_of_threads() {
    let terms = Flex::float_exp(tensor::<Flex>([2500, 2001], 0, &FlexDevice));
    let want: f64 = values::<Flex>(terms.clone())
        .into_iter()
        .map(f64::from)
        .sum();
    let sums = [1, 2, 7].map(|threads| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
        values::<Flex>(pool.unwrap().install(|| Flex::member_sum(terms.clone())))
    });
    assert_close(&sums[0], &[want as f32], 1e-6);
    assert!(sums.iter().all(|sum| *sum == sums[0]));
}

#[test]
fn every_call_survives_the_ir() {
    let mut kinds = Vec::new();
    for (kernel, _) in calls::<Flex>(&FlexDevice, DType::F32) {
        let kind = crate::KernelKind::from(kernel);
        let op = burn_ir::CustomOpIr::with_scalars(kind.name(), &[], &[], kernel.scalars());
        assert_eq!(Kernel::from_ir(&op), Some(kernel));
        kinds.push(kind);
    }
    assert!(
        crate::KernelKind::ALL
            .iter()
            .all(|kind| kinds.contains(kind))
    );
}

#[test]
fn noise_is_standard_normal_and_independent() {
    const COUNT: usize = 100_000;
    let draw = |key| {
        let zeros = Flex::float_zeros([COUNT].into(), &FlexDevice, FloatDType::F32);
        let kernel = Kernel::AddNoise(Noise::new(key, 1.0, 1.0));
        values::<Flex>(Flex::run_kernel(&kernel, vec![zeros]).remove(0))
    };
    let (z, other) = (draw(0x0123_4567_89ab_cdef), draw(0xfedc_ba98_7654_3211));
    let mean =
        |f: &dyn Fn(usize) -> f32| (0..COUNT).map(|i| f64::from(f(i))).sum::<f64>() / COUNT as f64;
    // Five standard errors of a variable with a variance of 1.
    let limit = 5.0 / (COUNT as f64).sqrt();
    assert!(mean(&|i| z[i]).abs() < limit);
    assert!((mean(&|i| z[i].powi(2)) - 1.0).abs() < limit * 2f64.sqrt());
    assert!((mean(&|i| z[i].powi(4)) - 3.0).abs() < limit * 96f64.sqrt());
    assert!(mean(&|i| z[i] * z[(i + 1) % COUNT]).abs() < limit);
    assert!(mean(&|i| z[i] * other[i]).abs() < limit);
}

#[test]
fn a_nan_reaches_the_outputs_of_every_cpu_kernel() {
    for (kernel, mut inputs) in calls::<Flex>(&FlexDevice, DType::F32) {
        inputs[0] = Flex::float_mul_scalar(inputs[0].clone(), f32::NAN.into());
        let first = Flex::run_kernel(&kernel, inputs).remove(0);
        assert!(
            values::<Flex>(first).iter().any(|value| value.is_nan()),
            "{kernel:?}"
        );
    }
}
