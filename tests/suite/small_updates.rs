//! No update vanishes, in a weight that is held in half precision or on the way from a config.

use burn::{
    grad_clipping::GradientClippingConfig,
    module::Param,
    optim::{AdamConfig, GradientsParams, SgdConfig},
    prelude::*,
    tensor::FloatDType::{BF16, F16, F32},
};
use burn_shard::{Checkpoint, Checkpoints, Gradients, Mezo, NamedParams, Optimizer, Part, Policy};

use crate::support::*;

type Weights = Vec<Param<Tensor<2>>>;

fn ones() -> Weights {
    vec![Param::from_tensor(Tensor::ones([5, 7], &plain()))]
}

fn train(model: Weights, optimizer: &mut Optimizer, steps: usize) -> Weights {
    (0..steps).fold(model, |model, _| {
        let grads = Gradients::of(&model, model[0].val().sum().backward());
        optimizer.step(1e-3, model, grads).unwrap()
    })
}

#[test]
fn a_weight_in_bf16_is_its_twin_in_f32_rounded() {
    let sites = [
        Site::plain(),
        Site::mesh(3, Policy::Stored),
        Site::mesh(4, Policy::Whole),
    ];
    for fresh in [adamw(), SgdConfig::new().into(), AdamConfig::new().into()] {
        let edit = |model: &mut Weights| {
            model
                .write_param(Part::of("0").slice(0, ..1), [[2.0; 7]])
                .unwrap();
            model.freeze_part(Part::of("0").slice(0, 1..2)).unwrap();
        };
        let mut optimizer = fresh.clone();
        let mut want = train(ones(), &mut optimizer, 21);
        edit(&mut want);
        let want = train(want, &mut optimizer, 29)[0]
            .val()
            .cast(BF16)
            .into_data();
        assert!(floats(&want)[34] < 0.96);

        for site in &sites {
            let (mut optimizer, folder) = (fresh.clone(), tempfile::tempdir().unwrap());
            let model = train(site.put(ones().map(&mut Cast(BF16))), &mut optimizer, 21);
            Checkpoints::new(folder.path())
                .save(21, &model, &optimizer)
                .unwrap();
            let (mut model, mut optimizer) = (site.put(ones().map(&mut Cast(BF16))), fresh.clone());
            Checkpoint::open(folder.path())
                .unwrap()
                .load(&mut model, &mut optimizer)
                .unwrap();
            edit(&mut model);
            assert_eq!(
                train(model, &mut optimizer, 29).read_param("0").unwrap(),
                want
            );
        }
    }
}

#[test]
fn gradients_in_bf16_add_up_in_f32() {
    let (model, mut grads) = (ones().map(&mut Cast(BF16)), Gradients::new());
    for _ in 0..512 {
        grads.accumulate(&model, model[0].val().sum().backward());
    }
    assert_eq!(floats(&grads.read(&model, "0").unwrap()), [512.0; 35]);
}

#[test]
fn what_would_vanish_in_half_precision_is_refused() {
    let model = ones().map(&mut Cast(F16));
    let grads = Gradients::of(&model, model[0].val().sum().backward());
    assert_says(adamw().step(1e-3, model, grads), "`0`: it is in F16");

    let mut model = ones().map(&mut Cast(BF16));
    let stepped = Mezo::new(0).step(1, 1e-3, &mut model, |model| model[0].val().sum().cast(F32));
    assert_says(stepped, "`0`: it is in half precision");
}

#[test]
fn an_optimizer_from_a_config_clips_as_burn_does() {
    let site = Site::mesh(3, Policy::Stored);
    for clipping in [
        GradientClippingConfig::Norm(1e-2),
        GradientClippingConfig::Value(1e-3),
    ] {
        let config = SgdConfig::new().with_gradient_clipping(Some(clipping));
        let model = Mlp::new(&plain());
        let grads =
            GradientsParams::from_grads(model.loss(Site::plain().batch(0)).backward(), &model);
        let want = weights(&config.init().step(0.05, model, grads));

        let got = |mut optimizer| weights(&site.train(site.mlp(), &mut optimizer, 0..1));
        assert_all_close(&got(Optimizer::from(config)), &want, 1e-7);
        assert_ne!(got(Optimizer::from(SgdConfig::new())), want);
    }
}
