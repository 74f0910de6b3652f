//! Loading other programs' files, against what `burn-store` and Burn's records load on a plain device.

use std::{fs, path::Path};

use burn::{
    module::{Lora, Param},
    nn::{Initializer, LayerNorm, LayerNormConfig, Linear, LinearConfig, LinearLayout},
    prelude::*,
    store::{
        BurnToPyTorchAdapter, FloatCastAdapter, ModuleAdapter, ModuleSnapshot,
        PyTorchToBurnAdapter, SafetensorsStore,
    },
    tensor::DType,
};
use burn_shard::{
    Checkpoint, Checkpoints, Consolidation, Error, Mesh, NamedParams, Part, Policy, Snapshot,
    WeightFiles,
};
use burn_shard_format::write_weights;
use tempfile::tempdir;

use crate::support::*;

#[derive(Module, Debug)]
enum Head {
    Dense(Linear),
}

#[derive(Module, Debug)]
struct Model {
    /// Square, so that only its values tell whether it was transposed.
    square: Linear,
    columns: Linear,
    norm: LayerNorm,
    normed: Normed,
    head: Head,
}

impl Model {
    fn lazy(device: &Device) -> Self {
        Self {
            square: LinearConfig::new(7, 7).init(device),
            columns: LinearConfig::new(7, 11)
                .with_layout(LinearLayout::Col)
                .init(device),
            norm: LayerNormConfig::new(11).init(device),
            normed: Normed::new(device),
            head: Head::Dense(LinearConfig::new(11, 5).init(device)),
        }
    }

    fn trained() -> Self {
        let mut model = seeded(Self::lazy(&plain()));
        model.write_param("normed.seen", [9]).unwrap();
        model
            .write_param("normed.norm.running_var", [2.0; 13])
            .unwrap();
        model
    }
}

#[track_caller]
fn assert_loads(files: &WeightFiles, want: &Model) {
    for site in Site::all() {
        let mut model = Model::lazy(&site.device);
        files.load(&mut model).unwrap();
        assert_all_close(&weights(&model), &weights(want), 0.0);
        assert_eq!(floats(&model.read_param("normed.seen").unwrap()), [9.0]);
        assert!(model.square.weight.val().is_require_grad());
        if let Some(mesh) = &site.mesh {
            assert_none_whole(mesh, &model, None);
        }
    }
}

#[test]
fn pytorchs_names_and_layouts_load_as_through_burn_store() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("weights.safetensors");
    let store = || SafetensorsStore::from_file(&path).skip_enum_variants(true);
    let adapter = BurnToPyTorchAdapter.chain(FloatCastAdapter::to(DType::BF16));
    let mut saving = store()
        .with_to_adapter(adapter)
        .with_key_remapping("^", "module.");
    Model::trained().save_into(&mut saving).unwrap();

    let adapter = PyTorchToBurnAdapter.chain(FloatCastAdapter::to(DType::F32));
    let mut loading = store()
        .with_from_adapter(adapter)
        .with_key_remapping(r"^module\.", "");
    let mut want = Model::lazy(&plain());
    want.load_from(&mut loading).unwrap();

    let files = WeightFiles::open(&path)
        .unwrap()
        .with_from_adapter(PyTorchToBurnAdapter);
    let files = files.with_key_remapping(r"^module\.(\w+)", "$1").unwrap();
    assert_loads(&files.skip_enum_variants(true), &want);
}

#[test]
fn burns_records_and_several_files_with_an_index_load() {
    let (folder, mut want) = (tempdir().unwrap(), Model::trained());
    want.freeze_part(Part::of("square.weight").slice(0, 1..3))
        .unwrap();
    want.clone()
        .save_file(folder.path().join("record"))
        .unwrap();
    let snapshot = Snapshot::of(&want).unwrap();
    let saved = Checkpoints::new(folder.path()).write(1, snapshot).unwrap();
    let options = Consolidation::new().with_max_file_bytes(300);
    Checkpoint::open(saved)
        .unwrap()
        .consolidate(folder.path().join("many"), options)
        .unwrap();
    assert!(fs::read_dir(folder.path().join("many")).unwrap().count() > 4);

    for name in [
        "record.bpk",
        "record",
        "many",
        "many/model.safetensors.index.json",
    ] {
        assert_loads(&WeightFiles::open(folder.path().join(name)).unwrap(), &want);
    }
}

