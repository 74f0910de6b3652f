//! A mesh of three hosts against one process. `hosts/README.md` says how to run it.
//!
//! A process can make only one such mesh, so a run takes either the short test or the ignored one.

#[allow(
    dead_code,
    unused_imports,
    unused_macros,
    reason = "other targets share it"
)]
#[path = "suite/conformance/mod.rs"]
mod conformance;
#[allow(dead_code, reason = "other targets share it")]
#[path = "suite/support.rs"]
mod support;

use std::{env, slice};

use burn::{
    module::ParamGroup,
    nn::LinearConfig,
    prelude::*,
    tensor::{Distribution, FloatDType, module::embedding},
};
use burn_shard::{
    AdamWConfig, Checkpoint, Checkpoints, Ema, Fill, Gradients, Mesh, NamedParams, Part, Policy,
    Snapshot, download,
};

use conformance::harness::{Sweep, sweep_on};
use support::*;

/// Returns a mesh with two members on rank 1 and one on the others, and a CPU mesh of that size.
fn meshes() -> [Mesh; 2] {
    let rank = env::var("OMPI_COMM_WORLD_RANK").expect("run this test under mpirun");
    let own = if rank == "1" { 2 } else { 1 };
    let hosts = Mesh::mpi(vec![Device::flex(); own]).unwrap();
    assert_eq!(hosts.members().len(), 4, "it needs three ranks");
    [hosts, Mesh::cpu(4).unwrap()]
}

#[test]
fn a_program_cannot_tell_them_from_one_process() {
    let [hosts, alone] = meshes();
    assert_says(Mesh::mpi([Device::flex()]), "only one mesh");
    edits_have_the_same_bits([&hosts, &alone]);
    autocast_has_the_same_bits([&hosts, &alone]);
    let hybrid = hosts.with_hybrid_sharding().unwrap();
    edits_have_the_same_bits([&hybrid, &alone]);
    autocast_has_the_same_bits([&hybrid, &alone]);
}

#[test]
#[ignore = "slow"]
fn every_op_conforms_under_a_sample_of_placements() {
    let [hosts, alone] = meshes();
    for case in conformance::cases() {
        case.assert_same_bits([&hosts, &alone], Sweep::Sample);
    }
    // Not the bits: a gather from a mirror can round a tiny product otherwise.
    let hybrid = [hosts.with_hybrid_sharding().unwrap()];
    for case in conformance::cases() {
        sweep_on(slice::from_ref(case), &hybrid, None, Sweep::Sample);
    }
}

fn edits_have_the_same_bits(meshes: [&Mesh; 2]) {
    a_bad_id_fails_its_op_and_the_mesh_goes_on(meshes[0]);
    for stress in [Some(7), None] {
        let [got, want] = meshes.map(|mesh| {
            mesh.set_stress(stress).unwrap();
            edited_and_trained(mesh)
        });
        assert_eq!(got, want);
    }
}

fn autocast_has_the_same_bits(meshes: [&Mesh; 2]) {
    let trained = |dtype| {
        meshes.map(|mesh| {
            let site = Site::on(mesh.clone().with_autocast(dtype).unwrap(), Policy::Stored);
            let model = site.train(site.mlp(), &mut adamw(), 0..2);
            mesh.set_strict(false).unwrap();
            weights(&model)
        })
    };
    let [bf16, f16, f32] = [FloatDType::BF16, FloatDType::F16, FloatDType::F32].map(trained);
    for [got, want] in [&bf16, &f16] {
        assert!(got == want && *got != f32[0]);
    }
}

/// Only the last member has the bad id.
fn a_bad_id_fails_its_op_and_the_mesh_goes_on(mesh: &Mesh) {
    let device = mesh.device();
    let mut ids = vec![1; 2 * mesh.members().len()];
    *ids.last_mut().unwrap() = 99;
    let ids = TensorData::new(ids, [mesh.members().len(), 2]);
    let ids = mesh.split(Tensor::<2, Int>::from_data(ids, &device));
    let table = mesh.shard(burn::module::Param::from_tensor(noise([40, 3], 0, &device)));
    let error = download(&embedding(table.unwrap().val(), ids).sum()).unwrap_err();
    assert!(error.to_string().contains("id 99 is outside"), "{error}");
}

/// The weights and their average after edits by name, two steps on random rows, and a save and a load.
fn edited_and_trained(mesh: &Mesh) -> Named {
    let device = mesh.device().autodiff();
    device.seed(3);
    let mut model = mesh.shard(LinearConfig::new(11, 7).init(&device)).unwrap();
    let rows = Part::of("weight").slice(0, 4..10);
    // Under hybrid sharding, the weight has a mirror when it is edited.
    download(&model.forward(mesh.split(Tensor::<2>::ones([9, 11], &device)))).unwrap();
    model.write_param(rows.clone(), [[0.5; 7]; 6]).unwrap();
    model.freeze_part(rows.clone()).unwrap();
    let bias = ParamGroup::from_path("bias");
    model.freeze_matching(bias).unwrap();

    let mut optimizer = AdamWConfig::new().with_weight_decay(0.1).init();
    let mut ema = Ema::new(&model).unwrap();
    // Only rank 0 knows of this.
    mesh.set_profiling(true).unwrap();
    for _ in 0..2 {
        let batch = mesh.split(Tensor::<2>::random([9, 11], Distribution::Default, &device));
        let grads = Gradients::of(&model, model.forward(batch).square().mean().backward());
        model = optimizer.step(0.1, model, grads).unwrap();
        ema.update(0.5, &model).unwrap();
    }
    // Another rule's results are checked on every host before they replace the weights.
    let grads = Gradients::of(&model, model.weight.val().square().sum().backward());
    let mut adam = burn_shard::Optimizer::from(burn::optim::AdamConfig::new());
    model = adam.step(0.1, model, grads).unwrap();
    assert!(
        !mesh
            .report()
            .unwrap()
            .profile
            .unwrap()
            .collectives
            .is_zero()
    );
    mesh.set_profiling(false).unwrap();
    let frozen = model.read_param(rows).unwrap();
    assert_eq!(frozen, TensorData::from([[0.5f32; 7]; 6]));
    model.resize_param("weight", 0, 13, Fill::Mean).unwrap();

    let folder = tempfile::tempdir().unwrap();
    let snapshot = Snapshot::of(&model)
        .unwrap()
        .with_part("ema", Snapshot::of(ema.module()).unwrap());
    let saved = Checkpoints::new(folder.path()).write(2, snapshot.unwrap());
    let part = Checkpoint::open(saved.unwrap())
        .unwrap()
        .part("ema")
        .unwrap();
    let mut average = LinearConfig::new(11, 7).init(&device);
    part.load_weights(&mut average).unwrap();
    assert_eq!(weights(&average), weights(ema.module()));
    weights(&(model, average))
}
