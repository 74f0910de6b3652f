//! Frozen weights that stay in their file's dtype, against the same weights in `f32`.

mod any_module;

use burn::{
    module::ParamGroup,
    prelude::*,
    tensor::{DType, FloatDType},
};
use burn_shard::{
    Checkpoint, Checkpoints, Consolidation, Fill, Gradients, Mesh, NamedParams, Part, Snapshot,
    download,
};
use burn_shard_llm::{CausalLm, Lora};

use crate::support::*;

const EMBEDDING: &str = "model.embed_tokens.weight";
const UP: &str = "model.layers.1.mlp.up_proj.weight";
const DOWN: &str = "model.layers.0.mlp.down_proj.weight";

fn dtype(model: &CausalLm, name: &str) -> DType {
    model.param_table().unwrap().get(name).unwrap().dtype
}

fn values(model: &CausalLm) -> Named {
    let all = weights(model).into_iter();
    all.map(|(name, data)| (name, data.convert::<f32>()))
        .collect()
}

/// The logits, and the gradients of the loss.
fn pass(model: &CausalLm, precision: Option<FloatDType>, device: &Device) -> Named {
    let view = precision.map(|dtype| model.weights_in_precision(dtype).unwrap());
    let (used, ids) = (
        view.as_deref().unwrap_or(model),
        indices([5, 9], 263, 0, device),
    );
    let mut results = gradients(
        model,
        &Gradients::of(model, used.loss(ids.clone()).backward()),
    );
    results.insert("logits".into(), download(&used.forward(ids)).unwrap());
    results
}

#[test]
fn they_give_the_bits_of_f32_weights_in_half_the_memory() {
    for (name, half) in [
        ("windows/gemma3", DType::BF16),
        ("recent/mistral", DType::F16),
    ] {
        let (source, mesh) = (open(name), Mesh::cpu(3).unwrap());
        mesh.set_strict(true).unwrap();
        let mut lora = Lora::new(2);
        lora.targets = vec!["q_proj".into(), "down_proj".into()];
        let bytes = |model: &CausalLm, name| {
            model.param_table().unwrap().get(name).unwrap().member_bytes[0]
        };

        for device in [plain(), mesh.device().autodiff()] {
            let [wide, narrow] = [source.load(&device), source.load_frozen(&device)].map(|model| {
                let mut model = lora.apply(model.unwrap(), 0).unwrap();
                let factor = format!("{DOWN}.lora.a");
                model
                    .edit_param(factor, |old: Tensor<2>| old + 0.1)
                    .unwrap();
                model
            });
            for name in [EMBEDDING, UP, DOWN] {
                assert_eq!(dtype(&narrow, name), half);
                assert_eq!(2 * bytes(&narrow, name), bytes(&wide, name));
            }
            for precision in [None, Some(FloatDType::F32), Some(FloatDType::BF16)] {
                assert_eq!(
                    pass(&narrow, precision, &device),
                    pass(&wide, precision, &device)
                );
            }
        }
    }
}

#[test]
fn a_pass_keeps_no_widened_copy_for_the_backward_pass() {
    let (source, mesh) = (open("qwen2"), Mesh::cpu(3).unwrap());
    let device = mesh.device().autodiff();
    let grown = [source.load(&device), source.load_frozen(&device)].map(|model| {
        let model = Lora::new(2).apply(model.unwrap(), 0).unwrap();
        let view = model.weights_in_precision(FloatDType::F32).unwrap();
        let before: u64 = held(&mesh).iter().sum();
        let _loss = view.loss(indices([3, 4], 263, 0, &device));
        held(&mesh).iter().sum::<u64>() - before
    });
    assert_eq!(grown[0], grown[1]);
}

#[test]
fn unfreezing_or_changing_one_makes_it_f32() {
    let (source, mesh) = (open("windows/qwen2-yarn"), Mesh::cpu(3).unwrap());
    let device = mesh.device().autodiff();
    type Change = fn(&mut CausalLm);
    let changes: [(&str, Change); 6] = [
        (UP, |model| {
            model.unfreeze_matching(ParamGroup::from_path(UP)).unwrap()
        }),
        (EMBEDDING, |model| {
            model
                .unfreeze_part(Part::of("lm_head.weight").slice(0, 3..9))
                .unwrap()
        }),
        (UP, |model| {
            model
                .write_param(Part::of(UP).slice(0, 2..3), [[1.0001f32; 32]])
                .unwrap()
        }),
        (UP, |model| {
            model.edit_param(UP, |old: Tensor<2>| old + 1e-6).unwrap()
        }),
        (EMBEDDING, |model| {
            model.resize_param(EMBEDDING, 0, 265, Fill::Mean).unwrap()
        }),
        (UP, |model| {
            model.unfreeze_matching(ParamGroup::all()).unwrap();
            model.freeze_matching(ParamGroup::from_path(UP)).unwrap();
        }),
    ];
    for (name, change) in changes {
        let mut models = [
            source.load(&device).unwrap().no_grad(),
            source.load_frozen(&device).unwrap(),
        ];
        for model in &mut models {
            model
                .unfreeze_matching(ParamGroup::from_path("model.norm.weight"))
                .unwrap();
            change(model);
        }
        let [wide, narrow] = &models;
        assert_eq!(dtype(narrow, name), DType::F32);
        assert_eq!(values(narrow), values(wide));
        assert_eq!(pass(narrow, None, &device), pass(wide, None, &device));
        assert_none_whole(&mesh, narrow, None);
    }
}

#[test]
fn one_that_burn_unfroze_trains_in_f32() {
    let source = open("qwen2");
    let model = source.load_frozen(&plain()).unwrap().unfreeze();
    assert_eq!(dtype(&model, UP), DType::F32);
    assert_eq!(
        pass(&model, None, &plain()),
        pass(&source.load(&plain()).unwrap(), None, &plain())
    );
}

#[test]
fn they_are_saved_as_they_are_and_load_and_consolidate_as_f32() {
    let (source, folder) = (open("qwen2"), tempfile::tempdir().unwrap());
    let (three, two) = (Mesh::cpu(3).unwrap(), Mesh::cpu(2).unwrap());
    let mut model = source.load_frozen(&three.device().autodiff()).unwrap();
    model.edit_param(UP, |old: Tensor<2>| old + 1e-6).unwrap();
    let saved = Checkpoints::new(folder.path()).write(1, Snapshot::of(&model).unwrap());
    let checkpoint = Checkpoint::open(saved.unwrap()).unwrap();

    let device = two.device().autodiff();
    for (loaded, want) in [
        (source.load(&device), DType::F32),
        (source.load_frozen(&device), DType::BF16),
    ] {
        let mut loaded = loaded.unwrap();
        checkpoint.load_weights(&mut loaded).unwrap();
        assert_eq!(
            [dtype(&loaded, DOWN), dtype(&loaded, UP)],
            [want, DType::F32]
        );
        assert_eq!(values(&loaded), values(&model));
    }

    let out = folder.path().join("out");
    checkpoint.consolidate(&out, Consolidation::new()).unwrap();
    let mut loaded = source.load_frozen(&device).unwrap();
    burn_shard::WeightFiles::open(out)
        .unwrap()
        .load(&mut loaded)
        .unwrap();
    assert_eq!(values(&loaded), values(&model));
}
