//! Clones of a `Param`, which are one weight or two.

use burn::{
    module::Param,
    nn::{Linear, LinearConfig},
    prelude::*,
};
use burn_shard::{
    AdamWConfig, Checkpoint, Checkpoints, Error, Gradients, Mesh, NamedParams, Optimizer, Part,
    Policy, Snapshot,
};

use crate::support::*;

#[derive(Module, Debug)]
struct Pair {
    live: Mlp,
    copy: Mlp,
}

impl Pair {
    fn of(live: Mlp) -> Self {
        let copy = live.clone();
        Self { live, copy }
    }

    /// As with an EMA or a target network, the copy is a step behind.
    fn apart(site: &Site) -> Self {
        let copy = site.mlp();
        let live = site.train(copy.clone(), &mut adamw(), 0..1);
        Self { live, copy }
    }
}

#[track_caller]
fn assert_shared_id<T>(result: Result<T, Error>, name: &str, wanted: &str) {
    let Err(error) = result else {
        panic!("the clones were taken for one weight");
    };
    assert_says(Err::<(), _>(&error), "`untie`");
    let Error::SharedId {
        first,
        second,
        difference,
        ..
    } = error
    else {
        panic!("{error}");
    };
    assert_eq!(
        (first, second, difference),
        (format!("live.{name}"), format!("copy.{name}"), wanted)
    );
}

#[test]
fn clones_that_have_come_apart_are_refused_by_both_names() {
    for site in [Site::plain(), Site::mesh(3, Policy::Stored)] {
        let (mut pair, other) = (Pair::apart(&site), Mesh::cpu(2).unwrap());
        let before = weights(&pair);
        for result in [
            pair.param_table().map(drop),
            pair.read_param("copy.output.bias").map(drop),
            pair.write_param("copy.output.bias", [0.0; 11]),
            pair.freeze_matching(regex("^copy")),
            pair.move_to(&other.device()),
            other.shard(pair.clone()).map(drop).map_err(Error::from),
            Snapshot::of(&pair).map(drop),
        ] {
            assert_shared_id(result, "hidden.weight", "value");
        }
        assert_eq!(weights(&pair), before);
    }
}

#[test]
fn an_untied_copy_keeps_its_values_through_a_move_and_a_checkpoint() {
    let (mut pair, folder) = (Pair::apart(&Site::plain()), tempfile::tempdir().unwrap());
    let before = weights(&pair);
    pair.untie(regex("^copy")).unwrap();
    let (site, other) = (Site::mesh(3, Policy::Stored), Site::mesh(4, Policy::Whole));
    let pair = site.put(pair);
    for (name, want) in &before {
        assert_eq!(&pair.read_param(name.as_str()).unwrap(), want);
    }

    let saved = Checkpoints::new(folder.path()).write(1, Snapshot::of(&pair).unwrap());
    let checkpoint = Checkpoint::open(saved.unwrap()).unwrap();
    let mut loaded = Pair::of(other.mlp());
    assert_says(checkpoint.load_weights(&mut loaded), "`untie`");
    loaded.untie(regex("^copy")).unwrap();
    checkpoint.load_weights(&mut loaded).unwrap();
    assert_eq!(weights(&loaded), before);
}

#[test]
fn a_frozen_teacher_leaves_its_student_trainable() {
    let site = Site::mesh(3, Policy::Stored);
    let lazy = Mlp {
        hidden: LinearConfig::new(7, 13).init(&plain()),
        output: LinearConfig::new(13, 11).init(&plain()),
    };
    for live in [Mlp::new(&plain()), lazy] {
        let copy = live.clone().no_grad();
        let mut pair = Pair { live, copy };
        assert_says(pair.move_to(&site.device), "call `untie`");

        pair.untie(regex("^copy")).unwrap();
        let pair = site.put(pair);
        let before = weights(&pair.copy);
        let want = site.train(pair.live.clone(), &mut adamw(), 0..1);
        let loss = pair.live.loss(site.batch(0)) + pair.copy.loss(site.batch(1));
        let grads = Gradients::of(&pair, loss.backward());
        let pair = adamw().step(0.05, pair, grads).unwrap();
        assert_eq!(weights(&pair.copy), before);
        assert_ne!(weights(&pair.live), before);
        assert_all_close(&weights(&pair.live), &weights(&want), 1e-6);
    }
}

