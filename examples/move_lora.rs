//! Move parts of a LoRA model to other devices after it is set up, train on, and save it. The frozen
//! weights keep their names, and all of them are in the checkpoint.

mod support;

use burn::{module::ParamGroup, prelude::*};
use burn_shard::{AdamWConfig, Checkpoint, Checkpoints, Gradients, Mesh, NamedParams};
use burn_shard_llm::Lora;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (pretrained, mesh, other) = (support::pretrained()?, Mesh::cpu(3)?, Mesh::cpu(2)?);
    let mut model = Lora::new(2).apply(pretrained.load(&mesh.device().autodiff())?, 0)?;
    let (mut optimizer, ids, run) = (
        AdamWConfig::new().init(),
        support::batch(&pretrained, &mesh)?,
        tempfile::tempdir()?,
    );
    let before = model.param_table()?;

    model.move_matching(ParamGroup::from_predicate("layers.0."), &other.device())?;
    model.move_matching(ParamGroup::from_predicate("embed_tokens"), &Device::flex())?;
    for _ in 0..3 {
        let grads = Gradients::of(&model, model.loss(ids.clone()).backward());
        model = optimizer.step(1e-3, model, grads)?;
    }
    Checkpoints::new(run.path()).save(3, &model, &optimizer)?;

    let after = model.param_table()?;
    let kept = before
        .iter()
        .zip(after.iter())
        .filter(|(a, b)| (&a.name, a.frozen_elements) == (&b.name, b.frozen_elements));
    let (kept, all, devices) = (kept.count(), before.len(), model.devices().len());
    println!(
        "on {devices} devices, {kept} of {all} parameters have their names and are frozen as before"
    );

    let mut loaded = Lora::new(2).apply(pretrained.load(&Device::flex())?, 1)?;
    Checkpoint::open(run.path())?.load_weights(&mut loaded)?;
    let is_equal = after
        .iter()
        .all(|row| loaded.read_param(&row.name) == model.read_param(&row.name));
    println!("loaded on one plain device, every one is bit-equal: {is_equal}");
    assert!(kept == all && is_equal);
    Ok(())
}
