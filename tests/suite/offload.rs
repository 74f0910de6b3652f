//! Meshes that offload, against the same meshes without: every bit is the same. Tests that take
//! `Site::all` also run on one, and the backend's own tests fail each write and read of the file.

use std::fs;

use burn::{
    module::{Lora, Param},
    optim::{AdafactorConfig, AdamConfig},
    prelude::*,
    tensor::FloatDType::{self, BF16, F32},
};
use burn_shard::{
    Checkpoint, Checkpoints, Gradients, MemberReport, Mesh, NamedParams, Offload, Optimizer, Part,
    Policy, download,
};
use burn_shard_llm::CausalLm;

use crate::support::*;

fn total(mesh: &Mesh, bytes: fn(&MemberReport) -> u64) -> u64 {
    mesh.device().sync().unwrap();
    mesh.report().unwrap().members.iter().map(bytes).sum()
}

fn load(mesh: &Mesh, name: &str) -> CausalLm {
    open(name).load(&mesh.device().autodiff()).unwrap()
}

/// Returns the model and its loss.
fn step(
    mesh: &Mesh,
    model: CausalLm,
    optimizer: &mut Optimizer,
    dtype: FloatDType,
) -> (CausalLm, f32) {
    let tokens = mesh.split(indices([5, 9], 263, 0, &plain()));
    let loss = model.in_precision(dtype).unwrap().loss(tokens);
    let grads = Gradients::of(&model, loss.backward());
    let model = optimizer.step(0.003, model, grads).unwrap();
    (model, loss.into_scalar())
}

/// The losses of three steps, and the weights after them.
fn train(mesh: &Mesh, mut model: CausalLm, dtype: FloatDType) -> (Vec<f32>, Named) {
    let (mut optimizer, mut losses) = (adamw(), Vec::new());
    for _ in 0..3 {
        let loss;
        (model, loss) = step(mesh, model, &mut optimizer, dtype);
        losses.push(loss);
    }
    (losses, weights(&model))
}

#[test]
fn a_frozen_embedding_trains_in_bf16_on_four_members_with_offload() {
    for name in ["llama", "qwen2", "gpt2"] {
        let run = |mesh: Mesh| {
            let mut model = load(&mesh, name);
            model.freeze_matching(regex("embed_tokens|wte")).unwrap();
            let embedding = model.param_table().unwrap()[0].name.clone();
            let before = model.read_param(&embedding).unwrap();
            let (losses, after) = train(&mesh, model, BF16);
            assert!(after[&embedding] == before && losses[2] < losses[0]);
            ((losses, after), total(&mesh, |member| member.read_bytes))
        };
        let (want, _) = run(Mesh::cpu(4).unwrap());
        for offload in [on_disk(), Offload::Host] {
            let (got, read) = run(Mesh::cpu(4).unwrap().with_offload(offload).unwrap());
            assert!(got == want && read > 0, "{name}");
        }
    }
}

#[test]
fn frozen_weights_are_written_once_and_then_only_read() {
    let mesh = offloading(3);
    let mut model = load(&mesh, "llama");
    model.freeze_matching(regex("proj|embed")).unwrap();
    let table = model.param_table().unwrap();
    let bytes_of_rank = |rank| -> u64 {
        let rows = table.iter().filter(|row| row.shape.len() == rank);
        rows.map(|row| 4 * row.elements() as u64).sum()
    };
    // Every member has the vectors whole. Together they are less than any one matrix.
    let (frozen, vectors) = (bytes_of_rank(2), 3 * bytes_of_rank(1));
    let mut optimizer = adamw();
    for steps in 1..=3 {
        (model, _) = step(&mesh, model, &mut optimizer, F32);
        // A step writes the vectors' gradients, both moments and new values.
        let written = total(&mesh, |member| member.written_bytes);
        assert!((written - frozen) / vectors <= 1 + 4 * steps, "{written}");
        assert!(total(&mesh, |member| member.read_bytes) >= steps * frozen);
    }
    let offloaded = total(&mesh, |member| member.offloaded_bytes);
    assert_eq!(offloaded, frozen + 3 * vectors);
}

