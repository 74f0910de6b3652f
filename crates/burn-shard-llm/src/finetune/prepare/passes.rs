//! Fits a run into the host's memory: by a micro-batch and recomputation, or else by a refusal.

use bytesize::{ByteSize, MIB};
use sysinfo::System;

use super::memory::{Needs, Workload};
use crate::{
    Error, Event, Setting,
    finetune::{
        identity::Choices,
        report::Notify,
        settings::{Passes, RunRecipe},
    },
};

/// For the program, its allocator and the kernels' scratch buffers.
const OVERHEAD: u64 = 768 * MIB;

/// Sets the micro-batch and the recomputation, if the settings leave them open and the batch is too large.
pub(crate) fn fit(
    recipe: &mut RunRecipe,
    choices: &mut Choices,
    work: &Workload<'_>,
    notify: Notify<'_>,
) -> Result<(), Error> {
    let given = recipe.passes();
    Needs::new(recipe, given, work).check_limit()?;
    let Some(memory) = host_memory() else {
        return Ok(());
    };
    let room = memory - OVERHEAD.min(memory / 4);
    let need = |passes: &Passes| Needs::new(recipe, *passes, work).host_bytes();
    let all = candidates(recipe, work.members);
    // Other programs need some too.
    let roomy = all.iter().find(|own| need(own) <= room / 10 * 9);
    let smallest = all.iter().min_by_key(|own| need(own));
    let best = roomy.or(smallest).filter(|own| need(own) <= room);

    if recipe.micro_batch.is_none() && recipe.memory_limit.is_none() {
        let is_usable = |own: &Passes| (own.recompute || !given.recompute) && need(own) <= room;
        let chosen = choices.passes.filter(is_usable).or(best.copied());
        if let Some(chosen) = chosen.filter(|own| *own != all[0]) {
            let passes = describe(chosen);
            let memory = ByteSize(memory);
            let status = format!("using {passes}, to fit this machine's {memory} of memory");
            notify(Event::Status(&status));
            choices.passes = Some(chosen);
            recipe.set_passes(chosen);
            return Ok(());
        }
    }
    let advice = best.map(|own| describe(*own));
    Needs::new(recipe, given, work).check_host(memory, room, advice)
}

/// Returns the ways to divide a batch, the fastest first. Recomputation costs a third more arithmetic,
/// and a smaller micro-batch costs little until members have no rows of their own.
fn candidates(recipe: &RunRecipe, members: usize) -> Vec<Passes> {
    let mut sizes = vec![recipe.batch_size];
    while let Some(rows @ 2..) = sizes.last().copied() {
        let half = rows.div_ceil(2);
        let even = half.next_multiple_of(members);
        sizes.push(if even < rows { even } else { half });
    }
    let passes = |recompute| {
        move |rows: &usize| Passes {
            micro_batch: *rows,
            recompute,
        }
    };
    let is_plain = |rows: &&usize| !recipe.recompute && **rows >= members.min(recipe.batch_size);
    let plain = sizes.iter().filter(is_plain).map(passes(false));
    plain.chain(sizes.iter().map(passes(true))).collect()
}

fn describe(passes: Passes) -> String {
    let rows = format!("{} {}", Setting::MicroBatch, passes.micro_batch);
    match passes.recompute {
        true => format!("{rows} {}", Setting::Recompute),
        false => rows,
    }
}

/// Returns the memory within the limits of a container and of the process, if the system tells it.
fn host_memory() -> Option<u64> {
    let mut system = System::new();
    system.refresh_memory();
    let limits = system.cgroup_limits();
    let memory = limits.map_or(system.total_memory(), |limits| limits.total_memory);
    (memory > 0).then(|| memory.min(process_limit().unwrap_or(u64::MAX)))
}

#[cfg(target_os = "linux")]
fn process_limit() -> Option<u64> {
    use rustix::process::{Resource, getrlimit};
    let limits = [Resource::Data, Resource::As].map(|resource| getrlimit(resource).current);
    limits.into_iter().flatten().min()
}

#[cfg(not(target_os = "linux"))]
fn process_limit() -> Option<u64> {
    None
}
