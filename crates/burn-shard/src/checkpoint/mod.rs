//! Checkpoints of any module, its optimizer and the caller's own state.

mod claims;
pub(crate) mod convert;
mod export;
mod flags;
mod load;
mod matching;
mod merge;
mod resume;
mod scheduler;
mod snapshot;

use std::{
    fmt::Display,
    io::{self, Write},
    num::NonZero,
    path::PathBuf,
    thread::{self, JoinHandle},
};

use burn::module::Module;
use burn_shard_format::Run;

pub use export::Export;
use load::verified;
pub use load::{Checkpoint, FrozenSet};
pub use snapshot::Snapshot;

use crate::{Error, Optimizer};

/// A folder of checkpoints, each in a folder `step-N`.
///
/// A checkpoint gets that name only when all of it is on the disk, so a crash, a kill or a full disk
/// at any moment leaves the earlier ones whole.
///
/// ```
/// use burn::nn::LinearConfig;
/// use burn_shard::{AdamWConfig, Checkpoints, Mesh, Snapshot};
///
/// # fn main() -> Result<(), burn_shard::Error> {
/// # let temporary = tempfile::tempdir().unwrap();
/// # let run = temporary.path();
/// let (four, three) = (Mesh::cpu(4)?, Mesh::cpu(3)?);
/// let model = four.shard(LinearConfig::new(9, 5).init(&four.device().autodiff()))?;
/// let mut optimizer = AdamWConfig::new().init();
/// let checkpoints = Checkpoints::new(run).with_keep(2);
/// checkpoints.save(100, &model, &optimizer)?;
/// checkpoints.write(200, Snapshot::of(&model)?.with_optimizer(&optimizer)?.with_state(&1250)?)?;
/// assert_eq!(checkpoints.steps()?, [100, 200]);
///
/// let mut model = LinearConfig::new(9, 5).init(&three.device().autodiff());
/// if let Some(checkpoint) = checkpoints.latest_intact(|fault| eprintln!("{fault}"))? {
///     checkpoint.load(&mut model, &mut optimizer)?;
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Checkpoints {
    run: Run,
    keep: Option<usize>,
}

