//! What a step holds and moves, from the ledger.

use burn::{
    nn::{Linear, LinearConfig},
    prelude::*,
    tensor::activation::{softmax, tanh},
};
use burn_shard::{AdamWConfig, Gradients, Mesh, Placement};

use crate::support::*;

const WIDTH: usize = 120;
const WEIGHT_BYTES: u64 = 4 * (WIDTH * WIDTH) as u64;

fn stack(mesh: &Mesh, depth: usize) -> Vec<Linear> {
    let device = mesh.device().autodiff();
    let layer = |_| {
        LinearConfig::new(WIDTH, WIDTH)
            .with_bias(false)
            .init(&device)
    };
    mesh.shard((0..depth).map(layer).collect()).unwrap()
}

fn backward(mesh: &Mesh, layers: &Vec<Linear>) -> Gradients {
    let x = mesh
        .split(noise([4, WIDTH], 0, &mesh.device().autodiff()))
        .require_grad();
    let y = layers.iter().fold(x, |x, layer| tanh(layer.forward(x)));
    Gradients::of(layers, y.sum().backward())
}

#[test]
fn a_pass_moves_each_weight_three_times() {
    let mesh = Mesh::cpu(4).unwrap();
    let _grads = backward(&mesh, &stack(&mesh, 6));
    // Two gathers and a reduce-scatter, and the loss: one number from each member to the others.
    assert_eq!(
        mesh.report().unwrap().moved_bytes(),
        3 * 6 * WEIGHT_BYTES * 3 + 4 * 4 * 3
    );
}

#[test]
fn a_step_holds_a_share_of_the_state_and_one_gathered_weight() {
    for depth in [4, 16] {
        let mesh = Mesh::cpu(4).unwrap();
        let (mut layers, mut optimizer) = (stack(&mesh, depth), AdamWConfig::new().init());
        let share = depth as u64 * WEIGHT_BYTES / 4;
        for _ in 0..3 {
            let grads = backward(&mesh, &layers);
            layers = optimizer.step(0.01, layers, grads).unwrap();
            assert_eq!(held(&mesh), [3 * share; 4]);
        }
        for member in mesh.report().unwrap().members {
            assert!(
                member.peak_bytes <= 4 * share + WEIGHT_BYTES * 11 / 10,
                "{member:?}"
            );
        }
        drop((layers, optimizer));
        assert_eq!(held(&mesh), [0; 4]);
    }
}

#[test]
fn the_constants_of_backward_are_never_built_whole() {
    let peak = |members| {
        let mesh = Mesh::cpu(members).unwrap();
        let x = mesh
            .split(noise([8, 50, 40], 0, &mesh.device().autodiff()))
            .require_grad();
        let loss = softmax(x.clone(), 2).mean_dim(1).sum_dim(0).mean();
        let grad = x.grad(&loss.backward()).unwrap();
        assert!(matches!(mesh.placement(&grad), Ok(Placement::Split(_))));
        mesh.report().unwrap().members[0].peak_bytes
    };
    assert!(
        peak(4) <= peak(1) / 4 * 21 / 20,
        "{} of {}",
        peak(4),
        peak(1)
    );
}

#[test]
fn a_view_holds_no_more_bytes() {
    let mesh = Mesh::cpu(3).unwrap();
    let x = mesh.split(noise([6, 4, 5], 0, &mesh.device()));
    let views = (x.clone().reshape([24, 5]), x.swap_dims(0, 2));
    assert_eq!(held(&mesh), [160; 3]);
    drop(views);
    assert_eq!(held(&mesh), [0; 3]);
}

#[test]
fn a_misaligned_reshape_moves_only_boundary_rows() {
    let mesh = Mesh::cpu(3).unwrap();
    // Slices of 12, 12 and 11 become 14, 7 and 14.
    let rows = mesh.split(noise([35], 0, &mesh.device())).reshape([5, 7]);
    assert!(is_spread(&mesh.placement(&rows).unwrap()));
    let report = mesh.report().unwrap();
    assert_eq!(
        (report.moved_bytes(), report.fallbacks.len()),
        (4 * (2 + 3), 0)
    );
}

#[test]
fn a_long_loop_on_a_constant_stays_cheap() {
    let mesh = Mesh::cpu(3).unwrap();
    let mut x = Tensor::<1>::ones([3], &mesh.device());
    for _ in 0..300 {
        x = (x.clone() + x) / 2.0 + 1.0;
    }
    assert_eq!(x.into_data(), TensorData::from([301.0f32; 3]));
}
