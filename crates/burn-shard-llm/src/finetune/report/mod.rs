//! What a run tells its caller.

mod plan;
mod results;
mod warning;

use std::path::PathBuf;

use burn_shard::Profile;

pub(crate) use plan::rounded_up;
pub use plan::{OffloadPlan, Plan};
pub use results::{MemberSummary, StepMetrics, Summary};
pub use warning::Warning;

use crate::Evaluation;

/// What a run tells its caller as it goes.
///
/// [`Finetune`](crate::Finetune) has an example.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// Something that takes a while has begun.
    Status(&'a str),
    /// Something that the user should know, although the run goes on.
    Warning(Warning),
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
    /// Where the last step's time and memory went, if [`profile`](crate::Finetune::profile) asks for that.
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

pub(crate) type Notify<'a> = &'a mut dyn FnMut(Event<'_>);

/// How a run ended.
///
/// [`Finetune`](crate::Finetune) has an example.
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