impl Checkpoints {
    /// Uses this folder, which the first save makes.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self {
            run: Run::new(folder),
            keep: None,
        }
    }

    /// Once a checkpoint is durable, deletes earlier ones until this many are left.
    #[must_use]
    pub fn with_keep(mut self, keep: usize) -> Self {
        self.keep = Some(keep);
        self
    }

    /// Saves every weight and buffer, frozen or not, and the optimizer's state, in place of any
    /// checkpoint of that step. It returns the checkpoint's folder once that is durable.
    ///
    /// # Errors
    ///
    /// If the folder has an intact checkpoint of a later step: [roll back](Checkpoints::roll_back) first.
    pub fn save<M: Module>(
        &self,
        step: u64,
        module: &M,
        optimizer: &Optimizer,
    ) -> Result<PathBuf, Error> {
        self.write(step, Snapshot::of(module)?.with_optimizer(optimizer)?)
    }

    /// Like [`Checkpoints::save`], for a snapshot that holds more or less than that.
    pub fn write(&self, step: u64, snapshot: Snapshot) -> Result<PathBuf, Error> {
        self.run.check_none_later(step)?;
        self.write_unchecked(step, snapshot)
    }

    /// Writes on another thread while training goes on. The snapshot does not see later steps.
    ///
    /// [`Saving`] has an example.
    pub fn write_in_background(&self, step: u64, snapshot: Snapshot) -> Saving {
        // Here, because the save of a later step may overtake the thread.
        let is_latest = self.run.check_none_later(step);
        let checkpoints = self.clone();
        Saving(Some(thread::spawn(move || {
            is_latest?;
            checkpoints.write_unchecked(step, snapshot)
        })))
    }

    /// Makes this step's checkpoint the latest, and returns it to be loaded. The later ones move into a
    /// new folder `abandoned-N` beside it, where no call counts or deletes them. Wait for any save in the
    /// background first.
    ///
    /// ```
    /// # use burn::{nn::LinearConfig, prelude::*};
    /// # use burn_shard::{AdamWConfig, Checkpoints};
    /// # let mut model = LinearConfig::new(9, 5).init(&Device::flex().autodiff());
    /// # let (mut optimizer, run) = (AdamWConfig::new().init(), tempfile::tempdir()?);
    /// let checkpoints = Checkpoints::new(run.path());
    /// checkpoints.save(100, &model, &optimizer)?;
    /// checkpoints.save(200, &model, &optimizer)?;
    ///
    /// checkpoints.roll_back(100)?.load(&mut model, &mut optimizer)?;
    /// checkpoints.save(110, &model, &optimizer)?;
    /// assert_eq!(checkpoints.steps()?, [100, 110]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If that checkpoint is missing or damaged. Nothing has moved then.
    pub fn roll_back(&self, step: u64) -> Result<Checkpoint, Error> {
        Ok(verified(self.run.roll_back(step)?))
    }

    /// The steps that have a complete checkpoint, in order.
    pub fn steps(&self) -> Result<Vec<u64>, Error> {
        let steps = self.run.steps()?.into_iter();
        Ok(steps.map(|(step, _)| step).collect())
    }

    /// The latest checkpoint of which every byte is right, or `None` if there are none yet.
    /// `on_damaged` gets the fault of each later one.
    ///
    /// # Errors
    ///
    /// If all are damaged, or the latest is from a later release: starting afresh would lose them.
    pub fn latest_intact(
        &self,
        on_damaged: impl FnMut(Error),
    ) -> Result<Option<Checkpoint>, Error> {
        let (checkpoint, faults) = self.run.latest_intact()?;
        faults.into_iter().map(Error::from).for_each(on_damaged);
        Ok(checkpoint.map(verified))
    }

    fn write_unchecked(&self, step: u64, snapshot: Snapshot) -> Result<PathBuf, Error> {
        if self.keep == Some(0) {
            return Err(Error::invalid("at least one checkpoint must be kept"));
        }
        let keep = self.keep.and_then(NonZero::new);
        Ok(self.run.save(step, snapshot.into_draft(), keep)?)
    }
}

/// A save that is under way. Dropping it waits too, and prints any error to standard error.
///
/// ```
/// # use burn::{nn::LinearConfig, prelude::*};
/// # let mesh = burn_shard::Mesh::cpu(3)?;
/// # let device = mesh.device().autodiff();
/// # let mut model = mesh.shard(LinearConfig::new(8, 5).init(&device))?;
/// # let run = tempfile::tempdir()?;
/// use burn_shard::{Checkpoints, Snapshot};
///
/// let saving = Checkpoints::new(run.path()).write_in_background(100, Snapshot::of(&model)?);
/// if !saving.is_finished() {
///     // Take the next step meanwhile.
/// }
/// println!("saved {}", saving.wait()?.display());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[must_use = "`wait` says whether the checkpoint was written"]
pub struct Saving(Option<JoinHandle<Result<PathBuf, Error>>>);

impl Saving {
    /// Whether [`Saving::wait`] would return at once.
    pub fn is_finished(&self) -> bool {
        self.0.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// Waits until the checkpoint is durable, and returns its folder.
    pub fn wait(mut self) -> Result<PathBuf, Error> {
        self.join().expect("only `wait` and `drop` take the thread")
    }

    fn join(&mut self) -> Option<Result<PathBuf, Error>> {
        let panicked = Error::Checkpoint("the thread that saves panicked".to_owned());
        Some(self.0.take()?.join().unwrap_or(Err(panicked)))
    }
}

impl Drop for Saving {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.join() {
            warn(format_args!("a checkpoint was not saved: {error}"));
        }
    }
}

/// Prints a line to standard error. Unlike `eprintln`, it does not panic if that is closed.
fn warn(message: impl Display) {
    let _ = io::stderr().write_all(format!("burn-shard: {message}\n").as_bytes());
}
