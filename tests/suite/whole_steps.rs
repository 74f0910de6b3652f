//! A step happens whole or not at all.

use burn::{
    nn::{Linear, LinearConfig},
    optim::{AdamConfig, GradientsParams, LionConfig, MuonConfig, SgdConfig},
    prelude::*,
    tensor::{DType, FloatDType},
};
use burn_shard::{
    AdamWConfig, Checkpoint, Checkpoints, Ema, Error, Gradients, GroupConfig, Mesh, Mezo,
    NamedParams, Optimizer, Part, Policy, Snapshot,
};

use crate::support::*;

type Layers = Vec<Linear>;

const WIDTH: usize = 47;
const LAYERS: usize = 8;
const BYTES: usize = 4 * LAYERS * WIDTH * WIDTH;

fn layers() -> Layers {
    let layer = |_| LinearConfig::new(WIDTH, WIDTH).init(&plain());
    seeded((0..LAYERS).map(layer).collect())
}

fn loss(model: &Layers, x: Tensor<2>) -> Tensor<1> {
    let x = x.cast(model[0].weight.dtype());
    model
        .iter()
        .fold(x, |x, layer| layer.forward(x).tanh())
        .mean()
}

fn step(site: &Site, model: Layers, optimizer: &mut Optimizer) -> (Layers, Option<Error>) {
    let x = site.split(noise([4, WIDTH], 0, &site.device));
    let grads = Gradients::of(&model, loss(&model, x).backward());
    match optimizer.step(0.01, model, grads) {
        Ok(model) => (model, None),
        Err(rejected) => {
            let error = rejected.error().clone();
            (rejected.into_module(), Some(error))
        }
    }
}

/// From too little for a backward pass to more than any step needs.
fn limited_sites() -> impl Iterator<Item = (Site, u64)> {
    (4..=18).map(|halves| {
        let limit = (halves * BYTES / 2) as u64;
        let mesh = Mesh::cpu(3).unwrap().with_memory_limit(limit).unwrap();
        (Site::on(mesh, Policy::Stored), limit)
    })
}

#[track_caller]
fn assert_within(site: &Site, limit: u64) {
    for member in site.mesh.as_ref().unwrap().report().unwrap().members {
        assert!(member.peak_bytes <= limit / 3, "{member:?} of {limit}");
    }
}

#[test]
fn under_any_memory_limit_a_step_is_taken_or_leaves_all_as_it_was() {
    let masked = || {
        let mut model = layers();
        model
            .freeze_part(Part::of("3.weight").slice(0, ..9))
            .unwrap();
        model
    };
    let in_bf16 = || layers().map(&mut Cast(FloatDType::BF16));
    let lion = GroupConfig::new().with_optimizer(LionConfig::new().into());
    let cases: [(&dyn Fn() -> Layers, Optimizer, bool); 6] = [
        (&layers, adamw(), false),
        (&layers, adamw(), true),
        (&masked, adamw(), false),
        (&in_bf16, adamw(), false),
        (&layers, AdamConfig::new().into(), false),
        (&layers, adamw().with_group(regex("^[4-7]"), lion), false),
    ];
    for (case, (model, fresh, keeps_clone)) in cases.into_iter().enumerate() {
        let (free, mut optimizer) = (Site::mesh(3, Policy::Stored), fresh.clone());
        let mut want = vec![free.put(model())];
        (0..2).for_each(|taken| want.push(step(&free, want[taken].clone(), &mut optimizer).0));

        let mut outcomes = Vec::new();
        for (site, limit) in limited_sites() {
            let (mut model, mut optimizer, mut taken) = (site.put(model()), fresh.clone(), 0);
            for _ in 0..2 {
                let _clones = keeps_clone.then(|| (model.clone(), optimizer.clone()));
                let error;
                (model, error) = step(&site, model, &mut optimizer);
                match error {
                    Some(error) => assert_says(Err::<(), _>(error), "needs a memory limit"),
                    None => taken += 1,
                }
                assert!(
                    weights(&model) == weights(&want[taken]),
                    "case {case} within {limit}"
                );
            }
            assert_within(&site, limit);
            let folder = tempfile::tempdir().unwrap();
            Checkpoints::new(folder.path())
                .save(1, &model, &optimizer)
                .unwrap();
            if taken < 2 {
                // The state is that of the last good step too.
                let resumed = step(&free, free.put(model), &mut optimizer).0;
                assert!(
                    weights(&resumed) == weights(&want[taken + 1]),
                    "case {case} within {limit}"
                );
            }
            // The weights, their gradients and the moments, and no copy of any.
            assert!(
                case > 0 || taken == 2 || limit < 5 * BYTES as u64,
                "within {limit}"
            );
            outcomes.push(taken);
        }
        assert!(
            outcomes.contains(&0) && outcomes.contains(&2),
            "case {case}: {outcomes:?}"
        );
    }
}

