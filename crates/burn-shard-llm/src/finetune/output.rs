//! The folder of a run.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Read, Seek, Write},
    path::{Path, PathBuf},
};

use serde_json::json;

use super::{StepMetrics, Summary, disk, identity::Identity, plot, tensorboard};
use crate::{Error, error::InFile, hf::write_synced};

const METRICS_FILE: &str = "metrics.jsonl";
const SUMMARY_FILE: &str = "summary.json";
const IDENTITY_FILE: &str = "run.json";
const PLOT_FILE: &str = "loss.svg";
const CHECKPOINTS: &str = "checkpoints";
const BEST: &str = "best";
const TENSORBOARD: &str = "tensorboard";
/// What is being written, or deleted.
const SCRATCH: &str = ".partial";

/// A run's folder before anything is written. If it holds a run, no other process can claim it.
pub(super) struct Claim {
    folder: PathBuf,
    metrics: Option<File>,
}

/// A run's folder, which no other process can claim while this lives.
pub(super) struct Output {
    folder: PathBuf,
    /// Its lock is the claim. The system releases that when the process dies.
    metrics: File,
    /// TensorBoard's file, once the run has begun.
    events: PathBuf,
}

/// The first of a run's results that the folder has. A run that took no step left none.
fn first_result(folder: &Path) -> Option<&'static str> {
    let has_steps = folder
        .join(METRICS_FILE)
        .metadata()
        .is_ok_and(|file| file.len() > 0);
    let mut others = [
        SUMMARY_FILE,
        "model",
        "adapter",
        CHECKPOINTS,
        BEST,
        PLOT_FILE,
    ]
    .into_iter();
    has_steps
        .then_some(METRICS_FILE)
        .or_else(|| others.find(|name| folder.join(name).symlink_metadata().is_ok()))
}

fn check_free(folder: &Path, resume: bool) -> Result<(), Error> {
    let is_run = [IDENTITY_FILE, CHECKPOINTS]
        .iter()
        .any(|name| folder.join(name).exists());
    let advice = match is_run {
        true => "continue it with --resume, or choose another output folder",
        false => "choose another output folder",
    };
    match first_result(folder) {
        Some(name) if !(resume && is_run) => Err(Error::file(
            folder,
            format!("holds another run's `{name}`: {advice}"),
        )),
        _ => Ok(()),
    }
}

fn lock_metrics(folder: &Path) -> Result<File, Error> {
    let path = folder.join(METRICS_FILE);
    let mut options = File::options();
    let opened = options.read(true).append(true).create(true).open(&path);
    let metrics = opened.in_file(&path)?;
    match metrics.try_lock() {
        Err(TryLockError::WouldBlock) => Err(Error::file(
            folder,
            "is in use by another run, which is still going",
        )),
        // Some network file systems have no locks, which is no reason not to train.
        _ => Ok(metrics),
    }
}

/// Each whole line of the metrics, with where it ends.
fn lines(mut metrics: &File) -> io::Result<Vec<(usize, StepMetrics)>> {
    let (mut bytes, mut end) = (Vec::new(), 0);
    metrics.rewind()?;
    metrics.read_to_end(&mut bytes)?;
    let lines = bytes
        .split_inclusive(|byte| *byte == b'\n')
        .filter_map(|line| {
            end += line.len();
            Some((end, serde_json::from_slice(line.strip_suffix(b"\n")?).ok()?))
        });
    Ok(lines.collect())
}

/// In one write, so that a reader never sees a part.
fn append(mut file: &File, bytes: &[u8]) -> io::Result<()> {
    let end = file.metadata()?.len();
    file.write_all(bytes).inspect_err(|_| {
        // A full disk may have taken some.
        let _ = file.set_len(end);
    })
}

