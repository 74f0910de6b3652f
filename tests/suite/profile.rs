//! The profile: its bytes against the shapes, and its times only as far as they cannot depend on the
//! machine.

use std::time::{Duration, Instant};

use burn::{
    nn::{Linear, LinearConfig},
    optim::{SgdConfig, momentum::MomentumConfig},
    prelude::*,
};
use burn_shard::{Gradients, Mesh, Optimizer, Profile};

use crate::support::*;

const LAYERS: u64 = 12;
/// A member's third of one weight.
const SLICE: u64 = 32 * 96 * 4;

/// The profile of a third step on this many rows, and the weights after it.
fn profiled(mesh: &Mesh, mut optimizer: Optimizer, rows: usize) -> (Option<Profile>, Named) {
    let device = mesh.device().autodiff();
    let layer = |_| LinearConfig::new(96, 96).with_bias(false).init(&device);
    let mut model: Vec<Linear> = mesh
        .shard(seeded((0..LAYERS).map(layer).collect()))
        .unwrap();
    let mut start = Instant::now();
    for step in 0..3 {
        start = Instant::now();
        mesh.set_profiling(step == 2 && rows > 0).unwrap();
        let batch = mesh.split(noise([rows.max(6), 96], step, &device));
        let loss = model
            .iter()
            .fold(batch, |x, layer| layer.forward(x).tanh())
            .mean();
        let grads = Gradients::of(&model, loss.backward());
        model = optimizer.step(0.01, model, grads).unwrap();
    }
    let profile = mesh.report().unwrap().profile;
    assert!(profile.iter().all(|own| own.total() <= start.elapsed()));
    (profile, weights(&model))
}

#[test]
fn the_peak_is_told_by_role() {
    let momentum = SgdConfig::new().with_momentum(Some(MomentumConfig::new()));
    for (optimizer, moments) in [(adamw(), 2), (Optimizer::new(momentum.build()), 1)] {
        let mesh = Mesh::cpu(3).unwrap();
        // With a few rows, the peak comes when all the gradients are there.
        let peak = profiled(&mesh, optimizer.clone(), 6).0.unwrap().peak_memory;
        let is_about = |bytes: u64, slices: u64| bytes.abs_diff(slices * SLICE) <= 2 * SLICE;
        // One of Burn's optimizers has by then turned them into a second set of weights and state.
        let [sets, gradients] = if moments == 2 { [1, LAYERS] } else { [2, 0] };
        assert!(is_about(peak.weights, sets * LAYERS), "{peak:?}");
        assert!(is_about(peak.gradients, gradients), "{peak:?}");
        assert!(
            is_about(peak.optimizer_state, sets * moments * LAYERS),
            "{peak:?}"
        );
        assert!(peak.activations < SLICE, "{peak:?}");
        drop(mesh);

        // With many, it comes at the end of the forward pass.
        let mesh = Mesh::cpu(3).unwrap();
        let peak = profiled(&mesh, optimizer, 960).0.unwrap().peak_memory;
        assert_eq!(
            (peak.weights, peak.optimizer_state),
            (LAYERS * SLICE, moments * LAYERS * SLICE)
        );
        assert!(
            peak.gradients <= 2 * SLICE && peak.activations >= LAYERS * 320 * 96 * 4,
            "{peak:?}"
        );
        let members = mesh.report().unwrap().members;
        assert_eq!(
            Some(peak.total()),
            members.iter().map(|own| own.peak_bytes).max()
        );
    }
}

#[test]
fn the_time_is_told_by_activity_and_no_result_changes() {
    let (none, want) = profiled(&Mesh::cpu(3).unwrap(), adamw(), 0);
    assert_eq!(none, None);
    for site in Site::all() {
        let Some(mesh) = site.mesh.filter(|mesh| mesh.members().len() == 3) else {
            continue;
        };
        let (profile, got) = profiled(&mesh, adamw(), 6);
        let (profile, report) = (profile.unwrap(), mesh.report().unwrap());
        let is_cpu = mesh.members()[0] == Device::flex();
        assert_all_close(&got, &want, if is_cpu { 0.0 } else { 1e-3 });

        assert_eq!(
            profile.compute,
            profile.ops.iter().map(|op| op.compute).sum::<Duration>()
        );
        assert!(profile.ops.is_sorted_by(|a, b| a.compute >= b.compute));
        assert!(
            profile
                .ops
                .iter()
                .any(|op| op.name == "Matmul" && op.compute > Duration::ZERO)
        );
        assert!(profile.collectives > Duration::ZERO && profile.overhead > Duration::ZERO);
        assert_eq!(
            profile.offload.is_zero(),
            report.members[0].written_bytes == 0
        );
        assert!(report.to_string().contains("waiting for collectives"));
        mesh.set_profiling(false).unwrap();
        assert_eq!(mesh.report().unwrap().profile, None);
    }
}
