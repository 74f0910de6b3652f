//! Parameter groups, against the definitions of AdamW and SGD on the host.

use std::collections::HashMap;

use burn::{
    module::{Param, ParamGroup},
    optim::{SgdConfig, momentum::MomentumConfig},
    prelude::*,
};
use burn_shard::{
    AdamWConfig, Checkpoint, Checkpoints, Error, Gradients, GroupConfig, Mezo, NamedParams,
    Optimizer, Perturbation, Policy,
};

use crate::support::*;

const LR: f64 = 0.05;
const CLIP: f64 = 0.02;

fn momentum_sgd() -> Optimizer {
    let momentum = MomentumConfig::new().with_momentum(0.5).with_dampening(0.0);
    Optimizer::new(SgdConfig::new().with_momentum(Some(momentum)).build())
}

pub fn grouped() -> Optimizer {
    let slow = GroupConfig::new().with_lr_scale(0.1).with_weight_decay(2.0);
    let sgd = GroupConfig::new()
        .with_optimizer(momentum_sgd())
        .with_lr_scale(30.0);
    AdamWConfig::new()
        .with_weight_decay(0.5)
        .init()
        .with_clip(CLIP)
        .with_group(regex("hidden.bias"), slow)
        .with_group(regex("output.weight"), sgd)
}

/// What [`grouped`] means, element by element.
#[derive(Default)]
struct Definition {
    moments: HashMap<(String, usize), [f64; 2]>,
    time: i32,
}

impl Definition {
    fn step(&mut self, weights: &Named, grads: &Named) -> Named {
        let squares = grads.values().flat_map(|g| g.iter::<f64>()).map(|g| g * g);
        let scale = CLIP / (squares.sum::<f64>().sqrt() + 1e-6);
        assert!(scale < 1.0, "the clip is to matter");
        self.time += 1;
        let mut updated = Named::new();
        for (name, weight) in weights {
            let pairs = weight.iter::<f64>().zip(grads[name].iter::<f64>());
            let values = pairs
                .enumerate()
                .map(|(i, (w, g))| self.update(name, i, w, g * scale));
            updated.insert(
                name.clone(),
                TensorData::new(values.collect(), weight.shape().clone()),
            );
        }
        updated
    }

    fn update(&mut self, name: &str, index: usize, weight: f64, grad: f64) -> f32 {
        let [first, second] = self.moments.entry((name.to_owned(), index)).or_default();
        let (lr, decay) = match name {
            "output.weight" => {
                *first = 0.5 * *first + grad;
                return (weight - 30.0 * LR * *first) as f32;
            }
            "hidden.bias" => (0.1 * LR, 2.0),
            "hidden.weight" => (LR, 0.5),
            _ => (LR, 0.0),
        };
        *first = 0.9 * *first + 0.1 * grad;
        *second = 0.999 * *second + 0.001 * grad * grad;
        let mean = *first / (1.0 - 0.9f64.powi(self.time));
        let variance = *second / (1.0 - 0.999f64.powi(self.time));
        (weight * (1.0 - lr * decay) - lr * mean / (variance.sqrt() + 1e-8)) as f32
    }
}

#[test]
fn each_group_follows_its_own_rule_under_one_clip() {
    for site in Site::all() {
        let (mut model, mut optimizer) = (site.mlp(), grouped());
        let mut definition = Definition::default();
        for step in 0..4 {
            let grads = model.gradients(site.batch(step));
            let want = definition.step(&weights(&model), &gradients(&model, &grads));
            model = optimizer.step(LR, model, grads).unwrap();
            assert_all_close(&weights(&model), &want, 1e-6);
        }
        assert_eq!(
            optimizer.state_keys(&model, "hidden.bias").unwrap(),
            ["moment_1", "moment_2"]
        );
        assert_eq!(
            optimizer.state_keys(&model, "output.weight").unwrap().len(),
            1
        );
    }
}

#[test]
fn perturbations_compose_with_accumulation_and_groups() {
    let methods = [
        Perturbation::sam(),
        Perturbation::asam(),
        Perturbation::awp(),
        Perturbation::fgm(regex("weight")).with_eps(0.1),
        Perturbation::pgd(regex("hidden")).with_eps(0.2),
    ];
    let site = Site::mesh(3, Policy::Stored);
    for method in methods {
        let (mut model, mut optimizer) = (site.mlp(), grouped());
        let mut definition = Definition::default();
        for step in 0..2 {
            let mut whole = model.clone();
            whole.move_to(&plain()).unwrap();
            let batch = noise([10, 7], step, &plain());
            let want = method.gradients(&mut whole, |model| model.gradients(batch.clone()));
            let want = definition.step(&weights(&whole), &gradients(&whole, &want.unwrap()));

            let in_halves = |model: &Mlp| {
                let mut grads = Gradients::new();
                for half in noise([10, 7], step, &site.device).chunk(2, 0) {
                    grads.accumulate(model, (model.loss(site.split(half)) / 2).backward());
                }
                grads
            };
            let grads = method.gradients(&mut model, in_halves).unwrap();
            model = optimizer.step(LR, model, grads).unwrap();
            assert_all_close(&weights(&model), &want, 2e-5);
        }
    }
}

