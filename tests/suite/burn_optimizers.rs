//! Frozen elements stay frozen under Burn's own optimizers.

use burn::{
    nn::{LinearConfig, LinearLayout},
    optim::{
        AdamWConfig, GradientsParams, LBFGSConfig, ModuleOptimizer, SgdConfig,
        momentum::MomentumConfig,
    },
    prelude::*,
};
use burn_shard::{Checkpoint, Checkpoints, NamedParams, Optimizer, Part, Policy, Snapshot};

use crate::support::*;

/// The rows of `output.weight` that are frozen, as elements.
const FROZEN: std::ops::Range<usize> = 22..66;

fn freeze(model: &mut Mlp) {
    model
        .freeze_part(Part::of("output.weight").slice(0, 2..6))
        .unwrap();
}

fn train(
    site: &Site,
    model: Mlp,
    optimizer: &mut ModuleOptimizer,
    steps: std::ops::Range<usize>,
) -> Mlp {
    steps.fold(model, |model, step| {
        let grads = GradientsParams::from_grads(model.loss(site.batch(step)).backward(), &model);
        optimizer.step(0.05, model, grads)
    })
}

/// `output.weight`, which must be the same however it is looked at.
#[track_caller]
fn seen(model: &Mlp) -> Vec<f32> {
    let used = |model: &Mlp| floats(&model.output.weight.val().into_data());
    let unmasked = || Mlp::new(&plain());
    let (mut from_checkpoint, folder) = (unmasked(), tempfile::tempdir().unwrap());
    Checkpoints::new(folder.path())
        .write(1, Snapshot::of(model).unwrap())
        .unwrap();
    Checkpoint::open(folder.path())
        .unwrap()
        .load_weights(&mut from_checkpoint)
        .unwrap();
    let mut masked = unmasked();
    freeze(&mut masked);
    let recorded = masked.load_record(model.clone().into_record());
    let mut moved = model.clone();
    moved.move_to(&plain()).unwrap();

    let want = used(model);
    assert_eq!(floats(&model.read_param("output.weight").unwrap()), want);
    let forked = model.clone().fork(&plain());
    let others = [
        from_checkpoint,
        recorded,
        moved,
        forked,
        model.valid(),
        model.clone().materialize(),
    ];
    for (index, other) in others.iter().enumerate() {
        assert_eq!(used(other), want, "view {index}");
    }
    want
}

fn decaying() -> AdamWConfig {
    AdamWConfig::new().with_weight_decay(0.5)
}

#[test]
fn neither_decay_nor_momentum_moves_a_frozen_element() {
    let momentum = SgdConfig::new().with_momentum(Some(MomentumConfig::new()));
    for site in [Site::plain(), Site::mesh(3, Policy::Stored)] {
        let pairs: [(_, Optimizer); 2] = [
            (decaying().init(), decaying().into()),
            (momentum.init(), momentum.clone().into()),
        ];
        for (mut burns, mut ours) in pairs {
            let mut model = train(&site, site.mlp(), &mut burns, 0..2);
            let mut want = site.train(site.mlp(), &mut ours, 0..2);
            freeze(&mut model);
            freeze(&mut want);
            let (earlier, before) = (model.clone(), seen(&model));

            let model = train(&site, model, &mut burns, 2..6);
            assert_eq!(seen(&model)[FROZEN], before[FROZEN]);
            assert_eq!(seen(&earlier), before);
            let want = site
                .train(want, &mut ours, 2..6)
                .read_param("output.weight")
                .unwrap();
            assert_close(
                &model.read_param("output.weight").unwrap(),
                &want,
                1e-5,
                "the rest",
            );
        }
    }
}

#[test]
fn edits_and_records_still_reach_frozen_elements() {
    for site in [Site::plain(), Site::mesh(3, Policy::Stored)] {
        let (mut model, mut optimizer) = (site.mlp(), decaying().init());
        freeze(&mut model);
        let (record, first) = (model.clone().into_record(), seen(&model));
        let assert_scaled = |model: &Mlp, scale: f32| {
            let want: Vec<_> = first[FROZEN].iter().map(|value| value * scale).collect();
            assert_eq!(seen(model)[FROZEN], want);
        };
        // A backward pass with no step after it.
        model.gradients(site.batch(0));
        model = model.map(&mut Halve);
        assert_scaled(&model, 0.5);
        model = train(&site, model, &mut optimizer, 0..2).map(&mut Halve);
        assert_scaled(&model, 0.25);
        model = train(&site, model.freeze().unfreeze(), &mut optimizer, 2..4);
        assert_scaled(&model, 0.25);
        model = model.load_record(record);
        assert_scaled(&model, 1.0);
        model = train(&site, model, &mut optimizer, 4..6);
        assert_scaled(&model, 1.0);
        model
            .edit_param("output.weight", |old: Tensor<2>| old * 4.0)
            .unwrap();
        assert_scaled(&train(&site, model, &mut optimizer, 6..8), 4.0);
    }
}

#[test]
fn a_weight_in_another_layout_keeps_its_frozen_elements_in_a_record() {
    let fresh = || {
        let mut layer = LinearConfig::new(5, 5)
            .with_layout(LinearLayout::Col)
            .init(&plain());
        layer.freeze_part(Part::of("weight").slice(0, ..2)).unwrap();
        layer
    };
    let layer = fresh();
    let before = floats(&layer.weight.val().into_data());
    let loss = layer.forward(noise([3, 5], 0, &plain())).sum();
    let grads = GradientsParams::from_grads(loss.backward(), &layer);
    let layer = decaying().init().step(0.1, layer, grads);
    let loaded = fresh().load_record(layer.clone().into_record());
    assert_eq!(
        loaded.weight.val().into_data(),
        layer.weight.val().into_data()
    );
    assert_eq!(floats(&loaded.weight.val().into_data())[..10], before[..10]);
}

/// Its mapper counts the elements that it has been shown.
#[test]
fn lbfgs_trains_the_rest() {
    let (site, mut model) = (Site::plain(), Mlp::new(&plain()));
    freeze(&mut model);
    let (before, first) = (seen(&model), model.loss(site.batch(0)).into_scalar::<f64>());
    let (model, _) = LBFGSConfig::new().init().step(0.5, model, |model: Mlp| {
        let loss = model.loss(site.batch(0));
        (
            loss.clone().into_scalar(),
            GradientsParams::from_grads(loss.backward(), &model),
        )
    });
    assert_eq!(seen(&model)[FROZEN], before[FROZEN]);
    assert!(model.loss(site.batch(0)).into_scalar::<f64>() < first / 10.0);
}
