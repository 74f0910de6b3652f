//! Several modules, optimizers and schedulers in one checkpoint.

use burn::{
    lr_scheduler::{
        cosine::CosineAnnealingLrSchedulerConfig, exponential::ExponentialLrSchedulerConfig,
        module_lr_scheduler::ModuleLrScheduler,
    },
    tensor::Distribution,
};
use burn_shard::WeightFiles;

use super::*;
use crate::groups::grouped;

fn cosine() -> ModuleLrScheduler {
    CosineAnnealingLrSchedulerConfig::new(0.05, 9)
        .init()
        .unwrap()
}

/// Two models with the same names, of which one has two optimizers.
pub(super) struct Pair {
    models: [Mlp; 2],
    optimizers: [Optimizer; 3],
    scheduler: ModuleLrScheduler,
}

impl Pair {
    pub fn new(site: &Site) -> Self {
        Self {
            models: [site.mlp(), site.mlp()],
            optimizers: [adamw(), grouped(), adamw()],
            scheduler: cosine(),
        }
    }

    pub fn train(mut self, site: &Site, steps: usize) -> Self {
        for _ in 0..steps {
            let lr = self.scheduler.step().base();
            for (optimizer, index) in self.optimizers.iter_mut().zip([0, 1, 1]) {
                let batch = Tensor::random([5, 7], Distribution::Default, &site.device);
                let model = self.models[index].clone();
                let grads = model.gradients(site.split(batch));
                self.models[index] = optimizer.step(lr, model, grads).unwrap();
            }
        }
        self
    }

    pub fn snapshot(&self) -> Result<Snapshot, Error> {
        let [actor, critic] = [0, 1].map(|i| with_optimizer(&self.models[i], &self.optimizers[i]));
        Snapshot::new()
            .with_part("actor", actor.with_state(&"the actor's".to_owned())?)?
            .with_part("critic", critic)?
            .with_part(
                "second",
                Snapshot::new().with_optimizer(&self.optimizers[2])?,
            )?
            .with_scheduler(&self.scheduler)?
            .with_state(&[3, 1250])
    }

    pub fn load(site: &Site, checkpoint: &Checkpoint) -> Result<Self, Error> {
        let mut pair = Self::new(site);
        let ([actor, critic], optimizers) = (&mut pair.models, &mut pair.optimizers);
        checkpoint.part("actor")?.load(actor, &mut optimizers[0])?;
        checkpoint
            .part("critic")?
            .load(critic, &mut optimizers[1])?;
        checkpoint
            .part("second")?
            .load_optimizer(critic, &mut optimizers[2])?;
        checkpoint.load_scheduler(&mut pair.scheduler)?;
        Ok(pair)
    }

    pub fn state(&self) -> [Named; 3] {
        [(0, 0), (1, 1), (1, 2)]
            .map(|(model, own)| state(&self.models[model], &self.optimizers[own]))
    }
}

#[test]
fn all_parts_resume_with_the_schedule_and_the_random_draws() {
    let site = Site::mesh(3, Policy::Stored);
    let pair = Pair::new(&site).train(&site, 2);
    let (checkpoint, _folder) = saved(pair.snapshot().unwrap());
    let (at_save, at_end) = (pair.state(), pair.train(&site, 2).state());

    site.device.seed(99);
    assert_eq!(
        Pair::load(&site, &checkpoint)
            .unwrap()
            .train(&site, 2)
            .state(),
        at_end
    );
    for elsewhere in Site::all() {
        assert_eq!(
            Pair::load(&elsewhere, &checkpoint).unwrap().state(),
            at_save
        );
    }
    assert!(checkpoint.parts().eq(["actor", "critic", "second"]));
    assert_eq!(checkpoint.state(), Ok([3, 1250]));
    let actor = checkpoint.part("actor").unwrap();
    assert_eq!(
        (actor.step(), actor.state()),
        (1, Ok("the actor's".to_owned()))
    );
}

#[test]
fn a_part_loads_and_consolidates_alone_while_damage_to_any_spoils_the_whole() {
    let site = Site::mesh(4, Policy::Stored);
    let pair = Pair::new(&site).train(&site, 1);
    let (checkpoint, folder) = saved(pair.snapshot().unwrap());
    let checkpoints = Checkpoints::new(folder.path());
    let later = checkpoints.write(2, pair.snapshot().unwrap()).unwrap();
    fs::remove_file(later.join("actor.model-2.safetensors")).unwrap();

    let damaged = Checkpoint::open(&later).unwrap();
    assert_says(damaged.verify(), "actor.model-2.safetensors: is missing");
    let latest = checkpoints.latest_intact(drop).unwrap().unwrap();
    assert_eq!(latest.folder(), checkpoint.folder());

    let (critic, out) = (
        damaged.part("critic").unwrap(),
        folder.path().join("critic"),
    );
    critic.consolidate(&out, Consolidation::new()).unwrap();
    let mut models = [(); 3].map(|()| lazy_mlp(&plain()));
    critic.load_weights(&mut models[0]).unwrap();
    models[1]
        .load_from(&mut SafetensorsStore::from_file(
            out.join("model.safetensors"),
        ))
        .unwrap();
    WeightFiles::open(&out)
        .unwrap()
        .load(&mut models[2])
        .unwrap();
    for model in &models {
        assert_eq!(weights(model), weights(&pair.models[1]));
    }
}

#[test]
fn mistakes_with_parts_name_the_parts_that_there_are() {
    let site = Site::plain();
    let pair = Pair::new(&site).train(&site, 1);
    let (checkpoint, folder) = saved(pair.snapshot().unwrap());
    let choose = "holds no module outside its parts: choose one of `actor`, `critic`, `second`";
    assert_says(checkpoint.load_weights(&mut site.mlp()), choose);
    assert_says(
        checkpoint.consolidate(folder.path().join("out"), Consolidation::new()),
        choose,
    );
    assert_says(
        checkpoint.part("Actor"),
        "has no part `Actor`, but `actor`, `critic`",
    );
    let actor = checkpoint.part("actor").unwrap();
    assert_says(
        actor.load_scheduler(&mut cosine()),
        "the part `actor` holds no scheduler",
    );
    let mut other_kind = ExponentialLrSchedulerConfig::new(0.1, 0.9).init().unwrap();
    assert_says(
        checkpoint.load_scheduler(&mut other_kind),
        "a scheduler of another kind",
    );
    let loaded = actor.load_optimizer(&mut Normed::new(&plain()), &mut adamw());
    assert_says(loaded, "unexpected: `hidden.bias`");

    let with = |name: &str| pair.snapshot()?.with_part(name, Snapshot::new());
    for name in ["", "../up", "a.b", "é", &"x".repeat(65)] {
        assert_says(with(name), "needs a name of 1 to 64");
    }
    assert_says(with("ACTOR"), "is in the snapshot already");
    assert_says(
        Snapshot::new().with_part("all", pair.snapshot().unwrap()),
        "parts of its own",
    );
    assert_says(
        pair.snapshot().unwrap().with_scheduler(&cosine()),
        "holds one scheduler",
    );
}
