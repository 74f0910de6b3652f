//! Saves that fail, and files that go bad.

use std::{fs, num::NonZero, path::Path, sync::atomic::Ordering::SeqCst};

use super::{assert_fails, damage_last_byte, draft, faulty_run, piece, saved, seed_of};
use crate::{Checkpoint, Consolidation, Draft, Dtype, Run};

fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let names = entries.map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> = names.map(|name| name.into_string().unwrap()).collect();
    names.sort();
    names
}

/// NVIDIA-NeMo/Automodel#3254: after a kill during a save, that step could not be saved again.
#[test]
fn a_failure_or_a_kill_at_any_operation_leaves_a_whole_checkpoint() {
    for (step, kills) in [(2, false), (2, true), (3, false), (3, true)] {
        for at in 0.. {
            let folder = tempfile::tempdir().unwrap();
            let run = Run::new(folder.path());
            run.save(1, draft(1.0), None).unwrap();
            run.save(2, draft(2.0), None).unwrap();

            let faulty = faulty_run(folder.path(), at, kills);
            let result = faulty.save(step, draft(9.0), NonZero::new(1));
            let was_struck = faulty.disk.fault.operations.load(SeqCst) > at;
            assert_eq!(result.is_err(), was_struck, "operation {at}");

            let seeds = run.steps().unwrap().into_iter();
            let seeds: Vec<_> = seeds
                .map(|(_, path)| seed_of(&Checkpoint::open(path).unwrap()))
                .collect();
            let latest = seed_of(&Checkpoint::open(folder.path()).unwrap());
            assert!(
                latest == 9.0 || was_struck && seeds == [1.0, 2.0],
                "operation {at}: {seeds:?}"
            );

            run.save(step, draft(5.0), NonZero::new(1)).unwrap();
            assert_eq!(names(folder.path()), [format!("step-{step}")]);
            assert_eq!(seed_of(&Checkpoint::open(folder.path()).unwrap()), 5.0);
            if !was_struck {
                assert!(at > 25, "a save has only {at} operations");
                break;
            }
        }
    }
}

#[test]
fn a_kill_at_any_operation_leaves_all_parts_of_one_save() {
    let in_parts = |seed| {
        let mut whole = Draft::default();
        whole.add_part("actor".into(), draft(seed));
        whole.add_part("critic".into(), draft(seed));
        whole
    };
    for at in 0.. {
        let folder = tempfile::tempdir().unwrap();
        let run = Run::new(folder.path());
        run.save(1, in_parts(1.0), None).unwrap();
        let result = faulty_run(folder.path(), at, true).save(1, in_parts(9.0), None);

        let latest = Checkpoint::open(folder.path()).unwrap();
        let seeds = ["actor", "critic"].map(|name| seed_of(&latest.part(name).unwrap()));
        assert!(
            seeds == [9.0; 2] || result.is_err() && seeds == [1.0; 2],
            "operation {at}"
        );
        if result.is_ok() {
            assert!(at > 50, "a save has only {at} operations");
            break;
        }
    }
}

#[test]
fn a_tensor_that_cannot_be_read_fails_the_save() {
    let folder = tempfile::tempdir().unwrap();
    let mut broken = draft(1.0);
    let lost = piece("model-0", 0..1, Err("the device is gone".to_owned()));
    broken.add_tensor("lost", Dtype::F32, &[1], 0, vec![lost]);
    let saving = Run::new(folder.path()).save(1, broken, None);
    assert_fails(saving, "`lost` could not be read: the device is gone");
    assert!(names(folder.path()).is_empty());
}

#[test]
fn keeping_counts_by_number_and_spares_later_steps_and_other_folders() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("step-1.mine")).unwrap();
    let run = Run::new(folder.path());
    for step in [100, 8, 9, 10, 11] {
        run.save(step, draft(0.0), NonZero::new(2)).unwrap();
    }
    assert_eq!(
        names(folder.path()),
        ["step-1.mine", "step-10", "step-100", "step-11"]
    );
}

#[test]
fn any_flipped_truncated_or_missing_file_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let path = saved(folder.path(), draft(1.0)).folder().to_owned();
    let fault = || match Checkpoint::open(&path) {
        Ok(checkpoint) => checkpoint.faults().remove(0).to_string(),
        Err(error) => error.to_string(),
    };
    for name in names(&path) {
        let file = path.join(&name);
        let intact = fs::read(&file).unwrap();
        let flips = (0..intact.len()).map(|at| {
            let mut bytes = intact.clone();
            bytes[at] ^= 1 << (at % 8);
            bytes
        });
        let lengths = [0, 7, intact.len() / 2, intact.len() - 1].map(|len| intact[..len].to_vec());
        for bytes in flips.chain(lengths).chain([[&intact[..], b" "].concat()]) {
            fs::write(&file, bytes).unwrap();
            assert!(fault().contains(&name), "{}", fault());
        }
        fs::remove_file(&file).unwrap();
        assert!(fault().contains(&name), "{}", fault());
        fs::write(&file, intact).unwrap();
    }
}

#[test]
fn a_damaged_checkpoint_is_passed_over_but_never_for_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let run = Run::new(folder.path().join("run"));
    assert!(run.latest_intact().unwrap().0.is_none());
    let damage = |step: &Path| damage_last_byte(&step.join("model-1.safetensors"));
    let [first, second] = [1, 2].map(|step| run.save(step, draft(step as f32), None).unwrap());
    damage(&second);
    let (checkpoint, faults) = run.latest_intact().unwrap();
    assert_eq!(seed_of(&checkpoint.unwrap()), 1.0);
    let fault = faults[0].to_string();
    assert!(fault.contains("step-2/model-1.safetensors: is damaged: `middle`"));

    let out = folder.path().join("out");
    let damaged = Checkpoint::open(&second).unwrap();
    let consolidating = damaged.consolidate(out, Consolidation::new());
    assert_fails(consolidating, "model-1.safetensors");
    assert_eq!(names(folder.path()), ["run"]);

    damage(&first);
    assert_fails(run.latest_intact(), "has only damaged checkpoints");
}
