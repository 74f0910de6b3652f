//! Manifests that lie, and consolidation.

use std::fs;

use proptest::{prelude::*, test_runner::RngSeed};
use safetensors::SafeTensors;
use serde_json::{Value, json};

use super::{PARAMS, add, assert_fails, draft, saved, values};
use crate::{
    AdapterRecord, Checkpoint, Consolidation, Draft, Dtype, Error, ExportRecord, ExportTensor,
    MANIFEST_FILE, Manifest, Precision, WEIGHTS_FILE, Weights,
};

/// Opens the checkpoint with another manifest, whose own checksum is right.
fn resealed(checkpoint: &Checkpoint, manifest: &Manifest) -> Result<Checkpoint, Error> {
    fs::write(checkpoint.folder().join(MANIFEST_FILE), manifest.to_text()).unwrap();
    Checkpoint::open(checkpoint.folder())
}

#[test]
fn a_manifest_that_makes_no_sense_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let checkpoint = saved(folder.path(), draft(1.0));
    let file = json!(checkpoint.manifest().files["model-0.safetensors"]);
    let refusal = |place: &str, value: Value| {
        let mut manifest = json!(checkpoint.manifest());
        *manifest.pointer_mut(place).unwrap() = value;
        resealed(&checkpoint, &serde_json::from_value(manifest).unwrap())
    };
    let of_rows = |field: &str, value| refusal(&format!("/tensors/rows/{field}"), value);
    assert_fails(
        of_rows("shape", json!([1u64 << 40, 1u64 << 40])),
        "absurd shape",
    );
    assert_fails(of_rows("dim", json!(2)), "no dimension 2");
    let unfilled = "overlap, or do not fill";
    assert_fails(of_rows("shape", json!([7, 1u64 << 30])), unfilled);
    assert_fails(of_rows("pieces/1/offset", json!(u64::MAX)), unfilled);
    let uncovered = "overlapping or missing slices";
    assert_fails(of_rows("pieces/1/start", json!(2)), uncovered);
    assert_fails(of_rows("pieces", json!([])), uncovered);
    assert_fails(
        of_rows("pieces/0/file", json!("../other")),
        "not one of its files",
    );
    let outside = "outside the checkpoint's folder";
    assert_fails(refusal("/files", json!({"../other": file})), outside);
    assert_fails(refusal("/files", json!({"/other": file})), outside);
    assert_fails(
        refusal("/params/0/value", Value::Null),
        "`rows` has no value",
    );
    assert_fails(refusal("/params/1/name", json!("tied")), "shares a name");
    let moment = "/optimizer/state/rows/tensors/moment_1";
    assert_fails(refusal(moment, json!("gone")), "`gone` is missing");
    let export = json!({"tensors": [], "files": {"../config": "bias"}});
    assert_fails(refusal("/export", export), "outside its folder");

    let newer = r#"{"format": "burn-shard checkpoint", "version": 99, "params": "of a new kind"}"#;
    fs::write(checkpoint.folder().join(MANIFEST_FILE), newer).unwrap();
    assert_fails(Checkpoint::open(folder.path()), "version 99");
}

fn leaves(value: &mut Value) -> Vec<&mut Value> {
    match value {
        Value::Array(items) => items.iter_mut().flat_map(leaves).collect(),
        Value::Object(fields) => fields.values_mut().flat_map(leaves).collect(),
        leaf => vec![leaf],
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 300,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_slices_read_back_as_the_whole(
        outer in 1..5usize,
        lens in prop::collection::vec(1..9usize, 1..5),
        inner in 1..12usize,
    ) {
        let folder = tempfile::tempdir().unwrap();
        let mut draft = Draft::default();
        let shape = [outer, lens.iter().sum(), inner];
        add(&mut draft, "x", "model", &shape, 1, &lens, 0.5);
        let bytes = saved(folder.path(), draft).read("x").unwrap().1;
        let want = values(&shape, 0.5);
        prop_assert_eq!(bytes, bytemuck::cast_slice::<f32, u8>(&want));
    }

    #[test]
    fn an_edited_manifest_is_refused_or_gives_only_saved_bytes(
        edits in prop::collection::vec((any::<prop::sample::Index>(), 0..70u32, -1..2i64), 1..4),
    ) {
        let folder = tempfile::tempdir().unwrap();
        let checkpoint = saved(folder.path(), draft(1.0));
        let mut manifest = json!(checkpoint.manifest());
        for (leaf, power, offset) in edits {
            let mut numbers: Vec<_> = leaves(&mut manifest).into_iter().filter(|v| v.is_u64()).collect();
            let index = leaf.index(numbers.len());
            let base = 1u64.checked_shl(power).unwrap_or(numbers[index].as_u64().unwrap());
            *numbers[index] = json!(base.saturating_add_signed(offset));
        }
        let original: Vec<_> = PARAMS.map(|(name, ..)| checkpoint.read(name).unwrap().1).into();
        if let Ok(opened) = resealed(&checkpoint, &serde_json::from_value(manifest).unwrap()) {
            for ((name, ..), original) in PARAMS.iter().zip(original) {
                prop_assert!(opened.read(name).map_or(true, |(_, bytes)| bytes == original));
            }
        }
    }
}

/// deepspeedai/DeepSpeed#4025: consolidation loaded the optimizer's state too.
#[test]
fn consolidation_needs_no_moments_and_writes_every_alias() {
    let folder = tempfile::tempdir().unwrap();
    let checkpoint = saved(folder.path(), draft(1.0));
    for member in 0..2 {
        let name = format!("optimizer-{member}.safetensors");
        fs::remove_file(checkpoint.folder().join(name)).unwrap();
    }
    let one_file = Consolidation::new();
    let half = one_file.with_precision(Precision::F16);
    for (name, options, files) in [
        ("f32", one_file, 1),
        ("bf16", one_file.with_precision(Precision::Bf16), 1),
        ("f16", half.with_max_file_bytes(150), 4),
    ] {
        let out = folder.path().join(name);
        checkpoint.consolidate(&out, options).unwrap();
        assert_eq!(fs::read_dir(&out).unwrap().count(), files);
        let weights = Weights::open(&out).unwrap();
        assert_eq!(weights.shapes().len(), 4);
        assert_eq!(
            format!("{:?}", weights.dtype("rows").unwrap()),
            name.to_uppercase()
        );
        for (name, shape, ..) in PARAMS {
            assert_eq!(weights.read_f32(name).unwrap(), values(shape, 1.0));
        }
        assert_eq!(weights.read_f32("tied").unwrap(), values(&[7, 5], 1.0));
        assert_fails(checkpoint.consolidate(&out, options), "already exists");
    }
}

#[test]
fn a_value_that_f16_cannot_hold_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let options = Consolidation::new().with_precision(Precision::F16);
    let checkpoint = saved(folder.path(), draft(70_000.0));
    let consolidating = checkpoint.consolidate(folder.path().join("out"), options);
    assert_fails(consolidating, "`rows` holds 70000, which F16 cannot");
}

