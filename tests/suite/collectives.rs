//! How often the members call on each other.

use burn::{
    nn::{Linear, LinearConfig},
    tensor::activation::tanh,
};
use burn_shard::{AdamWConfig, Gradients, Mesh};

use crate::support::*;

/// The collectives of a second step, in which the optimizer has its state.
fn collectives_of_a_step(members: usize, depth: usize) -> u64 {
    let mesh = Mesh::cpu(members).unwrap();
    let device = mesh.device().autodiff();
    let layer = |_| LinearConfig::new(40, 40).init(&device);
    let mut layers: Vec<Linear> = mesh.shard((0..depth).map(layer).collect()).unwrap();
    let mut optimizer = AdamWConfig::new().init().with_clip(1.0);
    let mut counts = Vec::new();
    for _ in 0..2 {
        let x = mesh.split(noise([11, 40], 0, &device));
        let y = layers.iter().fold(x, |x, layer| tanh(layer.forward(x)));
        let grads = Gradients::of(&layers, y.sum().backward());
        layers = optimizer.step(0.01, layers, grads).unwrap();
        counts.push(mesh.report().unwrap().collectives);
    }
    counts[1] - counts[0]
}

#[test]
fn the_collectives_of_many_small_layers_are_fused() {
    // Each layer has two gathers, the sums of two gradients, and the sum of a squared norm.
    let unfused = 5 * 150;
    for members in [3, 7] {
        let fused = collectives_of_a_step(members, 150);
        assert!((3..unfused / 8).contains(&fused), "{fused} on {members}");
    }
}

#[test]
fn one_member_has_no_collectives() {
    assert_eq!(collectives_of_a_step(1, 5), 0);
}
