//! Adversarial training with FGM: move the sharded embedding along its gradient, take a second
//! gradient there, restore, and step on both.

mod support;

use burn::{module::ParamGroup, prelude::*};
use burn_shard::{AdamWConfig, Gradients, Mesh, NamedParams, Perturbation};
use burn_shard_llm::CausalLm;

const EMBEDDING: &str = "model.embed_tokens.weight";

fn pass(model: &CausalLm, ids: &Tensor<2, Int>) -> (f32, Gradients) {
    let loss = model.loss(ids.clone());
    let grads = Gradients::of(model, loss.backward());
    (loss.into_scalar(), grads)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (pretrained, mesh) = (support::pretrained()?, Mesh::cpu(3)?);
    let mut model = pretrained.load(&mesh.device().autodiff())?;
    let mut optimizer = AdamWConfig::new().init();
    let ids = support::batch(&pretrained, &mesh)?;
    let fgm = Perturbation::fgm(ParamGroup::from_path(EMBEDDING)).with_eps(0.1);

    for step in 1..=3 {
        let before = model.read_param(EMBEDDING)?;

        let (clean_loss, mut grads) = pass(&model, &ids);
        let attacked = fgm.perturb(&mut model, &grads)?;
        let (attacked_loss, more) = pass(&attacked, &ids);
        attacked.restore();
        grads.merge(more);

        let is_restored = model.read_param(EMBEDDING)? == before;
        println!(
            "step {step}: loss {clean_loss:.4}, under attack {attacked_loss:.4}, restored exactly: {is_restored}"
        );
        assert!(attacked_loss > clean_loss && is_restored);
        model = optimizer.step(1e-4, model, grads)?;
    }
    Ok(())
}