#[test]
fn an_export_renames_and_merges() {
    let folder = tempfile::tempdir().unwrap();
    let mut draft = draft(1.0);
    add(&mut draft, "left", "model", &[7, 2], 0, &[4, 3], 0.0);
    add(&mut draft, "right", "model", &[2, 5], 1, &[1, 4], -1.0);
    let mut merged = ExportTensor::new("merged", "rows");
    merged.adapter = Some(AdapterRecord {
        left: "left".into(),
        right: "right".into(),
        scale: 2.0,
    });
    draft.manifest.export = Some(ExportRecord {
        tensors: vec![merged],
        ..ExportRecord::default()
    });
    let out = folder.path().join("out");
    let checkpoint = saved(folder.path(), draft);
    checkpoint.consolidate(&out, Consolidation::new()).unwrap();

    let (base, left, right) = (values(&[35], 1.0), values(&[14], 0.0), values(&[10], -1.0));
    let product =
        |i: usize| left[i / 5 * 2] * right[i % 5] + left[i / 5 * 2 + 1] * right[5 + i % 5];
    let want: Vec<f32> = (0..35).map(|i| base[i] + 2.0 * product(i)).collect();
    let bytes = fs::read(out.join(WEIGHTS_FILE)).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    assert_eq!(file.names(), ["merged"]);
    let merged = file.tensor("merged").unwrap();
    assert_eq!(
        (merged.dtype(), merged.data()),
        (Dtype::F32, bytemuck::cast_slice(&want))
    );
}

#[test]
fn an_export_transposes_a_band_at_a_time() {
    let folder = tempfile::tempdir().unwrap();
    let mut draft = draft(1.0);
    let matrices = [
        ("wide", [5, 13]),
        ("tall", [31, 3]),
        ("empty", [0, 3]),
        ("small", [2, 3]),
        ("ragged", [11, 7]),
        ("long", [3, 61]),
    ];
    let mut export = ExportRecord::default();
    for (name, shape) in matrices {
        add(
            &mut draft,
            name,
            "model",
            &shape,
            1,
            &[2, shape[1] - 2],
            0.0,
        );
        let mut tensor = ExportTensor::new(name, name);
        tensor.transposed = true;
        export.tensors.push(tensor);
    }
    draft.manifest.export = Some(export);
    let checkpoint = saved(folder.path(), draft);
    for precision in [Precision::F32, Precision::F16] {
        let out = folder.path().join(format!("{precision:?}"));
        let options = Consolidation::new().with_precision(precision);
        checkpoint.consolidate(&out, options).unwrap();
        assert_eq!(std::fs::read_dir(&out).unwrap().count(), 1);
        let weights = crate::Weights::open(out).unwrap();
        for (name, [rows, columns]) in matrices {
            let own = values(&[rows, columns], 0.0);
            let want = (0..own.len()).map(|i| own[i % rows * columns + i / rows]);
            assert_eq!(weights.read_f32(name).unwrap(), Vec::from_iter(want));
            assert!(
                weights
                    .shapes()
                    .any(|found| found == (name, &[columns, rows]))
            );
        }
    }
}

#[test]
fn a_members_file_is_plain_safetensors() {
    let folder = tempfile::tempdir().unwrap();
    let checkpoint = saved(folder.path(), draft(1.0));
    let bytes = fs::read(checkpoint.folder().join("model-2.safetensors")).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    assert_eq!(file.tensor("middle").unwrap().shape(), [3, 3, 2]);
    assert_eq!(
        file.tensor("rows").unwrap().data(),
        bytemuck::cast_slice::<f32, u8>(&values(&[7, 5], 1.0)[25..])
    );
}

#[test]
fn a_tensor_is_known_by_its_bytes_even_if_it_has_none() {
    let folder = tempfile::tempdir().unwrap();
    let mut draft = draft(1.0);
    add(&mut draft, "empty", "model", &[0, 4], 1, &[2, 2], 0.0);
    let checkpoint = saved(folder.path(), draft);
    assert!(checkpoint.was_saved_as("empty", &[]) && !checkpoint.was_saved_as("empty", &[0]));
    let mut bytes = checkpoint.read("middle").unwrap().1;
    assert!(checkpoint.was_saved_as("middle", &bytes) && !checkpoint.was_saved_as("middle", &[]));
    bytes[100] ^= 1;
    assert!(!checkpoint.was_saved_as("middle", &bytes));
}