fn files_of(folder: &Path, tensors: &[(&str, &[usize], f32)]) -> WeightFiles {
    let tensor = |(name, shape, value): &(&str, &[usize], f32)| {
        (
            (*name).to_owned(),
            shape.to_vec(),
            vec![*value; shape.iter().product()],
        )
    };
    let path = tempfile::tempdir_in(folder)
        .unwrap()
        .keep()
        .join("model.safetensors");
    write_weights(&path, &Vec::from_iter(tensors.iter().map(tensor))).unwrap();
    WeightFiles::open(path).unwrap()
}

#[test]
fn what_is_missing_unused_or_misshapen_is_reported_before_anything_changes() {
    let (folder, site) = (tempdir().unwrap(), Site::mesh(3, Policy::Whole));
    let files = files_of(
        folder.path(),
        &[
            ("hidden.weight", &[7, 13], 0.5),
            ("hidden.bias", &[13], 0.5),
            ("output.weight", &[11, 13], 0.5),
            ("extra", &[2], 0.5),
        ],
    );
    let mut model = site.mlp();
    model
        .freeze_part(Part::of("hidden.weight").slice(0, ..2))
        .unwrap();
    model.freeze_matching(regex("hidden.bias")).unwrap();
    let (mut want, table) = (weights(&model), model.param_table());
    let Err(Error::Mismatch(mismatches)) = files.load(&mut model) else {
        panic!("it is to be refused");
    };
    assert_eq!(weights(&model), want);
    assert_eq!(
        mismatches.to_string(),
        "missing: `output.bias`; unexpected: `extra`; misshapen: `output.weight` ([11, 13] in the \
         files, [13, 11] in the module)"
    );

    assert_eq!(files.load_partial(&mut model), Ok(mismatches));
    want.insert("hidden.weight".into(), [[0.5f32; 13]; 7].into());
    want.insert("hidden.bias".into(), [0.5f32; 13].into());
    assert_eq!(weights(&model), want);
    assert_eq!(model.param_table(), table);

    let mut adapted = site.mlp().apply_lora(Lora::new(2, 4.0));
    let missing = files.load_partial(&mut adapted).unwrap().missing;
    assert!(missing.contains(&"hidden.weight.lora.a".to_owned()));
    assert_eq!(
        adapted.read_param("hidden.weight").unwrap(),
        want["hidden.weight"]
    );

    let nothing = files.clone().with_key_remapping("^", "x").unwrap();
    assert_says(nothing.load_partial(&mut model), "does not fit");
    let collapsed = files.clone().with_key_remapping("bias", "weight").unwrap();
    assert_says(
        collapsed.load(&mut model),
        "are both remapped to `hidden.weight`",
    );
    assert_says(files.with_key_remapping("(", ""), "cannot remap `(`");
}

#[test]
fn a_tied_weight_loads_from_either_name_unless_the_two_differ() {
    let (folder, site) = (tempdir().unwrap(), Site::mesh(3, Policy::Stored));
    let weight = Param::from_tensor(noise([5, 3], 1, &plain()));
    let mut tied = site.put(vec![weight.clone(), weight]);
    let files = |tensors: &[_]| files_of(folder.path(), tensors);
    files(&[("1", &[5, 3], 0.25)]).load(&mut tied).unwrap();
    assert_eq!(floats(&weights(&tied)["0"]), [0.25; 15]);
    files(&[("0", &[5, 3], 0.5), ("1", &[5, 3], 0.5)])
        .load(&mut tied)
        .unwrap();
    assert_eq!(tied.param_table().unwrap()[0].aliases, ["1"]);
    let differing = files(&[("0", &[5, 3], 1.0), ("1", &[5, 3], 2.0)]);
    assert_says(differing.load(&mut tied), "different in the files");
    assert_eq!(floats(&weights(&tied)["1"]), [0.5; 15]);
}

