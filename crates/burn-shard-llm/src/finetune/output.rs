//! The folder of a run.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
};

use serde::Serialize;
use serde_json::json;

use crate::{Error, error::InFile};

const METRICS_FILE: &str = "metrics.jsonl";
const SUMMARY_FILE: &str = "summary.json";
const MODEL_FOLDER: &str = "model";

/// One line of `metrics.jsonl`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct StepMetrics {
    /// From 1.
    pub step: usize,
    /// The mean cross-entropy before the update, unless the step had no target.
    pub loss: Option<f64>,
    /// The gradient's global norm before clipping, unless the step had no target.
    pub grad_norm: Option<f64>,
    /// The learning rate.
    pub lr: f64,
    /// The number of target tokens.
    pub tokens: usize,
    /// From taking the rows to the finished update.
    pub seconds: f64,
}

/// The content of `summary.json`.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// The number of weights' elements, counting a tied weight once.
    pub parameters: usize,
    /// How often each op had to gather its inputs and run whole.
    pub fallbacks: BTreeMap<String, u64>,
    /// The most bytes that the members together received in one step.
    pub bytes_moved_per_step: u64,
    /// One entry per member, so none without a mesh.
    pub members: Vec<MemberSummary>,
}

/// The memory of one member, in bytes of tensors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct MemberSummary {
    /// Weights, the step's gradients and moments, at their largest.
    pub state_bytes: u64,
    /// Everything, with activations and gathered weights, at its largest.
    pub peak_bytes: u64,
}

pub(super) struct Output {
    folder: PathBuf,
    metrics: File,
}

impl Output {
    pub fn check_free(folder: &Path) -> Result<(), Error> {
        if folder.exists() && !folder.is_dir() {
            return Err(Error::file(folder, "is not a folder"));
        }
        let ours = [
            METRICS_FILE,
            SUMMARY_FILE,
            MODEL_FOLDER,
            "model.partial",
            "checkpoints",
        ];
        match ours
            .iter()
            .find(|name| folder.join(name).symlink_metadata().is_ok())
        {
            Some(name) => {
                let problem = format!("holds another run's `{name}`: choose another output folder");
                Err(Error::file(folder, problem))
            }
            None => Ok(()),
        }
    }

    /// Claims the folder. Of two runs that try at once, only one can create the metrics file.
    pub fn create(folder: &Path) -> Result<Self, Error> {
        Self::check_free(folder)?;
        fs::create_dir_all(folder).in_file(folder)?;
        let path = folder.join(METRICS_FILE);
        Ok(Self {
            folder: folder.to_owned(),
            metrics: File::create_new(&path).in_file(&path)?,
        })
    }

    pub fn model_folder(&self) -> PathBuf {
        self.folder.join(MODEL_FOLDER)
    }

    pub fn record(&mut self, metrics: &StepMetrics) -> Result<(), Error> {
        // One write, so that a reader never sees half a line.
        let written = self
            .metrics
            .write_all(format!("{}\n", json!(metrics)).as_bytes());
        written.in_file(&self.folder.join(METRICS_FILE))
    }

    pub fn finish(self, summary: &Summary) -> Result<(), Error> {
        let path = self.folder.join(SUMMARY_FILE);
        fs::write(&path, format!("{:#}\n", json!(summary))).in_file(&path)
    }
}