#[test]
fn a_higher_limit_keeps_more_state_and_reads_less() {
    let resident = Mesh::cpu(3).unwrap();
    let want = train(&resident, load(&resident, "llama"), F32);
    let peak = total(&resident, |member| member.peak_bytes);
    let read_within = |limit: u64| {
        let mesh = offloading(3).with_memory_limit(limit).unwrap();
        assert!(train(&mesh, load(&mesh, "llama"), F32) == want);
        for member in mesh.report().unwrap().members {
            assert!(member.peak_bytes <= limit / 3, "{member:?} of {limit}");
        }
        total(&mesh, |member| member.read_bytes)
    };
    let read = [peak / 3, peak * 2 / 3, peak * 2].map(read_within);
    assert!(read[0] > read[1] && read[1] > 0 && read[2] == 0, "{read:?}");
}

#[test]
fn edits_and_adapters_reach_offloaded_weights_under_any_optimizer() {
    for fresh in [
        adamw(),
        Optimizer::new(AdamConfig::new().with_amsgrad(true).build()),
        Optimizer::new(AdafactorConfig::new().build()),
    ] {
        let run = |site: Site| {
            let mut optimizer = fresh.clone();
            let mut model = site.train(site.mlp(), &mut optimizer, 0..2);
            model.write_param("hidden.weight", [[0.25; 13]; 7]).unwrap();
            let rows = Part::of("output.weight").slice(0, 3..8);
            model.freeze_part(rows).unwrap();
            let mut model = site.train(model, &mut optimizer, 2..4);
            // Its state waits meanwhile.
            model.freeze_matching(regex("hidden")).unwrap();
            let mut model = site.train(model, &mut optimizer, 4..5);
            model.unfreeze_matching(regex("weight")).unwrap();
            let model = site.train(model, &mut optimizer, 5..7);
            site.device.seed(1);
            let model = model.apply_lora(Lora::new(2, 4.0));
            weights(&site.train(model, &mut fresh.clone(), 7..9))
        };
        let want = run(Site::mesh(3, Policy::Stored));
        assert!(run(Site::on(offloading(3), Policy::Stored)) == want);
    }
}

#[test]
fn saving_and_loading_stay_within_the_limit() {
    const LIMIT: u64 = 300 << 10;
    let limited = || offloading(3).with_memory_limit(LIMIT).unwrap();
    let (first, second, mut optimizer) = (limited(), limited(), adamw());
    let (model, _) = step(&first, load(&first, "llama"), &mut optimizer, F32);
    assert!(total(&first, |member| member.offloaded_bytes) > 0);
    let folder = tempfile::tempdir().unwrap();
    let checkpoints = Checkpoints::new(folder.path());
    checkpoints.save(1, &model, &optimizer).unwrap();
    let want = weights(&step(&first, model, &mut optimizer, F32).0);

    let (mut model, mut optimizer) = (load(&second, "llama"), adamw());
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    checkpoint.load(&mut model, &mut optimizer).unwrap();
    assert!(weights(&step(&second, model, &mut optimizer, F32).0) == want);
    for mesh in [first, second] {
        assert!(total(&mesh, |member| member.peak_bytes) <= LIMIT);
    }
}

#[test]
fn an_op_beyond_the_limit_names_one_that_would_do() {
    let sum_within = |limit| {
        let mesh = offloading(3).with_memory_limit(limit).unwrap();
        let weight = |seed| {
            let weight = Param::from_tensor(noise([50, 40], seed, &plain()));
            mesh.shard(weight).unwrap().val()
        };
        let (first, second) = (weight(0), weight(1));
        let sum = download(&(first.clone() + second));
        assert_eq!(first.into_data(), noise([50, 40], 0, &plain()).into_data());
        sum
    };
    // The first member has 17 rows of both inputs and of the result.
    let least = 3 * 3 * 17 * 40 * 4;
    assert_says(sum_within(least - 1), &format!("at least {least} bytes"));
    sum_within(least).unwrap();
}

#[test]
fn a_folder_that_cannot_be_used_and_a_mesh_in_use_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let taken = folder.path().join("taken");
    fs::write(&taken, "").unwrap();
    let mesh = Mesh::cpu(3).unwrap();
    let refusal = mesh.clone().with_offload(Offload::Folder(taken.clone()));
    assert_says(refusal, taken.to_str().unwrap());

    let _tensor = mesh.split(noise([5, 7], 0, &mesh.device()));
    assert_says(mesh.clone().with_offload(on_disk()), "before the mesh has");
    assert_says(mesh.with_memory_limit(1 << 30), "before the mesh has");
}
