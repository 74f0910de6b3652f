//! A frozen embedding beside trainable layers, in bf16 on four members.

mod support;

use burn::{module::ParamGroup, tensor::FloatDType};
use burn_shard::{AdamWConfig, Gradients, Mesh, NamedParams};

const EMBEDDING: &str = "model.embed_tokens.weight";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (pretrained, mesh) = (support::pretrained()?, Mesh::cpu(4)?);
    let mut model = pretrained.load(&mesh.device().autodiff())?;
    let (before, ids) = (
        model.read_param(EMBEDDING)?,
        support::batch(&pretrained, &mesh)?,
    );
    let (mut optimizer, mut losses) = (AdamWConfig::new().init(), Vec::new());

    model.freeze_matching(ParamGroup::from_path(EMBEDDING))?;
    for _ in 0..5 {
        let loss = model.in_precision(FloatDType::BF16)?.loss(ids.clone());
        let grads = Gradients::of(&model, loss.backward());
        model = optimizer.step(3e-4, model, grads)?;
        losses.push(loss.into_scalar::<f32>());
    }

    let (has_held, moments) = (
        model.read_param(EMBEDDING)? == before,
        optimizer.state_keys(&model, EMBEDDING)?,
    );
    println!("losses in bf16: {losses:.4?}");
    println!(
        "the embedding is bit-equal: {has_held}; its optimizer state: {moments:?}\n{}",
        mesh.report()?
    );
    assert!(losses[4] < losses[0] && has_held && moments.is_empty());
    Ok(())
}