#[test]
fn mezo_and_an_average_are_updated_whole_under_any_limit() {
    let mezo = |model: &mut Layers, site: &Site| {
        let x = noise([4, WIDTH], 0, &site.device).inner();
        Mezo::new(1).step(1, 0.01, model, |model| loss(model, x.clone()))
    };
    let free = Site::mesh(3, Policy::Stored);
    let (before, mut moved) = (weights(&layers()), free.put(layers()));
    let mut average = Ema::new(&moved).unwrap();
    mezo(&mut moved, &free).unwrap();
    average.update(0.5, &moved).unwrap();

    let mut outcomes = Vec::new();
    for (site, limit) in limited_sites().take(5) {
        let mut model = site.put(layers());
        // Each shares the weights, which an update must then copy.
        let (_clone, mut ema) = (model.clone(), Ema::new(&model).unwrap());
        let has_moved = mezo(&mut model, &site).is_ok();
        assert!(
            weights(&model)
                == if has_moved {
                    weights(&moved)
                } else {
                    before.clone()
                }
        );
        let has_followed = has_moved && ema.update(0.5, &model).is_ok();
        let want = if has_followed {
            weights(average.module())
        } else {
            before.clone()
        };
        assert!(weights(ema.module()) == want, "within {limit}");
        assert_within(&site, limit);
        outcomes.push((has_moved, has_followed));
    }
    outcomes.dedup();
    assert_eq!(outcomes, [(false, false), (true, false), (true, true)]);
}

/// Divides by a gradient, which may be zero.
#[derive(Clone)]
struct Reckless;

impl burn::optim::Optimizer for Reckless {
    type State<const D: usize> = <burn::optim::Sgd as burn::optim::Optimizer>::State<D>;

    fn step<const D: usize>(
        &self,
        _: f64,
        weight: Tensor<D>,
        grad: Tensor<D>,
        _: Option<Self::State<D>>,
    ) -> (Tensor<D>, Option<Self::State<D>>) {
        (weight / grad, None)
    }

    fn to_device<const D: usize>(state: Self::State<D>, _: &Device) -> Self::State<D> {
        state
    }
}

#[test]
fn a_rule_that_fails_on_one_weight_changes_none() {
    for site in [Site::plain(), Site::mesh(3, Policy::Stored)] {
        let on_last =
            |rule| adamw().with_group(regex("^output"), GroupConfig::new().with_optimizer(rule));
        for (mut optimizer, expected) in [
            (
                MuonConfig::new().into(),
                "`hidden.bias`: Muon cannot update it",
            ),
            (
                on_last(MuonConfig::new().into()),
                "`output.bias`: Muon cannot update it",
            ),
            (
                on_last(Optimizer::new(Reckless)),
                "`output.bias` would not be finite",
            ),
        ] {
            let model = site.mlp();
            let mut grads = model.gradients(site.batch(0));
            grads.write(&model, "output.bias", [0.0; 11]).unwrap();
            let rejected = optimizer.step(0.01, model, grads).unwrap_err();
            assert_says(Err::<(), _>(rejected.error()), expected);
            assert_eq!(weights(&rejected.into_module()), weights(&site.mlp()));
            assert_eq!(optimizer.grad_norm(), None);
        }
    }
}

