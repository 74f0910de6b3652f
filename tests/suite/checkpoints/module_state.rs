//! What a module is beyond its weights' values, and values that must not be saved.

use super::*;

#[test]
fn a_frozen_batch_norm_is_still_frozen_after_a_resume() {
    for site in [Site::plain(), Site::mesh(3, Policy::Stored)] {
        let fresh = || site.put(Normed::new(&plain()));
        let train = |model: Normed, optimizer: &mut Optimizer| {
            let grads = model.gradients(site.batch(0));
            optimizer.step(0.05, model, grads).unwrap()
        };
        let (mut model, mut optimizer) = (fresh(), adamw());
        let (unfrozen, _folder) = saved(with_optimizer(&model, &optimizer));
        model.freeze_matching(regex("norm")).unwrap();
        let model = train(model, &mut optimizer);
        // In inference every flag is off, but only for the time being.
        let (frozen, _folder) = saved(with_optimizer(&model.valid(), &optimizer));
        let want = state(&train(model, &mut optimizer), &optimizer);

        let mut model = fresh();
        let resume = |checkpoint: &Checkpoint, model: &mut Normed, optimizer: &mut Optimizer| {
            let checkpoint = checkpoint.clone().with_frozen_set(FrozenSet::AsSaved);
            checkpoint.load(model, optimizer).unwrap();
        };
        resume(&frozen, &mut model, &mut optimizer);
        let mut model = train(model, &mut optimizer);
        assert_eq!(state(&model, &optimizer), want);

        resume(&unfrozen, &mut model, &mut optimizer);
        let got = weights(&train(model, &mut optimizer).valid());
        assert_eq!(got, weights(&train(fresh(), &mut adamw()).valid()));
    }
}

#[test]
fn a_resume_asks_about_a_flag_that_differs_although_no_weight_does() {
    let fresh = || (Mlp::new(&plain()), DropoutConfig::new(0.5).init());
    let (mlp, dropout) = fresh();
    let (checkpoint, _folder) = saved(with_optimizer(&(mlp, dropout.freeze()), &adamw()));
    let mut model = fresh();
    assert_says(
        checkpoint.load(&mut model, &mut adamw()),
        "on in the module, and off in the checkpoint",
    );

    let drops = |model: &(Mlp, burn::nn::Dropout)| {
        floats(
            &model
                .1
                .forward(Tensor::<1>::ones([64], &plain()))
                .into_data(),
        )
        .contains(&0.0)
    };
    for (frozen, expected) in [(FrozenSet::AsInModule, true), (FrozenSet::AsSaved, false)] {
        checkpoint
            .clone()
            .with_frozen_set(frozen)
            .load(&mut model, &mut adamw())
            .unwrap();
        assert_eq!(drops(&model), expected);
    }
}

#[test]
fn an_adapter_of_another_scale_is_refused_by_every_load() {
    let site = Site::mesh(3, Policy::Stored);
    let adapted = |alpha| site.put(seeded(Mlp::new(&plain()).apply_lora(Lora::new(3, alpha))));
    let model = site.train(adapted(16.0), &mut adamw(), 0..1);
    let (whole, _folder) = saved(with_optimizer(&model, &adamw()));
    let (factors, _folder) = saved(Snapshot::of(&model).unwrap().without_frozen());

    let mut other = adapted(3.0);
    for result in [
        whole.load(&mut other, &mut adamw()),
        whole.load_weights(&mut other),
        factors.load_partial(&mut other, None).map(drop),
    ] {
        assert_says(result, "but 1 in the module");
    }
    assert_eq!(weights(&other), weights(&adapted(3.0)));

    let mut same = adapted(16.0);
    factors.load_partial(&mut same, None).unwrap();
    let loss = |model: &Mlp| model.loss(site.batch(1)).into_data();
    assert_eq!(loss(&same), loss(&model));
}

#[test]
fn a_tie_does_not_load_into_two_weights() {
    let weight = |seed| Param::from_tensor(noise([4, 3], seed, &plain()));
    let (checkpoint, _folder) = saved(Snapshot::of(&vec![weight(0); 2]).unwrap());
    let mut apart = vec![weight(1), weight(2)];
    assert_says(
        checkpoint.load_weights(&mut apart),
        "tied to `1` in the checkpoint",
    );
    apart.tie("0", "1").unwrap();
    checkpoint.load_weights(&mut apart).unwrap();
    assert_eq!(apart[1].val().into_data(), weight(0).val().into_data());
}

#[test]
fn a_save_refuses_what_is_not_finite_and_deletes_nothing() {
    for site in [Site::plain(), Site::mesh(3, Policy::Stored)] {
        let (folder, model) = (tempdir().unwrap(), site.put(Normed::new(&plain())));
        let checkpoints = Checkpoints::new(folder.path()).with_keep(1);
        checkpoints.save(1, &model, &adamw()).unwrap();

        model.gradients(site.batch(0) * f32::NAN);
        for step in [1, 2] {
            assert_says(
                checkpoints.save(step, &model, &adamw()),
                "has values that are not finite",
            );
        }
        let mask = Param::from_tensor(Tensor::<2>::full([4, 3], f32::NEG_INFINITY, &site.device));
        let mask = site.put(mask);
        let saving = checkpoints.write_in_background(2, Snapshot::of(&mask).unwrap());
        assert_says(saving.wait(), "not finite");
        assert_eq!(
            checkpoints
                .latest_intact(|fault| panic!("{fault}"))
                .unwrap()
                .unwrap()
                .step(),
            1
        );

        checkpoints
            .write(2, Snapshot::of(&mask.no_grad()).unwrap())
            .unwrap();
    }
}