#[test]
fn a_target_network_from_valid_is_never_trained() {
    for site in Site::all() {
        let live = site.mlp();
        let copy = live.valid();
        let (mut pair, before) = (Pair { live, copy }, weights(&site.mlp()));
        let grads = |pair: &Pair| pair.live.gradients(site.batch(0));
        let refused = adamw().step(1e-2, pair.clone(), grads(&pair));
        assert_says(refused, "differ in whether they take gradients");

        pair.untie(regex("^copy")).unwrap();
        let pair = adamw().step(1e-2, pair.clone(), grads(&pair)).unwrap();
        assert_eq!(weights(&pair.copy), before);
        assert_ne!(weights(&pair.live), before);
    }
}

#[test]
fn a_mask_on_one_clone_is_a_difference_too() {
    let mut pair = Pair::of(Mlp::new(&plain()));
    let rows = Part::of("output.weight").slice(0, 0..2);
    pair.copy.freeze_part(rows).unwrap();
    assert_shared_id(pair.param_table(), "output.weight", "what is frozen");
}

#[test]
fn untied_clones_have_gradients_of_their_own() {
    let site = Site::mesh(3, Policy::Stored);
    let mut pair = Pair::of(site.mlp());
    pair.untie(regex("^copy")).unwrap();
    let loss = pair.live.loss(site.batch(0)) + pair.copy.loss(site.batch(1));
    let grads = Gradients::of(&pair, loss.backward());
    let (reference, alone) = (Site::plain(), Mlp::new(&plain()));
    for (seed, part) in [&pair.live, &pair.copy].into_iter().enumerate() {
        let want = gradients(&alone, &alone.gradients(reference.batch(seed)));
        assert_all_close(&gradients(part, &grads), &want, 1e-6);
    }
}

#[test]
fn a_copy_keeps_the_ties_within_it() {
    let weight = Param::from_tensor(noise([4, 3], 0, &plain()));
    let mut copies = vec![vec![weight; 2]; 2];
    copies.untie(regex(r"^1\.")).unwrap();
    let table = copies.param_table().unwrap();
    let names = table.iter().map(|row| [&row.name, &row.aliases[0]]);
    assert_eq!(Vec::from_iter(names), [["0.0", "0.1"], ["1.0", "1.1"]]);
}

#[test]
fn tie_makes_one_weight_of_two_that_fit() {
    let layer = |outputs| LinearConfig::new(4, outputs).init(&plain());
    let mut layers: Vec<Linear> = seeded(vec![layer(3), layer(3), layer(5)]);
    layers.tie("0.weight", "1.weight").unwrap();
    let values = weights(&layers);
    assert_eq!(values["1.weight"], values["0.weight"]);
    assert_eq!(layers.param_table().unwrap()[0].aliases, ["1.weight"]);

    assert_says(layers.tie("0.weight", "2.weight"), "[4, 5]");
    assert_says(layers.tie("0.weight", "0.weight"), "to itself");
    assert_says(layers.untie(regex("nothing")), "no parameter matches");
    assert_eq!(weights(&layers), values);
}

#[test]
fn an_optimizer_keeps_to_its_module_until_it_is_handed_over() {
    let burns = Optimizer::new(burn::optim::AdamConfig::new().build());
    for mut optimizer in [AdamWConfig::new().init(), burns] {
        let site = Site::mesh(3, Policy::Stored);
        let want = site.train(site.mlp(), &mut optimizer.clone(), 0..3);
        let first = site.train(site.mlp(), &mut optimizer, 0..1);
        let mut rebuilt = site.mlp();
        for (name, values) in weights(&first) {
            rebuilt.write_param(name.as_str(), values).unwrap();
        }
        let grads = rebuilt.gradients(site.batch(1));
        let refused = optimizer.step(0.05, rebuilt.clone(), grads);
        assert_says(refused, "`hidden.weight`: the optimizer holds state");

        // A record brings its own ids, but the module stays the same one.
        let reloaded = first.load_record(rebuilt.clone().into_record());
        let reloaded = site.train(reloaded, &mut optimizer.clone(), 1..3);
        assert_eq!(weights(&reloaded), weights(&want));
        optimizer.hand_over();
        let rebuilt = site.train(rebuilt, &mut optimizer, 1..3);
        assert_eq!(weights(&rebuilt), weights(&want));
    }
}

