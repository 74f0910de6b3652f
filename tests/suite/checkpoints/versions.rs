//! What each released version of the format stored still opens.

use super::{parts::Pair, *};

#[derive(Module, Debug)]
struct Everything {
    adapted: Mlp,
    normed: Normed,
    first: Param<Tensor<2>>,
    last: Param<Tensor<2>>,
}

impl Everything {
    fn new(device: &Device) -> Self {
        let first = Param::from_tensor(noise([5, 3], 1, device));
        let adapted = seeded(Mlp::new(device).apply_lora(Lora::new(2, 4.0)));
        Self {
            adapted,
            normed: Normed::new(device),
            last: first.clone(),
            first,
        }
    }
}

/// What users saved with a release must open in every later one, so this folder never changes. It was
/// saved on three members, after one step on a gradient of 0.5 for `first`.
#[test]
fn a_version_1_checkpoint_opens() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("checkpoints/v1");
    let (mut want, mut want_optimizer, mut grads) = (
        Everything::new(&plain()),
        burn_shard::AdamWConfig::new().init(),
        Gradients::new(),
    );
    want.freeze_part(Part::of("last").slice(0, 1..3)).unwrap();
    want.write_param("normed.seen", [7]).unwrap();
    want.write_param("normed.norm.running_var", [2.0; 13])
        .unwrap();
    grads.write(&want, "first", [[0.5; 3]; 5]).unwrap();
    let want = want_optimizer.step(0.1, want, grads).unwrap();

    let checkpoint = Checkpoint::open(folder)
        .unwrap()
        .with_frozen_set(FrozenSet::AsSaved);
    checkpoint.verify().unwrap();
    let (mut model, mut optimizer) = (
        Site::mesh(2, Policy::Stored).put(Everything::new(&plain())),
        adamw(),
    );
    model
        .edit_param("adapted.hidden.weight", |old: Tensor<2>| old * 0.0)
        .unwrap();
    model.freeze_matching(regex("normed.norm")).unwrap();
    checkpoint.load(&mut model, &mut optimizer).unwrap();
    assert_all_close(
        &state(&model, &optimizer),
        &state(&want, &want_optimizer),
        1e-7,
    );
    // It holds no flags, so the norm's follows its weights.
    let flags = |model: &Everything| {
        let (checkpoint, _folder) = saved(Snapshot::of(model).unwrap());
        let files = burn_shard_format::Checkpoint::open(checkpoint.folder()).unwrap();
        Vec::from_iter(files.manifest().flags.values().copied())
    };
    assert_eq!(flags(&model), [true]);
    assert_eq!(
        model
            .read_param("normed.seen")
            .unwrap()
            .convert_dtype(DType::I32),
        TensorData::from([7])
    );
    assert_eq!(
        (checkpoint.step(), checkpoint.state()),
        (1, Ok(("epoch".to_owned(), 3)))
    );
}

/// It has parts, a scheduler, and groups with two kinds of optimizer. It was saved on three members
/// after two steps from the seed 7, and never changes either.
#[test]
fn a_version_2_checkpoint_resumes() {
    let site = Site::mesh(3, Policy::Stored);
    site.device.seed(7);
    let want = Pair::new(&site).train(&site, 2);
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("checkpoints/v2");
    let want = want.train(&site, 2).state();

    let checkpoint = Checkpoint::open(folder).unwrap();
    checkpoint.verify().unwrap();
    let site = Site::mesh(2, Policy::Stored);
    let got = Pair::load(&site, &checkpoint)
        .unwrap()
        .train(&site, 2)
        .state();
    for (got, want) in got.iter().zip(&want) {
        assert_all_close(got, want, 1e-5);
    }
}

/// It has a frozen batch norm and an adapter's scale. It was saved on three members, and never changes.
#[test]
fn a_version_4_checkpoint_opens() {
    let mut want = Everything::new(&plain());
    want.freeze_matching(regex("normed.norm")).unwrap();
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("checkpoints/v4");
    let checkpoint = Checkpoint::open(folder)
        .unwrap()
        .with_frozen_set(FrozenSet::AsSaved);

    let mut model = Everything::new(&plain());
    model.write_param("first", [[0.0; 3]; 5]).unwrap();
    checkpoint.load(&mut model, &mut adamw()).unwrap();
    let normed = |model: &Everything| {
        model
            .normed
            .norm
            .forward(noise([5, 13], 0, &plain()))
            .into_data()
    };
    assert_eq!(normed(&model), normed(&want));
    assert_eq!(state(&model, &adamw()), state(&want, &adamw()));
    model.adapted = Mlp::new(&plain()).apply_lora(Lora::new(2, 8.0));
    assert_says(
        checkpoint.load_weights(&mut model),
        "is 2 in the checkpoint",
    );
}

#[test]
fn version_5_is_written_only_where_it_is_needed() {
    let (checkpoint, _folder) = saved(Snapshot::of(&Site::plain().mlp()).unwrap());
    let text = fs::read(checkpoint.folder().join("manifest.json")).unwrap();
    let manifest: serde_json::Value = serde_json::from_slice(&text).unwrap();
    assert_eq!(manifest["version"], 4);
}
