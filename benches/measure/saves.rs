use std::{error::Error, time::Instant};

use burn::prelude::*;
use burn_shard::{AdamWConfig, Checkpoints, Gradients, Mesh, Optimizer, Snapshot};
use burn_shard_format::{Checkpoint, Draft, Dtype, ParamRecord, Piece, Run};
use burn_shard_llm::{CausalLm, Pretrained};
use serde_json::{Value, json};

/// A synced save on two members, and a background save with the step that runs beside it.
pub fn time(model: &str, run: &str) -> Result<Value, Box<dyn Error>> {
    let (mesh, checkpoints) = (Mesh::cpu(2)?, Checkpoints::new(run));
    let device = mesh.device().autodiff();
    let step = |model: CausalLm, optimizer: &mut Optimizer| {
        let start = Instant::now();
        let loss = model.loss(mesh.split(Tensor::arange(0..4 * 129, &device).reshape([4, 129])));
        let grads = Gradients::of(&model, loss.backward());
        let model = optimizer.step(1e-5, model, grads)?;
        mesh.report()?;
        Ok::<_, burn_shard::Error>((model, start.elapsed().as_secs_f64()))
    };
    let mut optimizer = AdamWConfig::new().init();
    let (model, _) = step(Pretrained::open(model)?.load(&device)?, &mut optimizer)?;
    let (model, alone) = step(model, &mut optimizer)?;

    let start = Instant::now();
    checkpoints.save(2, &model, &optimizer)?;
    let synced = start.elapsed().as_secs_f64();

    let start = Instant::now();
    let saving =
        checkpoints.write_in_background(3, Snapshot::of(&model)?.with_optimizer(&optimizer)?);
    let pause = start.elapsed().as_secs_f64();
    let (_, beside) = step(model, &mut optimizer)?;
    saving.wait()?;
    Ok(json!({"synced": synced, "pause": pause, "step_alone": alone, "step_beside": beside}))
}

/// Writes a checkpoint in which each weight of another is ten times as long.
pub fn enlarge(checkpoint: &str, run: &str) -> Result<Value, Box<dyn Error>> {
    let (mut draft, mut bytes) = (Draft::default(), 0);
    for param in &Checkpoint::open(checkpoint)?.manifest().params {
        let (mut shape, dim) = (param.shape.clone(), param.shape.len() - 1);
        shape[0] *= 10;
        let (half, size) = (shape[dim] / 2, 2 * shape.iter().product::<usize>());
        let piece = |member| Piece {
            file: format!("model-{member}"),
            rows: member * half..(member + 1) * half,
            read: Box::new(move || Ok(Box::new(vec![0x3c_u8; size]))),
        };
        draft.add_tensor(
            &param.name,
            Dtype::F32,
            &shape,
            dim,
            vec![piece(0), piece(1)],
        );
        let mut record = ParamRecord::new(&param.name, shape, Dtype::F32);
        record.value = Some(param.name.clone());
        draft.manifest.params.push(record);
        bytes += 2 * size;
    }
    Run::new(run).save(1, draft, None)?;
    Ok(json!({"bytes": bytes}))
}
