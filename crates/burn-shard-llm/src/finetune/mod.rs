//! A fine-tuning run, from a model and a data file to a folder of results.
//!
//! Each module imports only those above it.
//!
//! | Module | Its job |
//! |---|---|
//! | [`settings`] | What the caller asks for, and the checked recipe that is made of it |
//! | [`report`] | What the caller is told: the plan, events, warnings and results |
//! | [`identity`] | What makes two commands the same run, as `run.json` and checkpoints store it |
//! | [`folder`] | The run's folder, and every file in it |
//! | [`prepare`] | Reads and checks all input, and writes nothing. A dry run ends here. |
//! | [`train`] | Takes the steps, saves, and exports |
//!
//! The trainer knows only an [`Objective`], of which the cross-entropy is one. A
//! [`MicroBatch`](crate::MicroBatch) undoes packing before it hands tensors to an objective, so a loss
//! never sees how the rows were arranged.

mod folder;
mod identity;
mod prepare;
mod report;
mod settings;
mod train;

use std::{path::Path, sync::atomic::AtomicBool};

pub use report::{Event, MemberSummary, OffloadPlan, Outcome, Plan, StepMetrics, Summary, Warning};
pub use settings::{Finetune, FrozenSlice, LrScale, Method, Schedule, Shard};

use crate::{Error, Objective, objective::CrossEntropy};

impl Finetune {
    /// Checks the settings, the devices, the model, every row, the memory, the folders and their disks,
    /// and says what a run would do. It refuses what a run would, but loads no model and writes nothing.
    pub fn plan(&self, notify: impl FnMut(Event<'_>)) -> Result<Plan, Error> {
        self.plan_with(&CrossEntropy, notify)
    }

    /// Like [`Finetune::plan`], for a loss of your own. [`Objective`] has an example.
    pub fn plan_with(
        &self,
        objective: &dyn Objective,
        mut notify: impl FnMut(Event<'_>),
    ) -> Result<Plan, Error> {
        let (prepared, _) = prepare::prepare(self.check()?, objective, &mut notify)?;
        Ok(prepared.plan)
    }

    /// Whether a run writes this file, or a folder in which it lies.
    #[doc(hidden)]
    pub fn writes(&self, path: &Path) -> bool {
        folder::writes(&self.out, path)
    }

    /// Trains, and writes the results into the output folder. That folder is not touched until all
    /// that [`Finetune::plan`] checks has passed. If the disk fills, a write is tried again for ten
    /// minutes. If the run fails, it saves its last good step first.
    pub fn run(&self, notify: impl FnMut(Event<'_>)) -> Result<Outcome, Error> {
        self.run_until(&AtomicBool::new(false), notify)
    }

    /// Like [`Finetune::run`]. Once `stop` is set, it finishes its step, saves, and returns.
    pub fn run_until(
        &self,
        stop: &AtomicBool,
        notify: impl FnMut(Event<'_>),
    ) -> Result<Outcome, Error> {
        self.run_with(&mut CrossEntropy, stop, notify)
    }

    /// Like [`Finetune::run_until`], with a loss of your own. [`Objective`] has an example.
    pub fn run_with(
        &self,
        objective: &mut dyn Objective,
        stop: &AtomicBool,
        mut notify: impl FnMut(Event<'_>),
    ) -> Result<Outcome, Error> {
        let (prepared, start) = prepare::prepare(self.check()?, objective, &mut notify)?;
        notify(Event::Planned(&prepared.plan));
        let hardware = &prepared.hardware;
        hardware.set_residency(self.offload.as_ref(), self.memory_limit)?;
        objective.start(&prepared.pretrained, &hardware.device)?;
        train::Session::start(objective, &prepared, start, &mut notify)?.run(stop)
    }
}
