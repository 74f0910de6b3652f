//! A model whose ops are so small that their way through the mesh is nearly all of their cost.

use std::time::Instant;

use burn::{nn::LstmConfig, prelude::*, tensor::Distribution};
use burn_shard::{AdamWConfig, Gradients, Mesh};
use serde_json::{Value, json};

use crate::Outcome;

const HIDDEN: usize = 32;
const ROWS: usize = 8;
const TIME_STEPS: usize = 64;
const STEPS: usize = 21;

/// The median step of an LSTM on a plain device, and on two members.
pub fn time() -> Outcome<Value> {
    let plain = median_step(&Device::flex(), None)?;
    let mesh = Mesh::cpu(2)?;
    let sharded = median_step(&mesh.device(), Some(&mesh))?;
    let ops = mesh.report()?.calls.values().sum::<u64>() / STEPS as u64;
    Ok(json!({"plain": plain, "mesh": sharded, "ops": ops}))
}

fn median_step(device: &Device, mesh: Option<&Mesh>) -> Outcome<f64> {
    let device = device.clone().autodiff();
    let mut model = LstmConfig::new(HIDDEN, HIDDEN, true).init(&device);
    let mut batch = Tensor::<3>::random([ROWS, TIME_STEPS, HIDDEN], Distribution::Default, &device);
    if let Some(mesh) = mesh {
        model = mesh.shard(model).map_err(burn_shard::Error::from)?;
        batch = mesh.split(batch);
    }
    let mut optimizer = AdamWConfig::new().init();
    let mut seconds = Vec::new();
    for _ in 0..STEPS {
        let start = Instant::now();
        let loss = model.forward(batch.clone(), None).0.square().mean();
        let grads = Gradients::of(&model, loss.backward());
        let stepped = optimizer.step(1e-3, model, grads);
        model = stepped.map_err(burn_shard::Error::from)?;
        seconds.push(start.elapsed().as_secs_f64());
    }
    seconds.sort_by(f64::total_cmp);
    Ok(seconds[STEPS / 2])
}