#[test]
fn values_that_do_not_fit_and_damaged_files_are_refused() {
    let folder = tempdir().unwrap();
    let half = |_| Param::from_tensor(Tensor::<1>::ones([3], (&plain(), DType::F16)));
    let mut halves = [0, 1].map(half);
    let large = files_of(folder.path(), &[("0", &[3], 2.0), ("1", &[3], 1e6)]);
    assert_says(
        large.load(&mut halves),
        "`1`: value 0 is 1000000, which F16 cannot hold",
    );
    assert_eq!(floats(&weights(&halves)["0"]), [1.0; 3]);
    let floats = files_of(folder.path(), &[("seen", &[1], 2.5)]);
    assert_says(
        floats.load(&mut Normed::new(&plain())),
        "`seen` (F32 in the files",
    );

    let path = |name| folder.path().join(name);
    Model::trained().save_file(path("cut.bpk")).unwrap();
    Model::trained()
        .save_into(&mut SafetensorsStore::from_file(path("cut.safetensors")))
        .unwrap();
    for name in ["cut.bpk", "cut.safetensors"] {
        let bytes = fs::read(path(name)).unwrap();
        fs::write(path(name), &bytes[..bytes.len() - 9]).unwrap();
        assert_says(WeightFiles::open(path(name)), name);
    }
    assert_says(
        WeightFiles::open(path("absent.safetensors")),
        "absent.safetensors: No such file",
    );
}

#[test]
fn no_member_holds_more_than_its_share_of_a_model_that_is_initialised_or_loaded() {
    let layers = |device: &Device| {
        let initializers = [
            Initializer::Normal {
                mean: 0.0,
                std: 0.02,
            },
            Initializer::XavierUniform { gain: 1.0 },
            Initializer::KaimingNormal {
                gain: 1.0,
                fan_out_only: false,
            },
            Initializer::Constant { value: 0.5 },
        ];
        let config = || LinearConfig::new(101, 67).with_bias(false);
        Vec::from(initializers.map(|own| config().with_initializer(own).init(device)))
    };
    let folder = tempdir().unwrap();
    let path = folder.path().join("layers.bpk");
    layers(&plain()).save_file(&path).unwrap();
    for way in ["made on the mesh", "made elsewhere", "loaded"] {
        let mesh = Mesh::cpu(4).unwrap();
        let mut model = layers(&if way == "made elsewhere" {
            plain()
        } else {
            mesh.device()
        });
        match way {
            "loaded" => WeightFiles::open(&path).unwrap().load(&mut model).unwrap(),
            _ => model = mesh.shard(model).unwrap(),
        }
        for member in mesh.report().unwrap().members {
            // A slice has 25 or 26 of the 101 rows, and one more is the scratch of an initializer.
            assert!(member.held_bytes >= 4 * 25 * 67 * 4, "{way}: {member:?}");
            assert!(member.peak_bytes <= 5 * 26 * 67 * 4, "{way}: {member:?}");
        }
        drop(model);
    }
}

#[test]
fn a_file_that_goes_before_the_load_is_an_io_error() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("gone.safetensors");
    write_weights(&path, &[("weight".into(), vec![1, 1], vec![0.5])]).unwrap();
    let files = WeightFiles::open(&path).unwrap();
    fs::remove_file(&path).unwrap();
    let mut layer = LinearConfig::new(1, 1).with_bias(false).init(&plain());
    let error = files.load(&mut layer).unwrap_err();
    let source = std::error::Error::source(&error).unwrap();
    let kind = source.downcast_ref::<std::io::Error>().unwrap().kind();
    assert_eq!(kind, std::io::ErrorKind::NotFound);
}
