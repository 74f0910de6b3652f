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
    checkpoint.load(&mut model, &mut optimizer).unwrap();
    assert_all_close(
        &state(&model, &optimizer),
        &state(&want, &want_optimizer),
        1e-7,
    );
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

#[test]
fn a_checkpoint_has_the_earliest_version_that_holds_it() {
    let version = |snapshot| {
        let (checkpoint, _folder) = saved(snapshot);
        let text = fs::read(checkpoint.folder().join("manifest.json")).unwrap();
        serde_json::from_slice::<serde_json::Value>(&text).unwrap()["version"].clone()
    };
    let (site, mut optimizer) = (Site::plain(), adamw());
    let model = site.train(site.mlp(), &mut optimizer, 0..1);
    assert_eq!(version(with_optimizer(&model, &optimizer)), 1);
    assert_eq!(version(Pair::new(&site).snapshot().unwrap()), 2);
}
