//! Attention with a padding mask, by Burn's op and by ours.

use std::time::Instant;

use burn::{
    prelude::*,
    tensor::{Distribution, module, ops::AttentionModuleOptions},
};
use burn_shard::{Mesh, ops};
use serde_json::{Value, json};

use crate::Outcome;

const SHAPE: [usize; 4] = [3, 8, 1024, 64];
const LENGTHS: [i32; 3] = [1024, 900, 1000];
const PASSES: usize = 9;

/// Returns the median seconds of a forward and a backward pass, and the most bytes that they add to a member.
pub fn time(op: &str) -> Outcome<Value> {
    let attend = match op {
        "burn" => module::attention,
        "fused" => ops::attention,
        _ => return Err("the op is burn or fused".into()),
    };
    let mesh = Mesh::cpu(3)?;
    let device = mesh.device().autodiff();
    let [rows, heads, tokens, _] = SHAPE;
    let random = || {
        mesh.split(Tensor::<4>::random(
            SHAPE,
            Distribution::Normal(0.0, 1.0),
            &device,
        ))
    };
    let inputs = [(); 3].map(|()| random().require_grad());
    let positions = Tensor::<1, Int>::arange(0..tokens as i64, &device).reshape([1, 1, 1, tokens]);
    let lengths = Tensor::<1, Int>::from_ints(LENGTHS, &device).reshape([rows, 1, 1, 1]);
    let is_padding = mesh.split(positions.greater_equal(lengths));

    let before = mesh.report()?.members[0].held_bytes;
    let mut seconds = Vec::new();
    for _ in 0..PASSES {
        let start = Instant::now();
        let [q, k, v] = inputs.clone();
        let mask = is_padding.clone().expand([rows, heads, tokens, tokens]);
        let output = attend(q, k, v, Some(mask), None, AttentionModuleOptions::default());
        let _grads = output.sum().backward();
        device.sync()?;
        seconds.push(start.elapsed().as_secs_f64());
    }
    seconds.sort_by(f64::total_cmp);
    let peak = mesh.report()?.members[0].peak_bytes - before;
    Ok(json!({"seconds": seconds[PASSES / 2], "peak": peak}))
}
