//! A fine-tuning run, from a model and a data file to a folder of results.

mod batch;
mod best;
mod card;
mod choices;
mod disk;
mod earlier;
mod exports;
mod frozen_slice;
mod identity;
mod inputs;
mod lr_scale;
mod memory;
mod migration;
mod order;
mod output;
mod passes;
mod plan;
mod plot;
mod progress;
mod results;
mod saved;
mod saves;
mod schedule;
mod session;
mod settings;
mod setup;
mod state;
mod tensorboard;
mod trainer;
mod validation;

use std::{
    path::{Path, PathBuf},
    sync::atomic::AtomicBool,
};

use burn_shard::Profile;

pub use frozen_slice::FrozenSlice;
pub use lr_scale::LrScale;
pub use plan::{OffloadPlan, Plan};
pub use results::{MemberSummary, StepMetrics, Summary};
pub use schedule::Schedule;
use session::Session;
pub use settings::{Finetune, Method, Shard};

use crate::{Error, Evaluation, Objective, objective::CrossEntropy};

/// What a run tells its caller as it goes.
///
/// [`Finetune`] has an example.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// Something that takes a while has begun.
    Status(&'a str),
    /// Something that the user should know, although the run goes on.
    Warning(&'a str),
    /// All input is checked, and the weights are yet to be loaded.
    Planned(&'a Plan),
    /// The model is loaded.
    #[non_exhaustive]
    Started {
        /// The steps that a resumed run has behind it.
        done: usize,
        /// The number of the last step.
        steps: usize,
    },
    /// A step is done.
    Step(&'a StepMetrics),
    /// Where the last step's time and memory went, if [`Finetune::profile`] asks for that.
    Profiled(&'a Profile),
    /// The evaluation data was measured.
    #[non_exhaustive]
    Evaluated {
        /// The steps so far.
        step: usize,
        /// The result.
        evaluation: Evaluation,
    },
}

type Notify<'a> = &'a mut dyn FnMut(Event<'_>);

/// How a run ended.
///
/// [`Finetune`] has an example.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[expect(clippy::large_enum_variant, reason = "a run has only one")]
pub enum Outcome {
    /// It took every step, and wrote the model.
    Finished(Summary),
    /// It was asked to stop.
    #[non_exhaustive]
    Stopped {
        /// The steps that it has taken.
        step: usize,
        /// The checkpoint of that step, unless that is 0.
        checkpoint: Option<PathBuf>,
    },
}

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
        Ok(inputs::read(self, objective, &mut notify)?.0.plan)
    }

    /// Whether a run writes this file, or a folder in which it lies.
    #[doc(hidden)]
    pub fn writes(&self, path: &Path) -> bool {
        let (out, path) = (disk::resolved(&self.out), disk::resolved(path));
        let inside = path.strip_prefix(out).ok();
        inside.is_some_and(|rest| rest.iter().next().is_none_or(output::is_reserved))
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
        let (inputs, start) = inputs::read(self, objective, &mut notify)?;
        notify(Event::Planned(&inputs.plan));
        (inputs.hardware).set_residency(self.offload.as_ref(), self.memory_limit)?;
        objective.start(&inputs.pretrained, &inputs.hardware.device)?;
        Session::start(objective, &inputs, start, &mut notify)?.run(stop)
    }
}
