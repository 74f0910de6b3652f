use std::path::PathBuf;

use crate::{Error, Setting};

/// Something that the user should know, although the run goes on. It prints as a sentence.
///
/// [`Finetune`](crate::Finetune) has an example.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(
    missing_docs,
    reason = "each variant's message says what it and its fields mean"
)]
pub enum Warning {
    /// Some rows of the data were cut, dropped or only partly used.
    #[error("{0}")]
    Rows(String),
    #[error(
        "without {}, {} has only the last step to choose",
        Setting::EvalEvery,
        Setting::KeepBest
    )]
    OneEvaluation,
    #[error("passing over a damaged checkpoint: {0}")]
    DamagedCheckpoint(#[source] Error),
    #[error("the base model makes up for a damaged file: {0}")]
    DamagedFile(String),
    #[error("{setting} was {was}, and is now {now}")]
    SettingChanged {
        setting: Setting,
        was: String,
        now: String,
    },
    #[error("{input} was {was}, and is now {now}")]
    InputChanged {
        input: &'static str,
        was: String,
        now: String,
    },
    #[error(
        "what is frozen has changed in {weights} weights: `{first}` had {was} frozen elements, and now has {now}"
    )]
    FreezingChanged {
        weights: usize,
        first: String,
        was: u64,
        now: u64,
    },
    #[error(
        "the schedule now spans {steps} steps, so the learning rate jumps from {was:.2e} at step {step} to {now:.2e}"
    )]
    RateJumps {
        step: usize,
        steps: usize,
        was: f64,
        now: f64,
    },
    #[error("metrics.jsonl has only {found} of the first {steps} steps")]
    MetricsMissing { found: usize, steps: usize },
    #[error("step {step} has no token to predict, and is skipped")]
    StepSkipped { step: usize },
    #[error(
        "at step {step} the perturbation makes the loss explode from {clean:.2} to {perturbed:.2}: try a smaller {}",
        Setting::PerturbEps
    )]
    LossExplodes {
        step: usize,
        clean: f64,
        perturbed: f64,
    },
    #[error(
        "the disk is full, so the run keeps its state and tries again for {minutes} minutes: {source}"
    )]
    DiskFull { minutes: u64, source: Error },
    #[error("the run is saved in {}: mend the cause, and go on with {}", .0.display(), Setting::Resume)]
    SavedAfterFailure(PathBuf),
    #[error("the run is saved in {}: finish it with {} and another {}", .0.display(), Setting::Resume, Setting::ExportDtype)]
    SavedAfterFailedExport(PathBuf),
    #[error("step {step} could not be saved: {source}")]
    NotSaved { step: usize, source: Error },
    #[error("{} stays as it is, since it has the only copy of the best step, {step}", model.display())]
    BestOnlyInExport { model: PathBuf, step: usize },
    #[error("{} stays as you have changed it: delete it to get the run's own", .0.display())]
    EditedFileKept(PathBuf),
}
