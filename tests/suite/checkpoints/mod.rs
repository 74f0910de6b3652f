//! Saving, loading and consolidating any module. The format's own tests fail every file operation,
//! and the command's tests kill and resume whole processes.

mod consolidation;
mod module_state;
mod parts;
mod versions;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use burn::{
    module::{Lora, Param},
    nn::{DropoutConfig, LinearConfig, LinearLayout},
    optim::{self, SgdConfig, momentum::MomentumConfig},
    prelude::*,
    store::{ModuleSnapshot, SafetensorsStore},
    tensor::DType,
};
use burn_shard::{
    Checkpoint, Checkpoints, Consolidation, Error, Export, FrozenSet, Gradients, Mesh, NamedParams,
    Optimizer, Part, Policy, Snapshot, download,
};
use burn_shard_llm::Pretrained;
use tempfile::{TempDir, tempdir};

use crate::support::*;

fn lazy_mlp(device: &Device) -> Mlp {
    Mlp {
        hidden: LinearConfig::new(7, 13).init(device),
        output: LinearConfig::new(13, 11).init(device),
    }
}

fn saved(snapshot: Snapshot) -> (Checkpoint, TempDir) {
    let folder = tempdir().unwrap();
    (
        Checkpoint::open(Checkpoints::new(folder.path()).write(1, snapshot).unwrap()).unwrap(),
        folder,
    )
}

fn with_optimizer(model: &impl Module, optimizer: &Optimizer) -> Snapshot {
    Snapshot::of(model)
        .unwrap()
        .with_optimizer(optimizer)
        .unwrap()
}

fn state(model: &impl Module, optimizer: &Optimizer) -> Named {
    let mut all = weights(&model.valid());
    for row in model.param_table().unwrap().iter() {
        all.insert(
            format!("{} frozen", row.name),
            TensorData::from([row.frozen_elements as i32]),
        );
        for key in optimizer.state_keys(model, &row.name).unwrap() {
            all.insert(
                format!("{} {key}", row.name),
                optimizer.read_state(model, &row.name, &key).unwrap(),
            );
        }
    }
    all
}

fn freeze_some(model: &mut Mlp) {
    model.freeze_matching(regex("hidden.bias")).unwrap();
    model
        .freeze_part(Part::of("output.weight").slice(0, 3..8))
        .unwrap();
}

/// deepspeedai/DeepSpeed#3090 and #3810: frozen weights were not restored, and another number of ranks
/// needed a converter.
#[test]
fn any_checkpoint_resumes_anywhere() {
    let sites = Site::all();
    for fresh in [
        adamw(),
        Optimizer::new(
            SgdConfig::new()
                .with_momentum(Some(MomentumConfig::new()))
                .build(),
        ),
        Optimizer::new(optim::AdamConfig::new().with_amsgrad(true).build()),
        Optimizer::new(optim::AdafactorConfig::new().build()),
    ] {
        for (from, source) in sites.iter().enumerate() {
            let mut optimizer = fresh.clone();
            let mut model = source.train(source.mlp(), &mut optimizer, 0..1);
            freeze_some(&mut model);
            let model = source.train(model, &mut optimizer, 1..2);
            let (want, (checkpoint, _folder)) = (
                state(&model, &optimizer),
                saved(with_optimizer(&model, &optimizer)),
            );
            let unbroken = weights(&source.train(model, &mut optimizer, 2..4));

            for (to, site) in sites.iter().enumerate() {
                let (mut model, mut optimizer) = (site.put(lazy_mlp(&site.device)), fresh.clone());
                let placements = |model: &Mlp| {
                    model
                        .param_table()
                        .unwrap()
                        .iter()
                        .map(|row| row.placement.clone())
                        .collect::<Vec<_>>()
                };
                let before = placements(&model);
                checkpoint
                    .clone()
                    .with_frozen_set(FrozenSet::AsSaved)
                    .load(&mut model, &mut optimizer)
                    .unwrap();
                assert_eq!(
                    (state(&model, &optimizer), placements(&model)),
                    (want.clone(), before)
                );
                let resumed = weights(&site.train(model, &mut optimizer, 2..4));
                assert_all_close(&resumed, &unbroken, if from == to { 0.0 } else { 2e-5 });
            }
        }
    }
}

#[test]
fn saving_and_loading_gather_nothing() {
    let (four, three) = (Site::mesh(4, Policy::Stored), Mesh::cpu(3).unwrap());
    let (mesh, mut optimizer) = (four.mesh.as_ref().unwrap(), adamw());
    let model = four.train(four.mlp(), &mut optimizer, 0..1);
    let before = mesh.report().unwrap().members;
    let (checkpoint, _folder) = saved(with_optimizer(&model, &optimizer));
    assert_eq!(mesh.report().unwrap().members, before);
    assert_eq!(
        fs::read_dir(checkpoint.folder()).unwrap().count(),
        1 + 2 * 4
    );

    let (mut model, mut optimizer) = (lazy_mlp(&three.device().autodiff()), adamw());
    checkpoint.load(&mut model, &mut optimizer).unwrap();
    for (member, rows) in three.report().unwrap().members.iter().zip([5, 4, 4]) {
        assert_eq!(
            [member.held_bytes, member.peak_bytes],
            [3 * 4 * (rows * 18 + 24); 2]
        );
    }
}

