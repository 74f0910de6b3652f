//! Folders of safetensors files.

use std::fs;

use crate::{INDEX_FILE, WEIGHTS_FILE, Weights, write_weights};

#[test]
fn each_kind_of_damage_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(WEIGHTS_FILE);
    let refusal = || Weights::open(folder.path()).unwrap_err().to_string();
    assert!(refusal().contains("has neither model.safetensors nor"));
    fs::write(
        folder.path().join(INDEX_FILE),
        r#"{"weight_map": {"a": "../a"}}"#,
    )
    .unwrap();
    assert!(refusal().contains("`../a` is outside its folder"));

    let tensors = [
        ("a".into(), vec![2], vec![1.0, 2.0]),
        ("b".into(), vec![1, 1], vec![3.0]),
    ];
    write_weights(&path, &tensors).unwrap();
    assert_eq!(Weights::open(&path).unwrap().read_f32("b").unwrap(), [3.0]);
    let intact = fs::read(&path).unwrap();
    let misshapen = String::from_utf8_lossy(&intact[8..intact.len() - 12]).replace("[2]", "[3]");
    for (bytes, expected) in [
        (intact[..3].to_vec(), "it has only 3 bytes"),
        (intact[..20].to_vec(), "truncated inside its header"),
        (
            intact[..intact.len() - 1].to_vec(),
            "1 bytes are missing, from `b` on",
        ),
        (
            [&intact[..], &[0]].concat(),
            "1 bytes after its last tensor",
        ),
        (
            [&intact[..8], misshapen.as_bytes(), &[0; 12]].concat(),
            "damaged header",
        ),
        (b"version https://git-lfs".to_vec(), "Git LFS pointer"),
        (vec![0xff; 64], "not a safetensors file"),
    ] {
        fs::write(&path, bytes).unwrap();
        assert!(refusal().contains(expected), "{}", refusal());
    }
}