#[test]
fn mezo_takes_a_groups_rate_and_decay() {
    let site = Site::mesh(3, Policy::Stored);
    let config = GroupConfig::new().with_lr_scale(3.0).with_weight_decay(2.0);
    let mezo = Mezo::new(1)
        .with_weight_decay(0.5)
        .with_group(regex("^output"), config);
    let mut model = site.mlp();
    let before = weights(&model);
    let loss = |model: &Mlp| model.loss(site.batch(0).without_autodiff());
    let slope = mezo.step(1, LR, &mut model, loss).unwrap().slope;
    for (name, lr, decay) in [
        ("hidden.weight", LR, 0.5),
        ("hidden.bias", LR, 0.0),
        ("output.weight", 3.0 * LR, 2.0),
        ("output.bias", 3.0 * LR, 2.0),
    ] {
        let noise = mezo.direction(1, &model, name).unwrap();
        let pairs = before[name].iter::<f64>().zip(noise.iter::<f64>());
        let want = pairs.map(|(w, z)| (w - lr * (slope * z + decay * w)) as f32);
        let want = TensorData::new(want.collect(), noise.shape().clone());
        assert_close(&weights(&model)[name], &want, 1e-6, name);
    }
    let with_sgd = GroupConfig::new().with_optimizer(momentum_sgd());
    assert_says(
        Mezo::new(1)
            .with_group(regex("bias"), with_sgd)
            .check(&model),
        "no gradients",
    );
}

#[test]
fn one_checkpoint_resumes_every_group() {
    let (four, three) = (Site::mesh(4, Policy::Stored), Site::mesh(3, Policy::Stored));
    let (folder, mut optimizer) = (tempfile::tempdir().unwrap(), grouped());
    let mut model = four.train(four.mlp(), &mut optimizer, 0..2);
    Checkpoints::new(folder.path())
        .save(2, &model, &optimizer)
        .unwrap();
    model.move_to(&three.device).unwrap();
    let want = weights(&three.train(model, &mut optimizer, 2..4));

    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let (mut model, mut optimizer) = (three.mlp(), grouped());
    assert_says(
        checkpoint.load(&mut model, &mut adamw()),
        "`output.weight`: the checkpoint holds the state of Sgd",
    );
    checkpoint.load(&mut model, &mut optimizer).unwrap();
    assert_eq!(weights(&three.train(model, &mut optimizer, 2..4)), want);
}

#[test]
fn groups_that_make_no_sense_are_refused_and_change_nothing() {
    let site = Site::mesh(3, Policy::Stored);
    let config = GroupConfig::new;
    let with = |pattern, config| adamw().with_group(regex(pattern), config);
    let mut stepped = adamw();
    let model = site.train(site.mlp(), &mut stepped, 0..1);
    let as_sgd = || config().with_optimizer(momentum_sgd());
    for (mut optimizer, cause) in [
        (
            with("hidden", config()).with_group(regex("bias"), config()),
            "`hidden.bias`: groups 1 and 2 both claim it",
        ),
        (with("hiden", config()), "no parameter matches `hiden`"),
        (
            with("hidden", config().with_lr_scale(-1.0)),
            "scale cannot be -1",
        ),
        (
            with("hidden", config().with_lr_scale(f64::NAN)),
            "scale cannot be NaN",
        ),
        (
            with("hidden", config().with_weight_decay(-1.0)),
            "decay cannot be -1",
        ),
        (
            with("hidden", as_sgd().with_weight_decay(0.1)),
            "decay of Burn's Sgd",
        ),
        (
            with("hidden", config().with_optimizer(adamw())),
            "cannot have a clip",
        ),
        (
            stepped.with_group(regex("hidden"), as_sgd()),
            "has the state of FusedAdamW, but is now to be updated by Sgd",
        ),
    ] {
        let rejected = optimizer.step(LR, model.clone(), model.gradients(site.batch(0)));
        let rejected = rejected.unwrap_err();
        assert!(rejected.to_string().contains(cause), "{rejected}");
        assert_eq!(weights(&rejected.into_module()), weights(&model));
    }
}

#[test]
fn two_groups_cannot_claim_a_tied_weight_by_its_two_names() {
    let weight = Param::from_tensor(noise([5, 3], 1, &plain()));
    let tied = vec![weight.clone(), weight];
    let first = adamw().with_group(ParamGroup::from_path("0"), GroupConfig::new());
    assert_eq!(first.check(&tied), Ok::<_, Error>(()));
    let both = first.with_group(ParamGroup::from_path("1"), GroupConfig::new());
    assert_says(both.check(&tied), "both claim it (it is tied to `1`)");
}
