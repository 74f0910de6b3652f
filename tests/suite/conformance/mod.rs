//! Every op, under every placement of each input, on 1 to 5 members: values and gradients against a
//! plain device of the same backend.

mod fused;
mod harness;
mod layers;
mod movement;
mod pointwise;
mod reductions;

use std::collections::BTreeSet;

use burn::tensor::Device;
use burn_shard::Mesh;

use harness::{Case, Sweep, sweep};

const FAMILIES: [&[Case]; 5] = [
    fused::CASES,
    pointwise::CASES,
    reductions::CASES,
    movement::CASES,
    layers::CASES,
];

/// Two meshes with as many members give the same bits in every case.
#[cfg(feature = "mpi")]
pub fn assert_same_bits(meshes: [&Mesh; 2]) {
    for case in FAMILIES.into_iter().flatten() {
        case.assert_same_bits(meshes, Sweep::Sample);
    }
}

/// A mesh gives a plain device's results in every case.
#[cfg(feature = "mpi")]
pub fn assert_conforms(mesh: Mesh) {
    let meshes = [mesh];
    for cases in FAMILIES {
        harness::sweep_on(cases, &meshes, None, Sweep::Sample);
    }
}

macro_rules! on_devices {
    ($module:ident, $devices:expr, $second:expr, $sweep:expr) => {
        mod $module {
            use super::*;
            on_devices!($devices, $second, $sweep; pointwise, reductions, movement, layers, fused);
        }
    };
    ($devices:expr, $second:expr, $sweep:expr; $($family:ident),*) => {
        $(#[test]
        fn $family() {
            sweep($family::CASES, &$devices, $second, $sweep);
        })*
    };
}

on_devices!(flex, [Device::flex()], None, Sweep::Full);
// The build with fusion leaves the engine unoptimised.
#[cfg(feature = "fusion")]
on_devices!(fusion, [Device::flex()], None, Sweep::Sample);
#[cfg(feature = "wgpu")]
on_devices!(
    wgpu,
    [Device::wgpu(Default::default())],
    None,
    Sweep::Sample
);
// A plain CUDA device multiplies matrices in TF32, where a mesh agrees with the CPU.
#[cfg(feature = "cuda")]
on_devices!(
    cuda,
    Device::enumerate(burn::tensor::DeviceType::Cuda).into_vec(),
    Some(Device::flex()),
    Sweep::Sample
);

/// The simulator compiles each kernel with g++, and would take too long over every case.
#[test]
#[cfg(feature = "cuda")]
fn a_sample_on_cuda() {
    const SAMPLE: [&str; 5] = ["rms_norm", "masks", "along a dimension", "cat", "linear"];
    let gpus = Device::enumerate(burn::tensor::DeviceType::Cuda).into_vec();
    for name in SAMPLE {
        let mut cases = FAMILIES.into_iter().flatten();
        let case = cases.find(|case| case.name == name).unwrap();
        let cases = std::slice::from_ref(case);
        sweep(cases, &gpus, Some(Device::flex()), Sweep::Sample);
    }
}

/// Ops of the IR that no `Tensor` method sends, because Burn decomposes them before a backend sees
/// them, and those that other tests cover.
const NOT_SENT_HERE: &[&str] = &[
    "Linear",
    "LinearXBackward",
    "LinearWeightBackward",
    "LinearBiasBackward",
    "IsInf",
    "CtcLoss",
    "CtcLossBackward",
    // `bridge`
    "Quantize",
    "Dequantize",
    // `random`
    "Random",
    "IntRandom",
    // `optimizer`
    "AdamW",
    "SumSquares",
    // `perturbation`
    "Perturb",
    "AddNoise",
    // The command's `frozen` and `adapters`
    "Nf4Product",
];

#[test]
#[cfg_attr(feature = "fusion", ignore = "fusion decomposes other ops")]
fn the_cases_call_every_op() {
    let mesh = Mesh::cpu(2).unwrap();
    for case in FAMILIES.into_iter().flatten() {
        case.call_ops(&mesh);
    }
    let called = mesh.report().unwrap().calls;
    let uncalled: BTreeSet<_> = burn_shard_backend::rule_table()
        .map(|(_, op, _)| op)
        .filter(|op| !called.contains_key(*op))
        .collect();
    assert_eq!(uncalled, NOT_SENT_HERE.iter().copied().collect());
}
