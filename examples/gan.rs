//! A GAN, whose two models, two optimizers, scheduler and random state are one checkpoint. It is killed
//! on four members, and resumes on three.

mod killed;

use burn::{
    lr_scheduler::{linear::LinearLrSchedulerConfig, module_lr_scheduler::ModuleLrScheduler},
    nn::{Linear, LinearConfig},
    prelude::*,
    tensor::{
        Distribution,
        activation::{log_sigmoid, relu},
    },
};
use burn_shard::{AdamWConfig, Checkpoint, Gradients, Mesh, NamedParams, Optimizer, Snapshot};

use killed::{Result, Training};

/// The real points are spread normally around (2, 2).
const CENTRE: f64 = 2.0;

#[derive(Module, Debug)]
struct Mlp {
    hidden: Linear,
    output: Linear,
}

impl Mlp {
    fn new(inputs: usize, outputs: usize, device: &Device) -> Self {
        Self {
            hidden: LinearConfig::new(inputs, 29).init(device),
            output: LinearConfig::new(29, outputs).init(device),
        }
    }

    fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        self.output.forward(relu(self.hidden.forward(x)))
    }
}

struct Gan {
    generator: Mlp,
    critic: Mlp,
    generator_optimizer: Optimizer,
    critic_optimizer: Optimizer,
    scheduler: ModuleLrScheduler,
}

impl Gan {
    fn generate(&self, mesh: &Mesh) -> Tensor<2> {
        self.generator.forward(normal(5, 0.0, mesh))
    }
}

/// A batch of points with this many coordinates.
fn normal(width: usize, centre: f64, mesh: &Mesh) -> Tensor<2> {
    let distribution = Distribution::Normal(centre, 0.5);
    mesh.split(Tensor::random(
        [50, width],
        distribution,
        &mesh.device().autodiff(),
    ))
}

impl Training for Gan {
    const STEPS: u64 = 150;

    fn new(mesh: &Mesh) -> Result<Self> {
        let device = mesh.device().autodiff();
        let adam = AdamWConfig::new().with_beta_1(0.5);
        Ok(Self {
            generator: mesh.shard(Mlp::new(5, 2, &device))?,
            critic: mesh.shard(Mlp::new(2, 1, &device))?,
            generator_optimizer: adam.init(),
            critic_optimizer: adam.init(),
            scheduler: LinearLrSchedulerConfig::new(2e-2, 1e-3, Self::STEPS as usize).init()?,
        })
    }

    fn step(mut self, mesh: &Mesh) -> Result<Self> {
        let lr = self.scheduler.step().base();

        let real = self.critic.forward(normal(2, CENTRE, mesh));
        let fake = self.critic.forward(self.generate(mesh).detach());
        let loss = -(log_sigmoid(real) + log_sigmoid(-fake)).mean();
        let grads = Gradients::of(&self.critic, loss.backward());
        self.critic = self.critic_optimizer.step(lr, self.critic, grads)?;

        let loss = -log_sigmoid(self.critic.forward(self.generate(mesh))).mean();
        let grads = Gradients::of(&self.generator, loss.backward());
        self.generator = self.generator_optimizer.step(lr, self.generator, grads)?;
        Ok(self)
    }

    fn snapshot(&self) -> Result<Snapshot> {
        let generator = Snapshot::of(&self.generator)?.with_optimizer(&self.generator_optimizer)?;
        let critic = Snapshot::of(&self.critic)?.with_optimizer(&self.critic_optimizer)?;
        Ok(Snapshot::new()
            .with_part("generator", generator)?
            .with_part("critic", critic)?
            .with_scheduler(&self.scheduler)?)
    }

    fn load(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let (generator, critic) = (checkpoint.part("generator")?, checkpoint.part("critic")?);
        generator.load(&mut self.generator, &mut self.generator_optimizer)?;
        critic.load(&mut self.critic, &mut self.critic_optimizer)?;
        Ok(checkpoint.load_scheduler(&mut self.scheduler)?)
    }

    fn move_to(&mut self, device: &Device) -> Result<()> {
        self.generator.move_to(device)?;
        Ok(self.critic.move_to(device)?)
    }

    fn bits(&self) -> Result<Vec<u32>> {
        Ok([killed::bits(&self.generator)?, killed::bits(&self.critic)?].concat())
    }
}

fn main() -> Result<()> {
    killed::kill_and_resume::<Gan>(4)?;
    let (gan, mesh) = killed::kill_and_resume::<Gan>(3)?;
    let centre: f64 = gan.generate(&mesh).mean().into_scalar();
    println!("the generated points lie around {centre:.2}, and the real ones around {CENTRE}");
    assert!((centre - CENTRE).abs() < 0.5);
    Ok(())
}