#[test]
fn the_frozen_set_may_change_at_a_resume_but_never_by_accident() {
    let site = Site::mesh(3, Policy::Stored);
    let (mut optimizer, mut unbroken_optimizer) = (adamw(), adamw());
    let mut model = site.train(site.mlp(), &mut optimizer, 0..2);
    let (checkpoint, _first) = saved(with_optimizer(&model, &optimizer));

    // Frozen for one resume, and unfrozen for the next.
    freeze_some(&mut model);
    assert_says(
        checkpoint.load(&mut model, &mut optimizer),
        "`hidden.bias`: 13 of its elements are frozen in the module, and 0",
    );
    checkpoint
        .with_frozen_set(FrozenSet::AsInModule)
        .load(&mut model, &mut optimizer)
        .unwrap();
    let model = site.train(model, &mut optimizer, 2..3);
    let (checkpoint, _second) = saved(with_optimizer(&model, &optimizer));
    let (mut model, mut optimizer) = (lazy_mlp(&site.device), adamw());
    checkpoint
        .with_frozen_set(FrozenSet::AsInModule)
        .load(&mut model, &mut optimizer)
        .unwrap();

    let mut unbroken = site.train(site.mlp(), &mut unbroken_optimizer, 0..2);
    freeze_some(&mut unbroken);
    unbroken = site.train(unbroken, &mut unbroken_optimizer, 2..3);
    unbroken.unfreeze_matching(regex(".")).unwrap();
    assert_eq!(
        weights(&site.train(model, &mut optimizer, 3..5)),
        weights(&site.train(unbroken, &mut unbroken_optimizer, 3..5))
    );
}

#[test]
fn a_background_save_is_of_its_moment_and_reports_its_error() {
    for site in Site::all() {
        let (folder, mut optimizer) = (tempdir().unwrap(), adamw());
        let model = site.train(site.mlp(), &mut optimizer, 0..1);
        let (want, snapshot) = (
            state(&model, &optimizer),
            with_optimizer(&model, &optimizer),
        );
        let model = site.train(model, &mut optimizer, 1..2);
        let saving = Checkpoints::new(folder.path()).write_in_background(1, snapshot);
        let mut model = site.train(model, &mut optimizer, 2..4);
        let path = saving.wait().unwrap();
        Checkpoint::open(&path)
            .unwrap()
            .load(&mut model, &mut optimizer)
            .unwrap();
        assert_eq!(state(&model, &optimizer), want);

        let blocked = Checkpoints::new(path.join("manifest.json"));
        assert_says(
            blocked
                .write_in_background(2, Snapshot::of(&model).unwrap())
                .wait(),
            "manifest.json",
        );
    }
}

#[test]
fn going_back_takes_a_call_of_its_own_and_loses_nothing() {
    let (site, folder) = (Site::mesh(3, Policy::default()), tempdir().unwrap());
    let checkpoints = Checkpoints::new(folder.path()).with_keep(3);
    let (mut model, mut optimizer, mut by_step) = (site.mlp(), adamw(), Vec::new());
    for step in 1..=3 {
        model = site.train(model, &mut optimizer, step - 1..step);
        checkpoints
            .save(100 * step as u64, &model, &optimizer)
            .unwrap();
        by_step.push(weights(&model));
    }
    let snapshot = || Snapshot::of(&site.mlp()).unwrap();
    for step in [110, 200] {
        assert_says(checkpoints.write(step, snapshot()), "holds step 300");
        assert_says(
            checkpoints.write_in_background(step, snapshot()).wait(),
            "roll_back",
        );
    }
    assert_says(
        checkpoints.roll_back(150),
        "no checkpoint of step 150, but of [100, 200, 300]",
    );
    assert_eq!(checkpoints.steps().unwrap(), [100, 200, 300]);

    checkpoints
        .roll_back(100)
        .unwrap()
        .load(&mut model, &mut optimizer)
        .unwrap();
    assert_eq!(weights(&model), by_step[0]);
    for step in [110, 120, 300] {
        checkpoints.write(step, snapshot()).unwrap();
    }
    checkpoints.roll_back(120).unwrap();
    assert_eq!(Checkpoint::open(folder.path()).unwrap().step(), 120);
    for (name, want) in [
        ("abandoned-1/step-200", &by_step[1]),
        ("abandoned-1/step-300", &by_step[2]),
        ("abandoned-2/step-300", &weights(&site.mlp())),
    ] {
        let abandoned = Checkpoint::open(folder.path().join(name)).unwrap();
        abandoned.load_weights(&mut model).unwrap();
        assert_eq!(weights(&model), *want, "{name}");
    }
}