fn now(model: &Normed) -> Named {
    weights(&model.valid())
}

fn good_step(site: &Site, model: Normed, optimizer: &mut Optimizer) -> Normed {
    let grads = model.gradients(site.batch(0));
    optimizer.step(0.05, model, grads).unwrap()
}

/// Each of `passes` uses the norm once, on a bad batch, before one backward pass.
fn rejected_step(site: &Site, model: Normed, passes: usize, bad: &dyn Fn() -> Tensor<2>) -> Normed {
    let pass = |_| model.norm.forward(model.layer.forward(bad())).mean();
    let mut grads = Gradients::of(
        &model,
        (0..passes)
            .map(pass)
            .reduce(Tensor::add)
            .unwrap()
            .backward(),
    );
    grads.merge(model.gradients(site.batch(1)));
    adamw().step(0.05, model, grads).unwrap_err().into_module()
}

#[test]
fn a_rejected_step_hands_back_the_running_statistics_of_the_last_good_one() {
    for site in [Site::plain(), Site::mesh(3, Policy::Stored)] {
        let nan = || site.batch(0) * f32::NAN;
        let outside = || {
            site.batch(0)
                .select(0, Tensor::from_ints([0, 99], &site.device))
        };
        let bad_batches: &[&dyn Fn() -> Tensor<2>] = match site.mesh {
            Some(_) => &[&nan, &outside],
            None => &[&nan],
        };
        site.mesh
            .iter()
            .for_each(|mesh| mesh.set_strict(false).unwrap());
        for bad in bad_batches {
            let assert_undone = |model: Normed, passes| {
                let before = now(&model);
                let model = rejected_step(&site, model, passes, bad);
                assert_eq!(now(&model), before);
                model
            };
            // No call of ours has seen this one.
            assert_undone(Normed::new(&site.device), 1);
            let (model, folder) = (
                assert_undone(site.put(Normed::new(&plain())), 2),
                tempfile::tempdir().unwrap(),
            );
            let model = assert_undone(good_step(&site, model, &mut adamw()), 3);
            let model = assert_undone(model, 2);
            Checkpoints::new(folder.path())
                .write(1, Snapshot::of(&model).unwrap())
                .unwrap();

            let mut model = good_step(&site, model, &mut adamw());
            Checkpoint::open(folder.path())
                .unwrap()
                .load_weights(&mut model)
                .unwrap();
            let mut model = assert_undone(model, 2);
            model.write_param("norm.running_var", [3.0; 13]).unwrap();
            let model = assert_undone(model, 2);

            let loss = model
                .norm
                .forward(model.layer.forward(site.batch(2)))
                .exp()
                .mean();
            let grads = GradientsParams::from_grads(loss.backward(), &model);
            assert_undone(SgdConfig::new().init().step(0.1, model, grads), 1);
        }
    }
}

#[test]
fn a_step_is_rejected_for_statistics_alone() {
    let site = Site::mesh(3, Policy::Stored);
    let model = good_step(&site, site.put(Normed::new(&plain())), &mut adamw());
    let (before, grads) = (now(&model), model.gradients(site.batch(0)));
    // A pass that is in no loss.
    model.norm.forward(Tensor::<2>::full(
        [4, 13],
        f32::INFINITY,
        (&site.device, DType::F32),
    ));
    let rejected = AdamWConfig::new()
        .init()
        .step(0.05, model, grads)
        .unwrap_err();
    assert!(matches!(rejected.error(), Error::NonFiniteUpdate { .. }));
    assert_eq!(now(&rejected.into_module()), before);
}
