//! Autocast on each kind of member whose feature is on.

use burn::{
    nn::{
        BatchNorm, BatchNormConfig, LayerNorm, LayerNormConfig, Linear, LinearConfig,
        conv::{Conv1d, Conv1dConfig},
    },
    tensor::{
        FloatDType::{BF16, F16},
        activation::{gelu, softmax},
    },
};
use burn_shard::{Gradients, Mesh, Policy};

use crate::support::*;

type Model = (Conv1d, BatchNorm, Linear, LayerNorm);

/// Returns the gradients of a loss that is so small that they would all be 0 in `f16`.
fn tiny_gradients(site: &Site) -> Vec<f32> {
    let model: Model = site.put(seeded((
        Conv1dConfig::new(3, 4, 2).with_bias(false).init(&plain()),
        BatchNormConfig::new(4).init(&plain()),
        LinearConfig::new(6, 7).init(&plain()),
        LayerNormConfig::new(7).init(&plain()),
    )));
    let (conv, batch_norm, linear, layer_norm) = &model;
    let x = conv.forward(site.split(noise([5, 3, 7], 0, &site.device)));
    let x = linear.forward(gelu(batch_norm.forward(x)));
    let probabilities = softmax(layer_norm.forward(x), 2);
    let loss = (probabilities * noise([5, 4, 7], 1, &site.device)).sum() * 1e-9;
    joined(&gradients(&model, &Gradients::of(&model, loss.backward())))
}

#[test]
fn each_gives_a_plain_devices_gradients_or_refuses_the_dtype() {
    let want = tiny_gradients(&Site::plain());
    for site in Site::all() {
        for (dtype, tolerance) in [(BF16, 0.03), (F16, 0.004)] {
            let Some(mesh) = site.mesh.clone() else {
                continue;
            };
            if !mesh.members()[0].supports_dtype(dtype) {
                assert_says(mesh.with_autocast(dtype), "does not support");
                continue;
            }
            let mesh = mesh.with_autocast(dtype).unwrap();
            let error = relative_error(&tiny_gradients(&site), &want);
            let is_rounded = (1e-5..tolerance).contains(&error);
            assert!(is_rounded, "{error} in {dtype:?} on {mesh:?}");
        }
    }
}

#[test]
fn offloading_changes_no_bit() {
    for dtype in [BF16, F16] {
        let limited = offloading(3).with_memory_limit(24 << 10).unwrap();
        let [resident, offloaded, limited] =
            [Mesh::cpu(3).unwrap(), offloading(3), limited].map(|mesh| {
                let site = Site::on(mesh.with_autocast(dtype).unwrap(), Policy::Stored);
                weights(&site.train(site.mlp(), &mut adamw(), 0..3))
            });
        assert_eq!([&offloaded, &limited], [&resident; 2]);
    }
}
