//! The position of one of Burn's learning-rate schedulers.

use std::collections::BTreeMap;

use burn::lr_scheduler::{LrSchedulerRecord, module_lr_scheduler::ModuleLrScheduler};
use burn_pack::Reader;
use burn_shard_format::ScalarRecord;

use super::{
    Checkpoint, Snapshot,
    convert::{loaded_scalar, saved_scalar},
};
use crate::Error;

impl Snapshot {
    /// Adds the position of one of Burn's schedulers, as their configs' `init` makes them. Wrap any other
    /// `LrScheduler` in `ModuleLrScheduler::new`.
    pub fn with_scheduler(mut self, scheduler: &ModuleLrScheduler) -> Result<Self, Error> {
        if self.draft.manifest.scheduler.is_some() {
            let reason = "a snapshot holds one scheduler: put each further one into a part";
            return Err(Error::invalid(reason));
        }
        self.draft.manifest.scheduler = Some(numbers(scheduler)?);
        Ok(self)
    }
}

impl Checkpoint {
    /// Sets a scheduler to the position that [`Snapshot::with_scheduler`] saved. It keeps its own
    /// settings. One of another kind, which Burn would leave as it is, is an error.
    ///
    /// [`Snapshot`] has an example.
    pub fn load_scheduler(&self, scheduler: &mut ModuleLrScheduler) -> Result<(), Error> {
        let Some(saved) = &self.manifest().scheduler else {
            return Err(self.files.lacks("scheduler").into());
        };
        let own = numbers(scheduler)?;
        if !saved.keys().eq(own.keys()) {
            return Err(self.error(format!(
                "holds a scheduler of another kind: it has {:?}, and this one has {:?}",
                saved.keys(),
                own.keys()
            )));
        }
        let mut record = LrSchedulerRecord::new();
        for (key, value) in saved {
            record = record.with_scalar(key, loaded_scalar(*value));
        }
        *scheduler = scheduler.clone().load_record(record);
        Ok(())
    }
}

/// Returns the numbers of a scheduler's record, which shows them only as a burnpack.
fn numbers(scheduler: &ModuleLrScheduler) -> Result<BTreeMap<String, ScalarRecord>, Error> {
    let invalid = |problem| Error::invalid(format!("the scheduler's record: {problem}"));
    let bytes = scheduler.to_record().into_bytes();
    let bytes = bytes.map_err(|error| invalid(error.to_string()))?;
    let pack = Reader::from_bytes(bytes).map_err(|error| invalid(error.to_string()))?;
    let saved = |(key, value): (&String, &_)| (key.clone(), saved_scalar(*value));
    Ok(pack.scalars().iter().map(saved).collect())
}
