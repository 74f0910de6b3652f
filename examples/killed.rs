//! What the examples on resuming share: a training loop with checkpoints, and a test of it that kills
//! the process.

use std::{env, path::Path, process::Command, thread, time::Duration};

use burn::prelude::*;
use burn_shard::{Checkpoint, Checkpoints, Mesh, NamedParams, Snapshot};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// All that changes from step to step.
pub trait Training: Sized {
    const STEPS: u64;

    fn new(mesh: &Mesh) -> Result<Self>;
    fn step(self, mesh: &Mesh) -> Result<Self>;
    fn snapshot(&self) -> Result<Snapshot>;
    fn load(&mut self, checkpoint: &Checkpoint) -> Result<()>;
    fn move_to(&mut self, device: &Device) -> Result<()>;
    /// The [`bits`] of its modules.
    fn bits(&self) -> Result<Vec<u32>>;
}

/// Of every weight and buffer.
pub fn bits(module: &impl Module) -> Result<Vec<u32>> {
    let mut bits = Vec::new();
    for row in module.param_table()?.iter() {
        bits.extend(module.read_param(&row.name)?.iter().map(f32::to_bits));
    }
    Ok(bits)
}

/// Goes on from the run's latest checkpoint, if it has one.
fn train<T: Training>(run: &Path, mesh: &Mesh) -> Result<T> {
    let checkpoints = Checkpoints::new(run).with_keep(2);
    let (mut training, mut done) = (T::new(mesh)?, 0);
    if let Some(checkpoint) = checkpoints.latest_intact(|fault| eprintln!("{fault}"))? {
        training.load(&checkpoint)?;
        done = checkpoint.step();
    }
    for step in done + 1..=T::STEPS {
        training = training.step(mesh)?;
        if step.is_multiple_of(5) {
            checkpoints.write(step, training.snapshot()?)?;
        }
    }
    Ok(training)
}

fn seeded_mesh(members: usize) -> Result<Mesh> {
    let mesh = Mesh::cpu(members)?;
    mesh.device().seed(1);
    Ok(mesh)
}

/// Trains on four members in another process, and kills that. It returns the last checkpoint's step.
fn start_and_kill(run: &Path) -> Result<u64> {
    let mut child = Command::new(env::current_exe()?).arg(run).spawn()?;
    let latest = || Checkpoints::new(run).steps().ok()?.pop();
    while latest() < Some(15) && child.try_wait()?.is_none() {
        thread::sleep(Duration::from_millis(1));
    }
    child.kill()?;
    child.wait()?;
    Ok(latest().ok_or("the run saved nothing")?)
}

/// A run that is never saved or loaded, and after `step` goes on with this many members. The order in
/// which a batch is summed depends on their number, so only such a run can have a resumed one's bits.
fn unbroken<T: Training>(step: u64, members: usize) -> Result<Vec<u32>> {
    let take_steps = |training: T, mesh: &Mesh, count: u64| {
        (0..count).try_fold(training, |training, _| training.step(mesh))
    };
    let mut mesh = seeded_mesh(4)?;
    let mut training = take_steps(T::new(&mesh)?, &mesh, step)?;
    if members != 4 {
        let next = seeded_mesh(members)?;
        // This only brings the next mesh's random numbers to the same point.
        take_steps(T::new(&next)?, &next, step)?;
        training.move_to(&next.device())?;
        mesh = next;
    }
    take_steps(training, &mesh, T::STEPS - step)?.bits()
}

/// Kills a run, resumes it on this many members, and checks that it has lost nothing.
pub fn kill_and_resume<T: Training>(members: usize) -> Result<(T, Mesh)> {
    // With a folder as its argument, this process is the one that is to be killed.
    if let Some(run) = env::args().nth(1) {
        train::<T>(run.as_ref(), &seeded_mesh(4)?)?;
        std::process::exit(0);
    }
    let run = tempfile::tempdir()?;
    let step = start_and_kill(run.path())?;
    assert!(step < T::STEPS, "the run was to be killed midway");

    // This mesh has no seed: its random state comes from the checkpoint.
    let mesh = Mesh::cpu(members)?;
    let resumed = train::<T>(run.path(), &mesh)?;
    let is_equal = resumed.bits()? == unbroken::<T>(step, members)?;
    println!(
        "killed on 4 members after step {step}, and resumed on {members}; it has the bits of an \
         unbroken run on those meshes: {is_equal}"
    );
    assert!(is_equal);
    Ok((resumed, mesh))
}
