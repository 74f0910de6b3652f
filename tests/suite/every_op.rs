//! The conformance cases on the CPU, under every placement of each input and on 1 to 5 members.

use std::collections::BTreeSet;

use burn::tensor::Device;
use burn_shard::Mesh;

use crate::conformance::{self, harness::*};

fn check(cases: &[Case]) {
    sweep(cases, &[Device::flex()], None, Sweep::Full);
}

conformance::test_families!(check);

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
    for case in conformance::cases() {
        case.call_ops(&mesh);
    }
    let called = mesh.report().unwrap().calls;
    let uncalled: BTreeSet<_> = burn_shard_backend::rule_table()
        .map(|(_, op, _)| op)
        .filter(|op| !called.contains_key(*op))
        .collect();
    assert_eq!(uncalled, NOT_SENT_HERE.iter().copied().collect());
}
