//! Files that another process is asked to write.

use std::{fs, path::Path};

use super::{assert_fails, draft, saved, seed_of};
use crate::{Delegate, Draft, FileOrder, PieceBytes, Run};

fn delegated(delegate: Delegate) -> Draft {
    let mut draft = draft(1.0);
    draft.delegate("model-1", delegate);
    draft
}

fn write_zeros(order: &FileOrder) -> std::io::Result<Option<Vec<u64>>> {
    let zeros = |piece: &crate::order::PieceOrder| Ok(Box::new(vec![0u8; piece.len]) as PieceBytes);
    let written = order.carry_out(order.pieces.iter().map(zeros));
    written.map_err(std::io::Error::other)
}

#[test]
fn a_delegate_that_sees_the_folder_writes_its_file() {
    let folder = tempfile::tempdir().unwrap();
    let checkpoint = saved(folder.path(), delegated(Box::new(write_zeros)));
    assert!(checkpoint.faults().is_empty());
    let bytes = checkpoint.read("rows").unwrap().1;
    let rows = bytes.chunks(5 * size_of::<f32>());
    let are_zero: Vec<_> = rows.map(|row| row.iter().all(|byte| *byte == 0)).collect();
    assert_eq!(are_zero, [false, false, false, true, true, false, false]);
}

#[test]
fn one_that_sees_another_folder_of_that_name_does_not() {
    let folder = tempfile::tempdir().unwrap();
    let elsewhere = |order: &FileOrder| {
        let mut order = order.clone();
        order.witness.as_mut().unwrap().push("-of-an-older-save");
        write_zeros(&order)
    };
    let checkpoint = saved(folder.path(), delegated(Box::new(elsewhere)));
    assert_eq!(seed_of(&checkpoint), 1.0);
}

#[test]
fn a_file_that_is_missing_or_short_leaves_no_checkpoint() {
    let fails: Delegate = Box::new(|_| Err(std::io::Error::other("its disk is full")));
    let is_cut_short: Delegate = Box::new(|order| {
        let checksums = write_zeros(order);
        fs::write(Path::new(&order.path), &order.header).unwrap();
        checksums
    });
    for (delegate, cause) in [(fails, "disk is full"), (is_cut_short, "this one sees")] {
        let folder = tempfile::tempdir().unwrap();
        let saving = Run::new(folder.path()).save(1, delegated(delegate), None);
        assert_fails(saving, cause);
        assert!(!folder.path().join("step-1").exists());
    }
}
