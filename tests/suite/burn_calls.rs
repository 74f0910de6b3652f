//! Burn's own calls on a module that we have masked, sharded or adapted.

use burn::{
    module::{Lora, Param, ParamGroup, Quantizer},
    nn::{Linear, LinearConfig, LinearLayout},
    prelude::*,
    tensor::quantization::Calibration,
};
use burn_shard::{
    Checkpoint, Checkpoints, Consolidation, Export, Gradients, Mesh, NamedParams, Part, Policy,
    Snapshot,
};
use burn_shard_format::Weights;

use crate::support::*;

fn rows() -> Part {
    Part::of("hidden.weight").slice(0, 0..2)
}

#[test]
fn a_mask_outlasts_a_map_of_its_param() {
    for site in Site::all() {
        let (mut model, mut optimizer) = (site.mlp(), adamw());
        model.freeze_part(rows()).unwrap();
        let before = model.read_param(rows()).unwrap();
        model = site.train(model, &mut optimizer, 0..1);
        let clamp = |weight: Tensor<2>| weight.clamp(-5.0, 5.0).detach().require_grad();
        model.hidden.weight = model.hidden.weight.map(clamp);
        model = site.train(model, &mut optimizer, 1..3);
        assert_eq!(model.read_param(rows()).unwrap(), before);
    }
}

#[test]
fn a_mask_that_no_longer_fits_is_an_error_until_it_is_removed() {
    let mut model = Mlp::new(&plain());
    model.freeze_part(rows()).unwrap();
    let cut = |weight: Tensor<2>| weight.narrow(0, 0, 5).detach().require_grad();
    model.hidden.weight = model.hidden.weight.map(cut);
    assert_says(model.param_table(), "now has [5, 13]");
    model.unfreeze_matching(ParamGroup::all()).unwrap();
    assert_eq!(model.param_table().unwrap()[0].frozen_elements, 0);
}

#[test]
fn a_masked_weight_never_goes_without_its_adapter_unnoticed() {
    let site = Site::mesh(3, Policy::Stored);
    let mut model = site.mlp();
    model.freeze_part(rows()).unwrap();
    let adapted = model.clone().apply_lora(Lora::new(2, 4.0));
    let grads = adapted.gradients(site.batch(0));
    let stepped = adamw().step(0.1, adapted, grads);
    assert_says(stepped, "`hidden.weight`: it was frozen in part");

    model.unfreeze_part(rows()).unwrap();
    let table = model.apply_lora(Lora::new(2, 4.0)).param_table().unwrap();
    assert!(table.get("hidden.weight.lora.a").is_some());

    let name = "model.layers.0.self_attn.q_proj.weight";
    let mut model = open("llama").load(&site.device).unwrap();
    model.freeze_part(Part::of(name).slice(0, 0..2)).unwrap();
    let adapted = burn_shard_llm::Lora::new(2).apply(model, 0).unwrap();
    let table = adapted.param_table().unwrap();
    assert!(table.get(&format!("{name}.lora.a")).is_some());
}

#[test]
fn after_load_file_a_step_puts_frozen_weights_where_their_policy_says() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("model.bpk");
    let saved = Site::plain().train(Mlp::new(&plain()), &mut adamw(), 0..1);
    saved.clone().save_file(&file).unwrap();
    for policy in [Policy::Stored, Policy::Whole] {
        let site = Site::mesh(3, policy);
        let placements = |model: &Mlp| {
            let table = model.param_table().unwrap();
            Vec::from_iter(table.iter().map(|row| row.placement.clone()))
        };
        let mut model = site.mlp();
        model.freeze_matching(regex("hidden")).unwrap();
        let want = placements(&model);
        let model = site.train(model.load_file(&file), &mut adamw(), 0..1);
        assert_eq!(placements(&model), want);
        assert_eq!(weights(&model.hidden), weights(&saved.hidden));
    }
}

#[test]
fn a_merged_weight_is_in_the_layout_of_burns_records() {
    let site = Site::mesh(3, Policy::Stored);
    for (layout, outputs) in [
        (LinearLayout::Row, 4),
        (LinearLayout::Col, 4),
        (LinearLayout::Col, 7),
    ] {
        let layer = LinearConfig::new(4, outputs)
            .with_bias(false)
            .with_layout(layout);
        let layer = seeded(layer.init(&plain()).apply_lora(Lora::new(2, 4.0)));
        let want = layer.clone().materialize().weight.transform_for_save();
        let (folder, mut export) = (tempfile::tempdir().unwrap(), Export::new());
        export.add_merged("weight", "weight", 2.0);
        let snapshot = Snapshot::of(&site.put(layer)).unwrap().with_export(export);
        let saved = Checkpoints::new(folder.path().join("run")).write(1, snapshot.unwrap());
        let (checkpoint, out) = (Checkpoint::open(saved.unwrap()), folder.path().join("out"));
        let consolidated = checkpoint.unwrap().consolidate(&out, Consolidation::new());
        consolidated.unwrap();

        let merged = Weights::open(out).unwrap();
        let (_, shape) = merged.shapes().next().unwrap();
        let got = TensorData::new(merged.read_f32("weight").unwrap(), shape.to_vec());
        assert_close(&got, &want.val().into_data(), 1e-6, "the merged weight");
    }
}

#[test]
fn quantizing_is_refused_on_a_mesh_and_works_on_a_plain_device() {
    let site = Site::mesh(3, Policy::Stored);
    let scheme = plain().settings().quantization.scheme;
    let mut quantizer = Quantizer::new(Calibration::MinMax, scheme);
    let weight = Param::from_tensor(noise([8, 8], 0, &Device::flex()));
    let mut layer = site.put(Linear { weight, bias: None });
    assert_says(
        layer.try_quantize_weights(&mut quantizer),
        "`weight`: a mesh holds no quantized tensors",
    );
    layer.move_to(&Device::flex()).unwrap();
    layer.try_quantize_weights(&mut quantizer).unwrap();
    assert!(!layer.weight.dtype().is_float());
}

#[test]
fn a_param_that_burn_has_rebuilt_still_gets_its_gradient_masked() {
    let site = Site::mesh(3, Policy::Stored);
    let mut model = site.mlp();
    model.freeze_part(rows()).unwrap();
    let model = model.materialize();
    let grads: Gradients = model.gradients(site.batch(0));
    assert_eq!(floats(&grads.read(&model, rows()).unwrap()), [0.0; 26]);
}

/// Burn reads a record's file only when its values are used.
#[test]
fn a_file_that_is_deleted_after_a_load_never_hangs_a_read() {
    let loaded = |prepare: fn(&Mesh, Linear) -> Linear| {
        let (mesh, folder) = (Mesh::cpu(3).unwrap(), tempfile::tempdir().unwrap());
        let (layer, path) = (LinearConfig::new(8, 4), folder.path().join("layer.bpk"));
        let saved = layer.init(&Device::flex());
        saved.clone().save_file(&path).unwrap();
        let layer = prepare(&mesh, layer.init(&mesh.device())).load_file(&path);
        drop(folder);
        let values = layer.read_param("weight");
        values.map(|values| assert_eq!(values, saved.weight.val().into_data()))
    };
    loaded(|mesh, layer| mesh.shard(layer).unwrap()).unwrap();
    // The file may have been read in time.
    if let Err(error) = loaded(|_, layer| layer) {
        assert_says(
            Err::<(), _>(error),
            "a file that Burn reads lazily had gone",
        );
    }
}
