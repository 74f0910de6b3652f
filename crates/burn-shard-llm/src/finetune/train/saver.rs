//! A run's checkpoints: when one is due by the clock, and which are kept.

use std::{
    num::NonZero,
    path::PathBuf,
    time::{Duration, Instant},
};

use burn_shard::{Checkpoints, Saving, Snapshot};
use burn_shard_format::Run;

use crate::{Error, Finetune, finetune::folder::Bookmark};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reason {
    /// The settings or a signal asked for it.
    Asked,
    /// The time was up. The next checkpoint replaces it, and it does not count among those to keep.
    Clock,
    /// The run failed. It is kept like one by the clock, but deletes no earlier checkpoint, since the run
    /// may be about to diverge.
    Failure,
}

pub(crate) struct Saver {
    folder: PathBuf,
    keep: Option<usize>,
    interval: Option<Duration>,
    last_time: Instant,
    /// The steps of the checkpoints that nobody asked for.
    interim: Vec<u64>,
    pending: Option<(u64, Reason, Saving)>,
    /// The step of the latest checkpoint that is intact, and its folder.
    latest: Option<(u64, PathBuf)>,
}

impl Saver {
    pub fn new(settings: &Finetune, folder: PathBuf, latest: Option<(u64, PathBuf)>) -> Self {
        let interim = Bookmark::all_in(&folder).filter(|(_, bookmark)| bookmark.is_interim);
        let interval = Duration::try_from_secs_f64(60.0 * settings.save_minutes).ok();
        Self {
            interim: interim.map(|(step, _)| step).collect(),
            folder,
            keep: settings.keep,
            interval: interval.filter(|_| settings.save_minutes > 0.0),
            last_time: Instant::now(),
            pending: None,
            latest,
        }
    }

    /// Whether the time would be up before a step of this length has ended.
    pub fn is_due(&self, step: Duration) -> bool {
        self.interval
            .is_some_and(|interval| self.last_time.elapsed() + step >= interval)
    }

    /// Whether this step is saved, or being saved.
    pub fn has(&self, step: u64) -> bool {
        self.pending.is_some() || self.latest.as_ref().is_some_and(|(own, _)| *own == step)
    }

    pub fn begin(&mut self, step: u64, reason: Reason, snapshot: Snapshot) {
        let mut checkpoints = Checkpoints::new(&self.folder);
        if let (Reason::Asked, Some(keep)) = (reason, self.keep) {
            let interim = self.interim.iter().filter(|own| **own < step).count();
            checkpoints = checkpoints.with_keep(keep.saturating_add(interim));
        }
        self.last_time = Instant::now();
        let saving = checkpoints.write_in_background(step, snapshot);
        self.pending = Some((step, reason, saving));
    }

    /// Waits for any save that is under way, and returns the latest checkpoint.
    pub fn wait(&mut self) -> Result<Option<PathBuf>, Error> {
        if let Some((step, reason, saving)) = self.pending.take() {
            self.latest = Some((step, saving.wait()?));
            self.interim.retain(|own| *own != step);
            self.interim
                .extend((reason != Reason::Asked).then_some(step));
            if reason != Reason::Failure {
                self.remove_interim(step)?;
            }
        }
        Ok(self.latest.clone().map(|(_, folder)| folder))
    }

    /// Removes the checkpoints that a finished run does not keep. Each save clears up after one that was
    /// killed, but a resumed run may have had no save to make.
    pub fn clean_up(&mut self, step: u64, keeps_last: bool) -> Result<(), Error> {
        self.remove_interim(if keeps_last { step } else { u64::MAX })?;
        Ok(Run::new(&self.folder).clean_up(step, self.keep.and_then(NonZero::new))?)
    }

    fn remove_interim(&mut self, before: u64) -> Result<(), Error> {
        for step in self.interim.extract_if(.., |step| *step < before) {
            Run::new(&self.folder).remove(step)?;
        }
        Ok(())
    }
}
