//! Change some dimensions of layers 0 to 5, freeze just those, and fine-tune the rest.

mod support;

use burn::prelude::*;
use burn_shard::{AdamWConfig, Gradients, Mesh, NamedParams, Part};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (pretrained, mesh) = (support::pretrained()?, Mesh::cpu(3)?);
    let mut model = pretrained.load(&mesh.device().autodiff())?;
    let weight = |layer| Part::of(format!("model.layers.{layer}.mlp.down_proj.weight"));

    for layer in 0..6 {
        let rows = weight(layer).slice(0, 2..7);
        model.edit_param(rows.clone(), |values: Tensor<2>| values * 0.5)?;
        model.freeze_part(rows)?;
    }

    let table = model.param_table()?.to_string();
    table
        .lines()
        .filter(|line| line.starts_with("name") || line.contains("down_proj"))
        .for_each(|line| println!("{line}"));
    let (frozen, free) = (weight(5).slice(0, 2..7), weight(5).slice(0, 7..));
    let before = [
        model.read_param(frozen.clone())?,
        model.read_param(free.clone())?,
    ];

    let mut optimizer = AdamWConfig::new().with_weight_decay(0.1).init();
    for _ in 0..5 {
        let grads = Gradients::of(
            &model,
            model.loss(support::batch(&pretrained, &mesh)?).backward(),
        );
        model = optimizer.step(1e-4, model, grads)?;
    }
    let (has_held, has_moved) = (
        model.read_param(frozen)? == before[0],
        model.read_param(free)? != before[1],
    );
    println!(
        "after 5 steps with decay, the frozen rows are bit-equal: {has_held}; the others moved: {has_moved}"
    );
    assert!(has_held && has_moved);
    Ok(())
}
