//! Checkpoints consolidated to fp32, and loaded on a plain device.

use super::*;

/// Consolidates a module, and loads the result strictly through burn-store.
fn consolidated<M: Module>(model: &M, mut blank: M) -> M {
    let (checkpoint, folder) = saved(Snapshot::of(model).unwrap());
    checkpoint
        .consolidate(folder.path().join("out"), Consolidation::new())
        .unwrap();
    let applied = blank
        .load_from(&mut SafetensorsStore::from_file(
            folder.path().join("out/model.safetensors"),
        ))
        .unwrap();
    assert!(applied.missing.is_empty() && applied.unused.is_empty());
    blank
}

/// deepspeedai/DeepSpeed#1101: buffers were left out, and integers became floats.
#[test]
fn consolidation_keeps_buffers_and_integers() {
    let site = Site::mesh(4, Policy::Stored);
    let mut model = site.put(Normed::new(&plain()));
    model.gradients(site.batch(0));
    model.write_param("seen", [16_777_217]).unwrap();
    model.freeze_matching(regex("layer")).unwrap();
    let loaded = consolidated(&model, Normed::new(&plain()));
    assert_eq!(weights(&loaded), weights(&model.valid()));
    assert_ne!(floats(&weights(&loaded)["norm.running_mean"]), [0.0; 13]);
    assert_eq!(
        loaded.seen.val().into_data(),
        TensorData::from([16_777_217i32])
    );
}

/// deepspeedai/DeepSpeed#1317: padding ended up in the export.
#[test]
fn consolidation_keeps_odd_sizes_under_mixed_policies_and_layouts() {
    let blank = || {
        let layer = |(from, to, layout)| {
            LinearConfig::new(from, to)
                .with_layout(layout)
                .init(&plain())
        };
        [
            (1, 7, LinearLayout::Row),
            (7, 13, LinearLayout::Col),
            (13, 1, LinearLayout::Row),
            (2, 3, LinearLayout::Row),
        ]
        .map(layer)
        .to_vec()
    };
    let mut model = Site::mesh(4, Policy::Stored).put(blank());
    model.set_policy(regex("^3"), Policy::Whole).unwrap();
    assert_eq!(weights(&consolidated(&model, blank())), weights(&model));
    let (mut loaded, (checkpoint, _folder)) = (blank(), saved(Snapshot::of(&model).unwrap()));
    checkpoint.load_weights(&mut loaded).unwrap();
    assert_eq!(weights(&loaded), weights(&model));
}

/// deepspeedai/DeepSpeed#1896 and verl-project/verl#7834: an export lost a tied head, and a lazy load
/// untied it.
#[test]
fn a_tie_is_saved_once_and_comes_back_as_one_weight() {
    let site = Site::mesh(3, Policy::Stored);
    let step = |model: burn_shard_llm::CausalLm| {
        let grads = Gradients::of(
            &model,
            model
                .loss(indices([3, 6], 263, 0, &model.devices()[0]))
                .backward(),
        );
        adamw().step(0.01, model, grads).unwrap()
    };
    let model = step(open("gpt2").load(&site.device).unwrap());
    assert_eq!(
        weights(&consolidated(&model, open("gpt2").load(&plain()).unwrap())),
        weights(&model)
    );

    let (checkpoint, _folder) = saved(Snapshot::of(&model).unwrap());
    assert!(
        !fs::read_to_string(checkpoint.folder().join("manifest.json"))
            .unwrap()
            .contains("param/lm_head")
    );
    let (mesh, tied) = (Mesh::cpu(2).unwrap(), weights(&step(model)));
    let mut loaded = open("gpt2").load(&mesh.device().autodiff()).unwrap();
    let before = held(&mesh);
    checkpoint.load_weights(&mut loaded).unwrap();
    assert_eq!(held(&mesh), before);
    assert_close(
        &weights(&step(loaded))["lm_head.weight"],
        &tied["transformer.wte.weight"],
        2e-5,
        "head",
    );
}

/// huggingface/trl#4416: an adapter was saved as empty tensors.
#[test]
fn lora_of_rank_two_on_four_members_is_saved_reloaded_and_merged() {
    let (site, source, ids) = (
        Site::mesh(4, Policy::Stored),
        open("qwen2"),
        |device: &Device| indices([2, 6], 263, 0, device),
    );
    let adapted = |device| {
        burn_shard_llm::Lora::new(2)
            .apply(source.load(device).unwrap(), 0)
            .unwrap()
    };
    let mut model = site.put(seeded(adapted(&site.device)));
    let want = model.forward(ids(&site.device)).into_data();
    model
        .move_matching(regex(r"layers\.0"), &Device::flex())
        .unwrap();

    let (device, (checkpoint, folder)) = (plain(), saved(Snapshot::of(&model).unwrap()));
    let mut loaded = adapted(&device);
    checkpoint.load_weights(&mut loaded).unwrap();
    assert_close(
        &loaded.forward(ids(&device)).into_data(),
        &want,
        2e-5,
        "reloaded",
    );
    assert_says(
        checkpoint.load_weights(&mut source.load(&device).unwrap()),
        "unexpected: `model.layers.0.self_attn.q_proj.weight.lora.a`",
    );

    source.export(&model, folder.path().join("merged")).unwrap();
    let merged = Pretrained::open(folder.path().join("merged"))
        .unwrap()
        .load(&device)
        .unwrap();
    assert_close(
        &merged.forward(ids(&device)).into_data(),
        &want,
        2e-5,
        "merged",
    );
}
