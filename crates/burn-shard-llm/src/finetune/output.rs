//! The folder of a run.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Read, Seek, Write},
    path::{Path, PathBuf},
};

use serde_json::json;

use super::{StepMetrics, Summary, identity::Identity, plot};
use crate::{Error, error::InFile, hf::write_synced};

const METRICS_FILE: &str = "metrics.jsonl";
const SUMMARY_FILE: &str = "summary.json";
const IDENTITY_FILE: &str = "run.json";
const PLOT_FILE: &str = "loss.svg";
const CHECKPOINTS: &str = "checkpoints";
/// What is being written, or deleted.
const SCRATCH: &str = ".partial";

/// A run's folder, which no other process can claim while this lives.
pub(super) struct Output {
    folder: PathBuf,
    /// Its lock is the claim. The system releases that when the process dies.
    metrics: File,
}

/// The first of a run's results that the folder has. A run that took no step left none.
fn first_result(folder: &Path) -> Option<&'static str> {
    let has_steps = folder
        .join(METRICS_FILE)
        .metadata()
        .is_ok_and(|file| file.len() > 0);
    let mut others = [SUMMARY_FILE, "model", "adapter", CHECKPOINTS, PLOT_FILE].into_iter();
    has_steps
        .then_some(METRICS_FILE)
        .or_else(|| others.find(|name| folder.join(name).symlink_metadata().is_ok()))
}

impl Output {
    pub fn check_free(folder: &Path, resume: bool) -> Result<(), Error> {
        let is_run = [IDENTITY_FILE, CHECKPOINTS]
            .iter()
            .any(|name| folder.join(name).exists());
        let advice = match is_run {
            true => "continue it with --resume, or choose another output folder",
            false => "choose another output folder",
        };
        match first_result(folder) {
            _ if folder.exists() && !folder.is_dir() => Err(Error::file(folder, "is not a folder")),
            Some(name) if !(resume && is_run) => Err(Error::file(
                folder,
                format!("holds another run's `{name}`: {advice}"),
            )),
            _ => Ok(()),
        }
    }

    pub fn claim(folder: &Path, resume: bool, identity: &Identity) -> Result<Self, Error> {
        fs::create_dir_all(folder).in_file(folder)?;
        let path = folder.join(METRICS_FILE);
        let metrics = File::options()
            .read(true)
            .append(true)
            .create(true)
            .open(&path)
            .in_file(&path)?;
        // Some network file systems have no locks, which is no reason not to train.
        if let Err(TryLockError::WouldBlock) = metrics.try_lock() {
            return Err(Error::file(
                folder,
                "is in use by another run, which is still going",
            ));
        }
        Self::check_free(folder, resume)?;
        let path = folder.join(IDENTITY_FILE);
        if first_result(folder).is_some() && path.exists() {
            let earlier =
                serde_json::from_slice(&fs::read(&path).in_file(&path)?).in_file(&path)?;
            identity.check_continues(&earlier, folder)?;
        }
        Ok(Self {
            folder: folder.to_owned(),
            metrics,
        })
    }

    /// Makes the metrics end at the step that the run goes on from.
    pub fn begin(
        &mut self,
        step: usize,
        identity: &Identity,
        warn: &mut dyn FnMut(&str),
    ) -> Result<(), Error> {
        self.replace(IDENTITY_FILE, |path| {
            write_synced(path, format!("{:#}\n", json!(identity)).as_bytes())
        })?;
        let mut lines = self.lines()?;
        lines.retain(|(_, metrics)| metrics.step <= step);
        if lines.len() < step {
            warn(&format!(
                "{METRICS_FILE} has only {} of the first {step} steps",
                lines.len()
            ));
        }
        let end = lines.last().map_or(0, |(end, _)| *end);
        self.metrics
            .set_len(end as u64)
            .in_file(&self.folder.join(METRICS_FILE))
    }

    pub fn checkpoints(&self) -> PathBuf {
        self.folder.join(CHECKPOINTS)
    }

    pub fn record(&mut self, metrics: &StepMetrics) -> Result<(), Error> {
        // One write, so that a reader never sees half a line.
        let written = self
            .metrics
            .write_all(format!("{}\n", json!(metrics)).as_bytes());
        written.in_file(&self.folder.join(METRICS_FILE))
    }

    pub fn sync(&self) -> Result<(), Error> {
        self.metrics
            .sync_data()
            .in_file(&self.folder.join(METRICS_FILE))
    }

    /// Has `write` make a file or a folder elsewhere, and then puts that in the place of any old one.
    pub fn replace(
        &self,
        name: &str,
        write: impl FnOnce(&Path) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (scratch, path) = (self.folder.join(SCRATCH), self.folder.join(name));
        let clear = || match fs::remove_dir_all(&scratch) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(Error::file(&scratch, error))
            }
            _ => Ok(()),
        };
        clear()?;
        fs::create_dir(&scratch).in_file(&scratch)?;
        let replaced = write(&scratch.join(name)).and_then(|()| {
            if path.is_dir() {
                fs::rename(&path, scratch.join("old")).in_file(&path)?;
            }
            fs::rename(scratch.join(name), &path).in_file(&path)
        });
        replaced.and(clear())
    }

    pub fn plot(&self) -> Result<(), Error> {
        let metrics: Vec<_> = self
            .lines()?
            .into_iter()
            .map(|(_, metrics)| metrics)
            .collect();
        let write =
            |svg: String| self.replace(PLOT_FILE, |path| write_synced(path, svg.as_bytes()));
        plot::losses(&metrics).map_or(Ok(()), write)
    }

    pub fn finish(self, summary: &Summary) -> Result<(), Error> {
        self.replace(SUMMARY_FILE, |path| {
            write_synced(path, format!("{:#}\n", json!(summary)).as_bytes())
        })
    }

    /// Each whole line of the metrics, with where it ends.
    fn lines(&self) -> Result<Vec<(usize, StepMetrics)>, Error> {
        let (mut file, mut bytes, mut end) = (&self.metrics, Vec::new(), 0);
        file.rewind()
            .and_then(|()| file.read_to_end(&mut bytes))
            .in_file(&self.folder.join(METRICS_FILE))?;
        let lines = bytes
            .split_inclusive(|byte| *byte == b'\n')
            .filter_map(|line| {
                end += line.len();
                Some((end, serde_json::from_slice(line.strip_suffix(b"\n")?).ok()?))
            });
        Ok(lines.collect())
    }
}