#[test]
fn a_submodule_cloned_beside_itself_is_refused_until_it_is_tied_or_untied() {
    for site in [Site::plain(), Site::mesh(3, Policy::Stored)] {
        let (pair, before) = (Pair::of(site.mlp()), weights(&site.mlp()));
        let step = |pair: Pair| {
            let grads = Gradients::of(&pair, pair.live.loss(site.batch(0)).backward());
            adamw().step(0.05, pair, grads)
        };
        assert_says(step(pair.clone()), r#"call `tie("live", "copy")`"#);
        assert_says(pair.clone().freeze_matching(regex("^copy")), "call `untie`");
        let want = weights(&site.train(site.mlp(), &mut adamw(), 0..1));

        let (mut tied, mut untied) = (pair.clone(), pair);
        tied.tie("live", "copy").unwrap();
        untied.untie(regex("^copy")).unwrap();
        let [tied, untied] = [tied, untied].map(|pair| step(pair).unwrap());
        assert_eq!(
            [weights(&tied.live), weights(&tied.copy)],
            [want.clone(), want.clone()]
        );
        assert_eq!(
            [weights(&untied.live), weights(&untied.copy)],
            [want, before]
        );
        assert_says(vec![tied; 2].param_table(), "`1` is a clone of `0`");
    }
}

#[test]
fn each_use_of_a_repeated_layer_is_declared_and_one_shared_weight_needs_nothing() {
    let layer = || LinearConfig::new(4, 4).init(&plain());
    let mut repeated = vec![layer(); 11];
    for other in 1..11 {
        assert_says(
            repeated.param_table(),
            &format!("`{other}` is a clone of `0`"),
        );
        repeated.tie("0", &other.to_string()).unwrap();
    }
    assert_eq!(repeated.param_table().unwrap().len(), 2);

    let mut sharing = vec![layer(), layer()];
    sharing[1].weight = sharing[0].weight.clone();
    assert_eq!(sharing.param_table().unwrap()[0].aliases, ["1.weight"]);
    sharing[1].bias = None;
    assert_says(sharing.tie("0", "1"), "does not have the same parameters");
}

#[test]
fn an_untied_teacher_has_running_statistics_of_its_own() {
    for site in [Site::plain(), Site::mesh(3, Policy::Stored)] {
        let student = site.put(Normed::new(&plain()));
        let (mut teacher, mut both) = (student.clone(), vec![student.clone(); 2]);
        teacher.untie(regex("")).unwrap();
        both.untie(regex(r"^1\.")).unwrap();
        let now = |model: &Normed| weights(&model.valid());
        let (before, folder) = (now(&teacher), tempfile::tempdir().unwrap());
        Checkpoints::new(folder.path())
            .write(0, Snapshot::of(&teacher).unwrap())
            .unwrap();

        let train = |model: Normed| {
            let grads = model.gradients(site.batch(0));
            adamw().step(0.05, model, grads).unwrap()
        };
        let (student, beside) = (train(student), train(both.remove(0)));
        let trained = now(&student);
        assert_ne!(trained["norm.running_mean"], before["norm.running_mean"]);
        assert_eq!([now(&teacher), now(&both[0])], [before.clone(), before]);

        Checkpoint::open(folder.path())
            .unwrap()
            .load_weights(&mut teacher)
            .unwrap();
        // Both copies are still in training.
        assert_eq!(
            [now(&student), now(&beside)],
            [trained.clone(), trained.clone()]
        );
        assert_eq!(now(&train(teacher)), trained);
    }
}

#[test]
fn untie_does_not_part_a_tied_norm_from_its_statistics() {
    let mut twice = vec![Normed::new(&plain()); 2];
    twice.tie("0", "1").unwrap();
    assert_says(twice.untie(regex("")), "would stop sharing");
    assert!(burn_shard::Ema::new(&twice).is_ok());
}
