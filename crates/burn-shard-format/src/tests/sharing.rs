//! Files that checkpoints have in common.

use std::{
    fs, num::NonZero, os::unix::fs::MetadataExt, path::Path, sync::atomic::Ordering::SeqCst,
};

use super::{add, damage_last_byte, draft, faulty_run, seed_of, values};
use crate::{Checkpoint, Draft, Run};

const FILE: &str = "frozen-0.safetensors";
const PART: &str = "base";

/// Adds a shared file of two tensors, of which the second has this seed.
fn add_frozen(mut draft: Draft, frozen_seed: f32) -> Draft {
    add(&mut draft, "first", "frozen", &[5, 3], 0, &[5], 0.0);
    add(&mut draft, "second", "frozen", &[7], 0, &[7], frozen_seed);
    draft.share("frozen-0");
    draft
}

fn with_frozen(seed: f32, frozen_seed: f32) -> Draft {
    add_frozen(draft(seed), frozen_seed)
}

/// Files are written in parallel, but a part's come after the others. So the link is the operation
/// of the same number in every save.
fn with_frozen_part(seed: f32, frozen_seed: f32) -> Draft {
    let mut draft = draft(seed);
    draft.add_part(PART.into(), add_frozen(Draft::default(), frozen_seed));
    draft
}

fn seeds(folder: &Path) -> [f32; 2] {
    let checkpoint = Checkpoint::open(folder).unwrap();
    let part = checkpoint.part(PART);
    let frozen = part.as_ref().unwrap_or(&checkpoint);
    let read = |key| bytemuck::pod_collect_to_vec::<u8, f32>(&frozen.read(key).unwrap().1);
    assert_eq!(read("first"), values(&[5, 3], 0.0));
    [seed_of(&checkpoint), read("second")[0]]
}

fn inode(folder: &Path, file: &str) -> u64 {
    folder.join(file).metadata().unwrap().ino()
}

#[test]
fn an_unchanged_file_is_linked_and_outlives_the_checkpoint_that_wrote_it() {
    let folder = tempfile::tempdir().unwrap();
    let run = Run::new(folder.path());
    let [first, second, third] = [(1, 5.0), (2, 5.0), (3, 6.0)]
        .map(|(step, frozen)| run.save(step, with_frozen(1.0, frozen), None).unwrap());
    assert_eq!(inode(&first, FILE), inode(&second, FILE));
    assert_ne!(inode(&second, FILE), inode(&third, FILE));
    let unshared = "model-0.safetensors";
    assert_ne!(inode(&first, unshared), inode(&second, unshared));

    assert_eq!(seeds(&first), [1.0, 5.0]);
    fs::remove_dir_all(first).unwrap();
    assert_eq!([seeds(&second), seeds(&third)], [[1.0, 5.0], [1.0, 6.0]]);
}

#[test]
fn damage_is_not_passed_on() {
    let folder = tempfile::tempdir().unwrap();
    let run = Run::new(folder.path());
    let path = run.save(1, with_frozen(1.0, 5.0), None).unwrap().join(FILE);
    damage_last_byte(&path);
    let second = run.save(2, with_frozen(2.0, 5.0), None).unwrap();
    assert_eq!(seeds(&second), [2.0, 5.0]);
}

#[test]
fn a_failure_at_any_operation_leaves_a_whole_checkpoint_and_a_failed_link_becomes_a_copy() {
    for frozen_seed in [5.0, 6.0] {
        let mut survived = 0;
        for at in 0.. {
            let folder = tempfile::tempdir().unwrap();
            let run = Run::new(folder.path());
            run.save(1, with_frozen_part(1.0, 5.0), None).unwrap();
            let faulty = faulty_run(folder.path(), at, false);
            let result = faulty.save(2, with_frozen_part(2.0, frozen_seed), NonZero::new(1));
            let latest = seeds(folder.path());
            assert!(latest == [2.0, frozen_seed] || result.is_err() && latest == [1.0, 5.0]);
            if faulty.disk.fault.operations.load(SeqCst) <= at {
                break;
            }
            survived += usize::from(result.is_ok());
        }
        assert_eq!(survived, usize::from(frozen_seed == 5.0));
    }
}
