//! A LoRA of a FLUX diffusion transformer, on a frozen bf16 base with each block recomputed. The run
//! moves to another mesh, is saved and resumed on a third, and matches diffusers with PEFT. Its adapter
//! is exported for diffusers, to the `.safetensors` file that is the first argument if there is one.
//! Last, the same steps run under autocast.

mod config;
mod layers;
mod model;
mod recording;

use std::{env, error::Error, path::PathBuf};

use burn::{
    module::{Lora, ParamGroup},
    prelude::*,
    store::PyTorchToBurnAdapter,
    tensor::{DType, FloatDType},
};
use burn_shard::{
    AdamWConfig, Checkpoint, Checkpoints, Gradients, Mesh, NamedParams, Optimizer, PyTorchExport,
    Storage, WeightFiles,
};

use config::FluxConfig;
use model::Flux;
use recording::{Batch, Recording, adapter_distance, path};

const STEPS: usize = 6;

/// Loads the base from diffusers' folder straight into bf16 shards, and gives it new fp32 adapters.
fn adapted(config: &FluxConfig, mesh: &Mesh) -> Result<Flux, Box<dyn Error>> {
    let mut base = Flux::new(config, &mesh.device().autodiff());
    base.freeze_as(ParamGroup::all(), Storage::Bf16)?;
    WeightFiles::open(path("transformer"))?
        .with_from_adapter(PyTorchToBurnAdapter)
        .load(&mut base)?;
    // With the timestep's embedder among them, the conditioning of every block needs a gradient.
    let targets = ParamGroup::from_any_predicates(vec!["transformer_blocks", "timestep_embedder"]);
    let lora = Lora::new(3, 5.0).set_param_group(targets);
    Ok(mesh.shard(base.apply_lora(lora))?)
}

fn adamw() -> Optimizer {
    let config = AdamWConfig::new().with_epsilon(1e-6).with_weight_decay(0.1);
    config.init().with_clip(1.0)
}

/// Flow matching: from a point on the line between an image and noise, the model is to predict that
/// line's direction. Returns the prediction and the loss.
fn flow_matching(model: &Flux, batch: Batch) -> (Tensor<3>, Tensor<1>) {
    let velocity = batch.noise - batch.latents.clone();
    let time = batch.conditions.time.clone().reshape([-1, 1, 1]);
    let prediction = model.forward(batch.latents + time * velocity.clone(), batch.conditions);
    let loss = (prediction.clone() - velocity).square().mean();
    (prediction, loss)
}

/// Returns the model, and adds each step's loss to `losses`.
fn train(
    mut model: Flux,
    optimizer: &mut Optimizer,
    batches: impl Iterator<Item = Batch>,
    losses: &mut Vec<f32>,
) -> Result<Flux, burn_shard::Error> {
    for batch in batches {
        let (_, loss) = flow_matching(&model, batch);
        let grads = Gradients::of(&model, loss.backward());
        model = optimizer.step(3e-3, model, grads)?;
        losses.push(loss.into_scalar());
    }
    Ok(model)
}

fn main() -> Result<(), Box<dyn Error>> {
    let config = FluxConfig::read(&path("transformer"))?;
    let recording = Recording::read(&config)?;
    let initial = WeightFiles::open(path("initial_lora.safetensors"))?;
    let run = tempfile::tempdir()?;
    let mut losses = Vec::new();

    let three = Mesh::cpu(3)?;
    let mut model = adapted(&config, &three)?;
    let mut optimizer = adamw();
    initial.load_adapter(&mut model)?;
    let batches = recording.batches(0..2, &three);
    model = train(model, &mut optimizer, batches, &mut losses)?;

    let two = Mesh::cpu(2)?;
    model.move_to(&two.device())?;
    let batches = recording.batches(2..4, &two);
    model = train(model, &mut optimizer, batches, &mut losses)?;
    Checkpoints::new(run.path()).save(4, &model, &optimizer)?;

    let four = Mesh::cpu(4)?;
    let mut model = adapted(&config, &four)?;
    let mut optimizer = adamw();
    Checkpoint::open(run.path())?.load(&mut model, &mut optimizer)?;
    let batches = recording.batches(4..STEPS, &four);
    model = train(model, &mut optimizer, batches, &mut losses)?;

    let error = recording.distance("losses", &losses.as_slice().into());
    println!("on 3, 2 and 4 members: losses {losses:.4?} are diffusers' within {error:.0e}");
    assert!(error < 1e-4);

    let table = model.param_table()?;
    let matrices = table.iter().filter(|row| row.shape.len() == 2);
    let (base, factors): (Vec<_>, Vec<_>) = matrices.partition(|row| row.frozen_elements > 0);
    assert!(base.iter().all(|row| row.dtype == DType::BF16));
    assert!(factors.iter().all(|row| row.dtype == DType::F32));
    println!(
        "{} frozen matrices are in bf16, and {} factors in fp32",
        base.len(),
        factors.len()
    );

    let (prediction, _) = flow_matching(&model.valid(), recording.batch(STEPS, &four));
    let error = recording.distance("prediction", &prediction.into_data());
    println!("the prediction for a new batch is diffusers' within {error:.0e}");
    assert!(error < 1e-3);

    let exported = env::args_os().nth(1).map(PathBuf::from);
    let exported = exported.unwrap_or(run.path().join("lora.safetensors"));
    PyTorchExport::new().save_diffusers_adapter(&model, "transformer", &exported)?;
    let trained = path("trained_lora.safetensors");
    let error = adapter_distance(&exported, &trained)?;
    let learnt = adapter_distance(&path("initial_lora.safetensors"), &trained)?;
    println!("the exported adapter has moved by {learnt:.2}, and is PEFT's within {error:.0e}");
    assert!(error < 1e-3 * learnt);

    let autocast = Mesh::cpu(3)?.with_autocast(FloatDType::BF16)?;
    let mut model = adapted(&config, &autocast)?;
    initial.load_adapter(&mut model)?;
    let mut losses = Vec::new();
    let batches = recording.batches(0..STEPS, &autocast);
    train(model, &mut adamw(), batches, &mut losses)?;
    let error = recording.distance("losses", &losses.as_slice().into());
    println!("under autocast to bf16: losses {losses:.4?} are those of fp32 within {error:.0e}");
    assert!(error < 2e-2);

    for mesh in [three, two, four, autocast] {
        assert!(mesh.report()?.fallbacks.is_empty());
    }
    Ok(())
}
