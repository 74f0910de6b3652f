//! Train a head over a frozen backbone on four members, resume on two, consolidate to one fp32 file,
//! and load that on a plain device through burn-store.

use burn::{
    module::ParamGroup,
    nn::{Linear, LinearConfig},
    prelude::*,
    store::{ModuleSnapshot, SafetensorsStore},
};
use burn_shard::{
    AdamWConfig, Checkpoint, Checkpoints, Consolidation, Error, FrozenSet, Gradients, Mesh,
    NamedParams, Optimizer,
};

#[derive(Module, Debug)]
struct Model {
    backbone: Linear,
    head: Linear,
}

impl Model {
    fn new(device: &Device) -> Self {
        Self {
            backbone: LinearConfig::new(1, 50).init(device),
            head: LinearConfig::new(50, 3).init(device),
        }
    }

    /// The error in fitting three curves.
    fn loss(&self) -> Tensor<1> {
        let x = Tensor::arange(-20..21, &self.devices()[0])
            .float()
            .reshape([41, 1])
            / 10.0;
        let curves = Tensor::cat(vec![x.clone().sin(), x.clone().cos(), x.clone().abs()], 1);
        (self.head.forward(self.backbone.forward(x).tanh()) - curves)
            .square()
            .mean()
    }

    fn fit(mut self, optimizer: &mut Optimizer, steps: usize) -> Result<Self, Error> {
        for _ in 0..steps {
            let grads = Gradients::of(&self, self.loss().backward());
            self = optimizer.step(0.02, self, grads)?;
        }
        Ok(self)
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let run = tempfile::tempdir()?;
    let checkpoints = Checkpoints::new(run.path().join("checkpoints")).with_keep(1);
    let loss = |model: &Model| model.loss().into_scalar::<f32>();

    let (four, mut optimizer) = (Mesh::cpu(4)?, AdamWConfig::new().init());
    let mut model = four.shard(Model::new(&four.device().autodiff()))?;
    model.freeze_matching(ParamGroup::from_predicate("backbone"))?;
    let (backbone, first) = (model.read_param("backbone.weight")?, loss(&model));
    let model = model.fit(&mut optimizer, 50)?;
    checkpoints.save(50, &model, &optimizer)?;
    println!("on four members: loss {first:.4} -> {:.4}", loss(&model));

    let (two, mut optimizer) = (Mesh::cpu(2)?, AdamWConfig::new().init());
    let mut model = Model::new(&two.device().autodiff());
    Checkpoint::open(run.path())?
        .with_frozen_set(FrozenSet::AsSaved)
        .load(&mut model, &mut optimizer)?;
    let resumed = loss(&model);
    let model = model.fit(&mut optimizer, 50)?;
    checkpoints.save(100, &model, &optimizer)?;
    println!("on two members:  loss {resumed:.4} -> {:.4}", loss(&model));

    Checkpoint::open(run.path())?.consolidate(run.path().join("fp32"), Consolidation::new())?;
    let mut plain = Model::new(&Device::flex());
    plain.load_from(&mut SafetensorsStore::from_file(
        run.path().join("fp32/model.safetensors"),
    ))?;
    let has_backbone = plain.read_param("backbone.weight")? == backbone;
    println!(
        "on one device:   loss {:.4}; the frozen backbone is bit-equal: {has_backbone}",
        loss(&plain)
    );
    assert!(has_backbone && loss(&plain) < first && (loss(&plain) - loss(&model)).abs() < 1e-5);
    Ok(())
}
