//! A model with a moving average of its weights, trained by SAM over two micro-batches and with a
//! learning rate for each layer. It is killed on four members, and resumes on three.

mod killed;

use burn::{
    module::ParamGroup,
    nn::{Linear, LinearConfig},
    prelude::*,
    tensor::{Distribution, activation::relu},
};
use burn_shard::{
    AdamWConfig, Checkpoint, Ema, Gradients, GroupConfig, Mesh, NamedParams, Optimizer,
    Perturbation, Snapshot,
};

use killed::{Result, Training};

#[derive(Module, Debug)]
struct Model {
    hidden: Linear,
    head: Linear,
}

impl Model {
    /// The error in predicting the size of each input, against targets with this noise added.
    fn loss(&self, x: Tensor<2>, noise: Tensor<2>) -> Tensor<1> {
        let prediction = self.head.forward(relu(self.hidden.forward(x.clone())));
        (prediction - x.abs() - noise).square().mean()
    }
}

struct Averaged {
    model: Model,
    optimizer: Optimizer,
    ema: Ema<Model>,
    steps: u64,
}

fn normal(mesh: &Mesh) -> Tensor<2> {
    let device = mesh.device().autodiff();
    mesh.split(Tensor::random(
        [25, 3],
        Distribution::Normal(0.0, 1.0),
        &device,
    ))
}

impl Training for Averaged {
    const STEPS: u64 = 100;

    fn new(mesh: &Mesh) -> Result<Self> {
        let device = mesh.device().autodiff();
        let model = mesh.shard(Model {
            hidden: LinearConfig::new(3, 29).init(&device),
            head: LinearConfig::new(29, 3).init(&device),
        })?;
        let faster = GroupConfig::new().with_lr_scale(2.0);
        Ok(Self {
            optimizer: AdamWConfig::new()
                .init()
                .with_clip(1.0)
                .with_group(ParamGroup::from_predicate("head"), faster),
            ema: Ema::new(&model)?,
            model,
            steps: 0,
        })
    }

    fn step(mut self, mesh: &Mesh) -> Result<Self> {
        let micro_batches = [(); 2].map(|()| (normal(mesh), normal(mesh)));
        let pass = |model: &Model| {
            let mut grads = Gradients::new();
            for (x, noise) in micro_batches.clone() {
                grads.accumulate(model, (model.loss(x, noise) / 2).backward());
            }
            grads
        };
        let grads = Perturbation::sam().gradients(&mut self.model, pass)?;
        self.model = self.optimizer.step(0.03, self.model, grads)?;

        // The decay starts low, so that the average soon forgets the random start.
        self.steps += 1;
        let decay = (1 + self.steps) as f64 / (10 + self.steps) as f64;
        self.ema.update(decay.min(0.99), &self.model)?;
        Ok(self)
    }

    fn snapshot(&self) -> Result<Snapshot> {
        Ok(Snapshot::of(&self.model)?
            .with_optimizer(&self.optimizer)?
            .with_state(&self.steps)?
            .with_part("ema", Snapshot::of(self.ema.module())?)?)
    }

    fn load(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        checkpoint.load(&mut self.model, &mut self.optimizer)?;
        self.steps = checkpoint.state()?;
        Ok(checkpoint
            .part("ema")?
            .load_weights(self.ema.module_mut())?)
    }

    fn move_to(&mut self, device: &Device) -> Result<()> {
        self.model.move_to(device)?;
        Ok(self.ema.module_mut().move_to(device)?)
    }

    fn bits(&self) -> Result<Vec<u32>> {
        Ok([killed::bits(&self.model)?, killed::bits(self.ema.module())?].concat())
    }
}

fn main() -> Result<()> {
    killed::kill_and_resume::<Averaged>(4)?;
    let (trained, mesh) = killed::kill_and_resume::<Averaged>(3)?;
    let x = Tensor::random([1000, 3], Distribution::Normal(0.0, 1.0), &mesh.device());
    let evaluate = |model: &Model| model.loss(x.clone(), x.zeros_like()).into_scalar::<f32>();
    let (last, averaged) = (
        evaluate(&trained.model.valid()),
        evaluate(trained.ema.module()),
    );
    println!("the error is {last:.4} with the last weights, and {averaged:.4} with their average");
    assert!(averaged < last);
    Ok(())
}
