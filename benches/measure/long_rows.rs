//! How evenly the members share the activations of a few long rows.

use burn::{prelude::*, tensor::Int};
use burn_shard::Mesh;
use burn_shard_llm::Pretrained;
use serde_json::{Value, json};

use crate::Outcome;

const TOKENS: usize = 509;

/// The loss, and the bytes that each member keeps for the backward pass.
pub fn share(model: &str, rows: usize, members: usize) -> Outcome<Value> {
    let mesh = Mesh::cpu(members)?;
    mesh.set_strict(true)?;
    let device = mesh.device().autodiff();
    let model = Pretrained::open(model)?.load(&device)?;
    let held = || -> Outcome<Vec<u64>> {
        let members = mesh.report()?.members;
        Ok(members.iter().map(|member| member.held_bytes).collect())
    };
    let tokens = |start: usize| {
        let ids = (start..start + rows * TOKENS).map(|index| (index * index % 251) as i64);
        Tensor::<2, Int>::from_data(TensorData::new(ids.collect(), [rows, TOKENS]), &device)
    };

    let before = held()?;
    let (ids, targets) = mesh.split((tokens(0), tokens(1)));
    let loss = model.token_losses(ids, targets).mean();
    let activations = held()?.into_iter().zip(before);
    let activations: Vec<_> = activations.map(|(now, before)| now - before).collect();
    Ok(json!({"loss": loss.into_scalar::<f32>(), "activations": activations}))
}
