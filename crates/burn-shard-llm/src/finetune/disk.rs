//! Room on the disk: what a run will need, and the wait for more.

use std::{
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use burn_shard::{Checkpoints, Offload, ParamInfo};
use bytesize::ByteSize;

use super::{Event, Finetune, Method, Notify, Plan, earlier::Earlier, memory::Work};
use crate::{Error, ExportDtype, Pretrained};

const PATIENCE: Duration = Duration::from_secs(600);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// A file takes whole blocks of the disk.
const BLOCK: u64 = 4096;
/// What a step adds to the metrics and to TensorBoard's file, and the most steps that are counted.
const STEP_BYTES: u64 = 400;
const COUNTED_STEPS: usize = 1 << 20;
/// The run's other records, and the blocks of an export's small files.
const RECORDS: u64 = 256 << 10;

pub(super) fn check_writable(folder: &Path) -> Result<(), Error> {
    let nearest = nearest_folder(folder);
    if !nearest.is_dir() {
        return Err(Error::file(nearest, "is not a folder"));
    }
    // A file without a name, which leaves nothing behind.
    match tempfile::tempfile_in(nearest) {
        Ok(_) => Ok(()),
        Err(error) => Err(Error::caused(
            nearest,
            format!("cannot be written to: {error}"),
            error,
        )),
    }
}

/// The folder, or the first above it that exists.
fn nearest_folder(folder: &Path) -> &Path {
    let mut folders = folder.ancestors();
    let nearest = folders.find(|path| path.symlink_metadata().is_ok());
    nearest.unwrap_or(Path::new("."))
}

/// An absolute path without links, as far as it exists.
pub(super) fn resolved(path: &Path) -> PathBuf {
    let nearest = nearest_folder(path);
    let rest = path.strip_prefix(nearest).unwrap_or(path);
    nearest
        .canonicalize()
        .map_or_else(|_| path.to_owned(), |start| start.join(rest))
}

pub(super) fn check_room(
    settings: &Finetune,
    pretrained: &Pretrained,
    work: &Work<'_>,
    earlier: &Earlier,
    plan: &Plan,
) -> Result<(), Error> {
    let mut needed = needed_bytes(settings, pretrained, work, earlier, plan.steps)?;
    if let Some(offload) = &plan.offload
        && let Offload::Folder(folder) = &offload.to
    {
        check_writable(folder)?;
        let advice = ", or raise --memory-limit, or --offload to another disk";
        check_space(folder, offload.space_bytes, advice)?;
        if are_on_one_disk(folder, &settings.out) {
            needed = needed.saturating_add(offload.space_bytes);
        }
    }
    let advice = match (settings.save_every, settings.keep) {
        (Some(_), None | Some(2..)) => ", or keep fewer checkpoints with --keep",
        _ if settings.save_minutes > 0.0 => {
            ", or do without saves by the clock with --save-minutes 0"
        }
        _ => "",
    };
    check_space(&settings.out, needed, advice)
}

fn check_space(folder: &Path, needed: u64, advice: &str) -> Result<(), Error> {
    // Some file systems report no size at all.
    let disk = fs4::statvfs(nearest_folder(folder)).ok();
    match disk.filter(|disk| disk.total_space() > 0) {
        Some(disk) if disk.available_space() < needed => {
            let problem = format!(
                "the run will need {} of space, but the disk has {} free: make room{advice}",
                ByteSize(needed),
                ByteSize(disk.available_space()),
            );
            Err(Error::file(folder, problem))
        }
        _ => Ok(()),
    }
}

#[cfg(unix)]
fn are_on_one_disk(first: &Path, second: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    let disk = |folder| Some(nearest_folder(folder).metadata().ok()?.dev());
    disk(first).is_some_and(|own| Some(own) == disk(second))
}

#[cfg(not(unix))]
fn are_on_one_disk(_: &Path, _: &Path) -> bool {
    false
}

/// The most by which the run's folder will have grown at any time.
fn needed_bytes(
    settings: &Finetune,
    pretrained: &Pretrained,
    work: &Work<'_>,
    earlier: &Earlier,
    steps: usize,
) -> Result<u64, Error> {
    let bytes = |keep: fn(&ParamInfo) -> bool| {
        let kept = work.table.iter().filter(|row| keep(row));
        kept.map(|row| work.storages.bytes(row)).sum::<u64>()
    };
    let (tensors, members) = (work.table.len() as u64, work.members as u64);
    let [exported_elements, files] = pretrained.export_size()?;
    let element = if settings.export_dtype == ExportDtype::F32 {
        4
    } else {
        2
    };
    let export = element * exported_elements + files + 200 * tensors;
    let trained = bytes(|row| row.trainable_elements() > 0);
    let mut adapter = 0;
    if settings.has_adapters() {
        let given = pretrained.adapter.as_ref().map_or(0, |own| own.bytes());
        // A tied table is saved under both its names.
        let tied = bytes(|row| row.trainable_elements() > 0 && !row.aliases.is_empty());
        let added = 4 * 2 * (work.architecture.vocab_size * work.architecture.width) as u64;
        let added = if settings.add_tokens.is_empty() {
            tied
        } else {
            added
        };
        let factors = bytes(|row| row.name.contains(".lora.") || row.trainable_elements() > 0);
        adapter = given + factors + added + files + 200 * tensors;
    }
    let moments = match settings.perturb {
        Some(Method::Mezo) => 0,
        _ => 2 * trained,
    };
    let masks = bytes(|row| row.trainable_elements() > 0 && row.frozen_elements > 0) / 4;
    // The manifest and the headers list each member's piece of a weight and of its moments.
    let lists = tensors * (1500 + 900 * members) + (3 * members + 3) * BLOCK;
    // Checkpoints share their frozen weights, and then the export's files too.
    let (shared, checkpoint) = match bytes(|row| row.trainable_elements() == 0) {
        0 => (0, trained + moments + masks + lists + files),
        frozen => (frozen + files, trained + moments + masks + lists),
    };
    let done = earlier.step();
    let records = RECORDS + STEP_BYTES * (steps - done).min(COUNTED_STEPS) as u64;
    // The best step is replaced only once the next best is complete, and each has its own card.
    let best = u64::from(settings.keep_best) * (shared + 2 * (checkpoint + files));

    let saves = match settings.save_every {
        _ if done == steps || !settings.keeps_checkpoints() => 0,
        Some(every) => steps.div_ceil(every) - done / every,
        None => 1,
    };
    let present = Checkpoints::new(earlier.claim.checkpoints()).steps()?.len();
    // A save makes room only once it is complete.
    let (at_peak, at_end) = match settings.keep {
        Some(keep) => {
            let added = keep.saturating_sub(present);
            (saves.min(added.saturating_add(1)), saves.min(added))
        }
        None => (saves, saves),
    };
    let by_clock = match settings.save_every {
        _ if settings.save_minutes == 0.0 => 0,
        Some(1) => 0,
        _ => (steps - done).saturating_sub(1),
    };
    let at_peak = at_peak.saturating_add(by_clock.min(1)).max(by_clock.min(2));
    let size = |count: usize| checkpoint.saturating_mul(count as u64);
    let at_end = match settings.keeps_checkpoints() {
        true => size(at_end).saturating_add(export + adapter + files),
        // The export goes through a checkpoint of the weights, which is gone before the adapter comes.
        false => size(by_clock.min(1)) + export + (shared + checkpoint - moments).max(adapter),
    };
    let once = records + best + if at_peak > 0 { shared } else { 0 };
    Ok(size(at_peak).max(at_end).saturating_add(once))
}

/// Tries a write again for ten minutes while the disk is full.
pub(super) fn patiently<T>(
    notify: Notify<'_>,
    write: impl FnMut() -> Result<T, Error>,
) -> Result<T, Error> {
    retry_for(PATIENCE, notify, write)
}

fn retry_for<T>(
    patience: Duration,
    notify: Notify<'_>,
    mut write: impl FnMut() -> Result<T, Error>,
) -> Result<T, Error> {
    let mut full_since = None;
    loop {
        let error = match write() {
            Err(error) if error.is_disk_full() => error,
            result => return result,
        };
        let since = full_since.get_or_insert_with(|| {
            notify(Event::Warning(&format!(
                "the disk is full, so the run keeps its state and tries again for {} minutes: {error}",
                patience.as_secs() / 60
            )));
            Instant::now()
        });
        let waited = since.elapsed();
        if waited >= patience {
            return Err(error);
        }
        let pause = (waited / 4).clamp(Duration::from_millis(200), LONGEST_PAUSE);
        thread::sleep(pause.min(patience - waited));
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::io;

    use super::*;
    use crate::error::InFile;

    const ENOSPC: i32 = 28;
    const EACCES: i32 = 13;

    /// Whether a write that fails this often succeeds, its tries, and the warnings.
    fn outcome(number: i32, failures: usize, patience: Duration) -> (bool, usize, usize) {
        let (mut tries, mut warnings) = (0, 0);
        let result = retry_for(patience, &mut |_| warnings += 1, || {
            tries += 1;
            match tries <= failures {
                true => Err(io::Error::from_raw_os_error(number)).in_file("out".as_ref()),
                false => Ok(()),
            }
        });
        (result.is_ok(), tries, warnings)
    }

    #[test]
    fn only_a_full_disk_is_waited_for_and_not_for_ever() {
        assert_eq!(outcome(ENOSPC, 2, PATIENCE), (true, 3, 1));
        assert_eq!(outcome(EACCES, 2, PATIENCE), (false, 1, 0));
        let (is_written, _, warnings) = outcome(ENOSPC, usize::MAX, Duration::from_millis(50));
        assert_eq!((is_written, warnings), (false, 1));
    }
}