impl Claim {
    pub fn new(folder: &Path, resume: bool) -> Result<Self, Error> {
        check_free(folder, resume)?;
        let has_metrics = folder.join(METRICS_FILE).exists();
        let claim = Self {
            folder: folder.to_owned(),
            metrics: has_metrics.then(|| lock_metrics(folder)).transpose()?,
        };
        disk::check_writable(folder)?;
        Ok(claim)
    }

    pub fn checkpoints(&self) -> PathBuf {
        self.folder.join(CHECKPOINTS)
    }

    pub fn best(&self) -> PathBuf {
        self.folder.join(BEST)
    }

    pub fn has_model(&self) -> bool {
        self.folder.join("model").exists()
    }

    /// That of a run that has left any result.
    pub fn identity(&self) -> Result<Option<Identity>, Error> {
        let path = self.folder.join(IDENTITY_FILE);
        if first_result(&self.folder).is_none() || !path.exists() {
            return Ok(None);
        }
        serde_json::from_slice(&fs::read(&path).in_file(&path)?).in_file(&path)
    }

    pub fn summary(&self) -> Option<Summary> {
        serde_json::from_slice(&fs::read(self.folder.join(SUMMARY_FILE)).ok()?).ok()
    }

    pub fn metrics_of(&self, step: usize) -> Option<StepMetrics> {
        let lines = lines(self.metrics.as_ref()?).ok()?.into_iter();
        lines.map(|(_, line)| line).find(|line| line.step == step)
    }

    /// Makes the folder if need be.
    pub fn into_output(self) -> Result<Output, Error> {
        let folder = self.folder;
        let events = folder.join(TENSORBOARD).join(tensorboard::file_name());
        if let Some(metrics) = self.metrics {
            return Ok(Output {
                folder,
                metrics,
                events,
            });
        }
        fs::create_dir_all(&folder).in_file(&folder)?;
        let metrics = lock_metrics(&folder)?;
        if metrics.metadata().in_file(&folder)?.len() > 0 {
            return Err(Error::file(&folder, "was taken by another run meanwhile"));
        }
        Ok(Output {
            folder,
            metrics,
            events,
        })
    }
}

impl Output {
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
            .in_file(&self.folder.join(METRICS_FILE))?;
        self.begin_events(&Vec::from_iter(
            lines.into_iter().map(|(_, metrics)| metrics),
        ))
    }

    /// Writes the steps so far anew, so that none which a resume takes again is there twice.
    fn begin_events(&self, steps: &[StepMetrics]) -> Result<(), Error> {
        let folder = self.folder.join(TENSORBOARD);
        fs::create_dir_all(&folder).in_file(&folder)?;
        for entry in fs::read_dir(&folder).in_file(&folder)? {
            let path = entry.in_file(&folder)?.path();
            if path.extension() == self.events.extension() {
                fs::remove_file(&path).in_file(&path)?;
            }
        }
        fs::write(&self.events, tensorboard::file(steps)).in_file(&self.events)
    }

    pub fn best(&self) -> PathBuf {
        self.folder.join(BEST)
    }

    pub fn record(&mut self, metrics: &StepMetrics) -> Result<(), Error> {
        let line = format!("{}\n", json!(metrics));
        append(&self.metrics, line.as_bytes()).in_file(&self.folder.join(METRICS_FILE))
    }

    /// Gives TensorBoard a step. Someone who has deleted its folder gets no more of them.
    pub fn chart(&self, metrics: &StepMetrics) -> Result<(), Error> {
        let file = match File::options().append(true).open(&self.events) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            file => file.in_file(&self.events)?,
        };
        append(&file, &tensorboard::record(metrics, tensorboard::now())).in_file(&self.events)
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

    pub fn finish(&self, summary: &Summary) -> Result<(), Error> {
        self.replace(SUMMARY_FILE, |path| {
            write_synced(path, format!("{:#}\n", json!(summary)).as_bytes())
        })
    }

    fn lines(&self) -> Result<Vec<(usize, StepMetrics)>, Error> {
        lines(&self.metrics).in_file(&self.folder.join(METRICS_FILE))
    }
}
