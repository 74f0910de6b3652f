//! Folders of safetensors files.

use std::fs;

use super::assert_fails;
use crate::{INDEX_FILE, WEIGHTS_FILE, Weights, write_weights};

#[test]
fn each_kind_of_damage_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(WEIGHTS_FILE);
    let open = || Weights::open(folder.path());
    assert_fails(open(), "has neither model.safetensors nor");
    let index = r#"{"weight_map": {"a": "../a"}}"#;
    fs::write(folder.path().join(INDEX_FILE), index).unwrap();
    assert_fails(open(), "`../a` is outside its folder");

    let tensors = [
        ("a".into(), vec![2], vec![1.0, 2.0]),
        ("b".into(), vec![1, 1], vec![3.0]),
    ];
    write_weights(&path, &tensors).unwrap();
    assert_eq!(Weights::open(&path).unwrap().read_f32("b").unwrap(), [3.0]);
    let intact = fs::read(&path).unwrap();
    let misshapen = String::from_utf8_lossy(&intact[8..intact.len() - 12]).replace("[2]", "[3]");
    let misshapen = [&intact[..8], misshapen.as_bytes(), &[0; 12]].concat();
    let shorter = &intact[..intact.len() - 1];
    let longer = [&intact[..], &[0]].concat();
    for (bytes, expected) in [
        (&intact[..3], "it has only 3 bytes"),
        (&intact[..20], "truncated inside its header"),
        (shorter, "1 bytes are missing, from `b` on"),
        (&longer, "1 bytes after its last tensor"),
        (&misshapen, "damaged header"),
        (b"version https://git-lfs", "Git LFS pointer"),
        (&[0xff; 64], "not a safetensors file"),
    ] {
        fs::write(&path, bytes).unwrap();
        assert_fails(open(), expected);
    }
}
