//! Every kernel against its plain version on Flex.

use burn_backend::{DType, FloatDType, TensorData, ops::FloatTensorOps};
use burn_flex::{Flex, FlexDevice, FlexTensor};
use burn_ir::CustomOpIr;
use burn_shard_format::nf4;
use burn_std::future::block_on;

use super::{Maker, assert_close, on_every_backend, values, wave};
use crate::{
    AddNoise, Kernel, Kernels, MemberBackend, Nf4Product, Rule, SumSquares, descriptor::TensorSpec,
    reference,
};

on_every_backend!(
    every_kernel_matches_the_reference,
    every_kernel_matches_in_half_precision,
    four_bit_weights_keep_their_bits_through_a_gather,
    a_narrow_output_layer_gives_the_bits_of_a_widened_one,
    sum_squares_keeps_a_non_finite_value,
    sum_squares_loses_no_digits_over_millions
);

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

/// The lowest and the highest level make words that as floats would be subnormal numbers or NaNs.
fn four_bit_weights_keep_their_bits_through_a_gather<B: MemberBackend>(device: &B::Device) {
    let level = |at: usize| match at / 64 % 3 {
        0 => nf4::LEVELS[usize::from(at.is_multiple_of(8))],
        1 => nf4::LEVELS[15 - at % 8 / 7],
        _ => nf4::LEVELS[at % 16],
    };
    let weight: Vec<_> = (0..12 * 32)
        .map(|at| level(at) * (1 + at / 64) as f32)
        .collect();
    let make = Maker::<B>::new(device, DType::F32);
    let ones = (0..12 * 12).map(|at| f32::from(at % 13 == 0));
    let identity = make.exact(ones.collect(), &[12, 12]);
    let product = Nf4Product {
        shape: [12, 32],
        transposed: false,
    };
    let inputs = vec![identity, make.nf4(&weight)];
    let want: Vec<_> = nf4::expand(&nf4::quantize(&weight), weight.len());
    let got = B::run_kernel(&product.into(), inputs).remove(0);
    assert_eq!(values::<B>(got), want);
}

fn a_narrow_output_layer_gives_the_bits_of_a_widened_one<B: MemberBackend>(device: &B::Device) {
    let halves = [DType::F16, DType::BF16].into_iter();
    for half in halves.filter(|half| B::supports_dtype(device, *half)) {
        for (kernel, mut inputs) in Maker::<B>::new(device, DType::F32).calls() {
            let is_frozen =
                matches!(kernel, Kernel::CrossEntropyBackward (call) if !call.wants_weight);
            if is_frozen || matches!(kernel, Kernel::CrossEntropy(_)) {
                let results = [half, DType::F32].map(|dtype| {
                    inputs[1] = B::float_cast(inputs[1].clone(), dtype.into());
                    let outputs = B::run_kernel(&kernel, inputs.clone());
                    Vec::from_iter(outputs.into_iter().map(values::<B>))
                });
                assert_eq!(results[0], results[1]);
            }
        }
    }
}

fn sum_squares_keeps_a_non_finite_value<B: MemberBackend>(device: &B::Device) {
    for bad in [f32::NAN, f32::NEG_INFINITY] {
        let mut data = wave(1000, 0);
        data[777] = bad;
        let tensor = B::float_from_data(TensorData::new(data, [1000]), device);
        let sum = B::run_kernel(&SumSquares.into(), vec![tensor]).remove(0);
        assert!(!values::<B>(sum)[0].is_finite());
    }
}

fn sum_squares_loses_no_digits_over_millions<B: MemberBackend>(device: &B::Device) {
    for len in [9_000_001, 1 << 23] {
        let tensor = B::float_from_data(TensorData::new(vec![0.3f32; len], [len]), device);
        let sum = B::run_kernel(&SumSquares.into(), vec![tensor]).remove(0);
        assert_close(&values::<B>(sum), &[(0.09 * len as f64) as f32], 2e-5);
    }
}

/// The reference runs on Flex in `f64`, from the same rounded inputs.
fn match_the_reference<B: MemberBackend>(device: &B::Device, dtype: DType, tolerance: f32) {
    for (kernel, inputs) in Maker::<B>::new(device, dtype).calls() {
        let described = TensorSpec::of(&inputs);
        let exact = inputs.iter().map(|x| {
            let mut data = block_on(B::float_into_data(x.clone())).unwrap();
            if data.dtype().is_float() {
                data = data.convert_dtype(DType::F64);
            }
            FlexTensor::from_data(data)
        });
        let want = reference::run::<Flex>(&kernel, exact.collect());
        let got = B::run_kernel(&kernel, inputs);

        println!("{kernel:?} of {described:?}");
        assert_eq!(TensorSpec::of(&got), kernel.outputs(&described));
        for (got, want) in got.into_iter().zip(want) {
            assert_close(&values::<B>(got), &values::<Flex>(want), tolerance);
        }
    }
}

#[test]
fn noise_is_standard_normal_and_independent() {
    const COUNT: usize = 100_000;
    let draw = |key| {
        let zeros = Flex::float_zeros([COUNT].into(), &FlexDevice, FloatDType::F32);
        let kernel = Kernel::from(AddNoise::new(key, 1.0, 1.0));
        values::<Flex>(Flex::run_kernel(&kernel, vec![zeros]).remove(0))
    };
    let z = draw(0x0123_4567_89ab_cdef);
    let other = draw(0xfedc_ba98_7654_3211);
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
    let make = Maker::<Flex>::new(&FlexDevice, DType::F32);
    for (kernel, mut inputs) in make.calls() {
        inputs[0] = match kernel {
            Kernel::Nf4Expansion(_) => make.nf4(&[f32::NAN; 640]),
            _ => Flex::float_mul_scalar(inputs[0].clone(), f32::NAN.into()),
        };
        let first = values::<Flex>(Flex::run_kernel(&kernel, inputs).remove(0));
        assert!(first.iter().any(|value| value.is_nan()), "{kernel:?}");
    }
}

#[test]
fn every_kernel_has_samples_that_survive_the_ir() {
    let mut names = Vec::new();
    for (kernel, _) in Maker::<Flex>::new(&FlexDevice, DType::F32).calls() {
        let op = CustomOpIr::with_scalars(kernel.name(), &[], &[], kernel.scalars());
        assert_eq!(Kernel::from_ir(&op), Some(kernel));
        names.push(kernel.name());
    }
    names.dedup();
    assert_eq!(names, Kernel::NAMES);
}

#[test]
fn every_optimizer_has_a_rounding_probe() {
    let probed = Vec::from_iter(Kernel::rounding_probes().map(|(call, _)| call.name()));
    for (kernel, _) in Maker::<Flex>::new(&FlexDevice, DType::F32).calls() {
        let is_optimizer = kernel.rule() == Rule::Update;
        assert_eq!(probed.contains(&kernel.name()), is_optimizer);
    }
}