#[test]
fn a_damaged_checkpoint_is_not_gone_back_to_and_stops_no_save() {
    let folder = tempdir().unwrap();
    let checkpoints = Checkpoints::new(folder.path());
    let write = |step| checkpoints.write(step, Snapshot::of(&Site::plain().mlp()).unwrap());
    let damage = |saved: PathBuf| {
        let files = fs::read_dir(saved)
            .unwrap()
            .map(|file| file.unwrap().path());
        let mut files =
            files.filter(|path| path.extension().is_some_and(|own| own == "safetensors"));
        fs::write(files.next().unwrap(), "damaged").unwrap();
    };
    damage(write(200).unwrap());
    write(150).unwrap();
    write(300).unwrap();
    assert_says(checkpoints.roll_back(200), "step-200");
    assert_eq!(checkpoints.steps().unwrap(), [150, 200, 300]);
}

#[test]
fn random_draws_and_the_callers_state_go_on() {
    let draw = |mesh: &Mesh| {
        download(&DropoutConfig::new(0.5).init().forward(noise(
            [5, 7],
            0,
            &mesh.device().autodiff(),
        )))
    };
    let (four, two) = (Mesh::cpu(4).unwrap(), Mesh::cpu(2).unwrap());
    let model = four.shard(Mlp::new(&plain())).unwrap();
    draw(&four).unwrap();
    let own = BTreeMap::from([("best".to_owned(), (0.1 + 0.2, u64::MAX))]);
    let (checkpoint, _folder) = saved(with_optimizer(&model, &adamw()).with_state(&own).unwrap());
    checkpoint
        .load(&mut lazy_mlp(&two.device().autodiff()), &mut adamw())
        .unwrap();
    assert_eq!(draw(&two), draw(&four));
    assert_eq!(checkpoint.state(), Ok(own));
    assert_says(
        Snapshot::of(&model).unwrap().with_state(&f64::NAN),
        "does not survive JSON",
    );
}

#[test]
fn differences_are_listed_and_a_failed_load_changes_nothing() {
    let matrix = |shape| Param::from_tensor(noise::<2>(shape, 1, &plain()));
    let (checkpoint, _folder) = saved(
        Snapshot::of(&(
            matrix([2, 3]),
            matrix([4, 5]),
            Some(matrix([6, 7])),
            None::<Mlp>,
        ))
        .unwrap(),
    );
    let zeros = |shape| Param::from_tensor(Tensor::<2>::zeros(shape, &plain()));
    let mut other = (
        zeros([2, 3]),
        zeros([5, 4]),
        None::<Mlp>,
        Some(zeros([1, 1])),
    );
    let before = weights(&other);
    let error = checkpoint.load_weights(&mut other).unwrap_err();
    let expected = "missing: `3`; unexpected: `2`; misshapen: `1` ([4, 5] in the checkpoint, [5, 4] in the module)";
    assert!(error.to_string().ends_with(expected), "{error}");
    assert_eq!(weights(&other), before);

    assert_eq!(
        Error::Mismatch(checkpoint.load_partial(&mut other, None).unwrap()),
        error
    );
    assert_eq!(
        (&weights(&other)["0"], &weights(&other)["1"]),
        (&matrix([2, 3]).to_data(), &before["1"])
    );

    let (mut model, site) = (Mlp::new(&plain()), Site::mesh(3, Policy::Stored));
    let mut optimizer = adamw();
    let (checkpoint, _folder) = saved(with_optimizer(
        &site.train(site.mlp(), &mut optimizer, 0..1),
        &optimizer,
    ));
    assert_says(
        checkpoint.load(&mut model, &mut Optimizer::new(SgdConfig::new().build())),
        "of FusedAdamW, not of Sgd",
    );
    for name in ["model-2.safetensors", "optimizer-1.safetensors"] {
        let (path, mut fresh) = (checkpoint.folder().join(name), adamw());
        let intact = fs::read(&path).unwrap();
        fs::write(
            &path,
            [&intact[..intact.len() - 1], &[!intact[intact.len() - 1]]].concat(),
        )
        .unwrap();
        assert_says(checkpoint.load(&mut model, &mut fresh), name);
        assert_eq!(state(&model, &fresh), state(&Mlp::new(&plain()), &adamw()));
        fs::write(&path, intact).unwrap();
    }
}

#[test]
fn frozen_weights_are_left_out_only_on_request_and_never_unnoticed() {
    let mut model = Site::mesh(3, Policy::Stored).mlp();
    model.freeze_matching(regex("hidden")).unwrap();
    let (checkpoint, folder) = saved(Snapshot::of(&model).unwrap().without_frozen());
    let mut other = lazy_mlp(&plain());
    assert_says(
        checkpoint.load_weights(&mut other),
        "missing: `hidden.weight`, `hidden.bias`",
    );
    assert_says(
        checkpoint.consolidate(folder.path().join("out"), Consolidation::new()),
        "without its frozen weights",
    );
    assert_eq!(
        checkpoint
            .load_partial(&mut other, None)
            .unwrap()
            .missing
            .len(),
        2
    );
    assert_eq!(weights(&other.output), weights(&model.output));

    let mut export = Export::new();
    export.add_param("w", "output.weight");
    assert_says(
        Snapshot::of(&model).unwrap().with_export(export),
        "`hidden.weight`: the export would leave it out",
    );
}
