//! The room on the disk that a run will need.

use std::path::Path;

use burn_shard::{Checkpoints, Offload, ParamInfo};
use bytesize::ByteSize;

use super::{earlier::EarlierRun, memory::Workload};
use crate::{
    Error, ExportDtype, Method, Plan, Pretrained, Setting,
    finetune::{
        folder::{check_writable, nearest_folder},
        settings::RunRecipe,
    },
};

/// A file takes whole blocks of the disk.
const BLOCK: u64 = 4096;
/// What a step adds to the metrics and to TensorBoard's file, and the most steps that are counted.
const STEP_BYTES: u64 = 400;
const COUNTED_STEPS: usize = 1 << 20;
/// The run's other records, and the blocks of an export's small files.
const RECORDS: u64 = 256 << 10;

pub(crate) fn check_room(
    recipe: &RunRecipe,
    pretrained: &Pretrained,
    work: &Workload<'_>,
    earlier: &EarlierRun,
    plan: &Plan,
) -> Result<(), Error> {
    use Setting::{Keep, MemoryLimit, SaveMinutes};
    let mut needed = needed_bytes(recipe, pretrained, work, earlier, plan.steps)?;
    if let Some(offload) = &plan.offload
        && let Offload::Folder(folder) = &offload.to
    {
        check_writable(folder)?;
        let advice = format!(
            ", or raise {MemoryLimit}, or {} to another disk",
            Setting::Offload
        );
        check_space(folder, offload.space_bytes, &advice)?;
        if are_on_one_disk(folder, &recipe.out) {
            needed = needed.saturating_add(offload.space_bytes);
        }
    }
    let advice = match (recipe.save_every, recipe.keep) {
        (Some(_), None | Some(2..)) => format!(", or keep fewer checkpoints with {Keep}"),
        _ if recipe.save_minutes > 0.0 => {
            format!(", or do without saves by the clock with {SaveMinutes} 0")
        }
        _ => String::new(),
    };
    check_space(&recipe.out, needed, &advice)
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

/// Returns the most by which the run's folder will have grown at any time.
fn needed_bytes(
    recipe: &RunRecipe,
    pretrained: &Pretrained,
    work: &Workload<'_>,
    earlier: &EarlierRun,
    steps: usize,
) -> Result<u64, Error> {
    let bytes = |keep: fn(&ParamInfo) -> bool| {
        let kept = work.table.iter().filter(|row| keep(row));
        kept.map(|row| work.storages.bytes(row)).sum::<u64>()
    };
    let tensors = work.table.len() as u64;
    let members = work.members as u64;
    let [exported_elements, files] = pretrained.export_size()?;
    let is_wide = recipe.export_dtype == ExportDtype::F32;
    let element = if is_wide { 4 } else { 2 };
    let export = element * exported_elements + files + 200 * tensors;
    let trained = bytes(|row| row.trainable_elements() > 0);
    let mut adapter = 0;
    if recipe.has_adapters() {
        let given = pretrained.adapter.as_ref().map_or(0, |own| own.bytes());
        // A tied table is saved under both its names.
        let tied = bytes(|row| row.trainable_elements() > 0 && !row.aliases.is_empty());
        let tables = 4 * 2 * (work.architecture.vocab_size * work.architecture.width) as u64;
        let adds_tokens = !recipe.add_tokens.is_empty();
        let added = if adds_tokens { tables } else { tied };
        let factors = bytes(|row| row.name.contains(".lora.") || row.trainable_elements() > 0);
        adapter = given + factors + added + files + 200 * tensors;
    }
    let moments = match recipe.perturb {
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
    let best = u64::from(recipe.keep_best) * (shared + 2 * (checkpoint + files));

    let saves = match recipe.save_every {
        _ if done == steps || !recipe.keeps_checkpoints() => 0,
        Some(every) => steps.div_ceil(every) - done / every,
        None => 1,
    };
    let checkpoints = Checkpoints::new(earlier.reservation.checkpoints());
    let present = checkpoints.steps()?.len();
    // A save makes room only once it is complete.
    let (at_peak, at_end) = match recipe.keep {
        Some(keep) => {
            let added = keep.saturating_sub(present);
            (saves.min(added.saturating_add(1)), saves.min(added))
        }
        None => (saves, saves),
    };
    let by_clock = match recipe.save_every {
        _ if recipe.save_minutes == 0.0 => 0,
        Some(1) => 0,
        _ => (steps - done).saturating_sub(1),
    };
    let at_peak = at_peak.saturating_add(by_clock.min(1)).max(by_clock.min(2));
    let size = |count: usize| checkpoint.saturating_mul(count as u64);
    let at_end = match recipe.keeps_checkpoints() {
        true => size(at_end).saturating_add(export + adapter + files),
        // The export goes through a checkpoint of the weights, which is gone before the adapter comes.
        false => size(by_clock.min(1)) + export + (shared + checkpoint - moments).max(adapter),
    };
    let once = records + best + if at_peak > 0 { shared } else { 0 };
    Ok(size(at_peak).max(at_end).saturating_add(once))
}
