//! The folder of a run, and every file in it.

mod best;
mod bookmark;
mod disk;
mod exports;
mod plot;
mod saved;
mod tensorboard;

use std::{
    fs::{self, File, TryLockError},
    io::{self, Read, Seek, Write},
    path::{Path, PathBuf},
};

use serde_json::{Value, json};

pub(crate) use best::Best;
pub(crate) use bookmark::Bookmark;
pub(crate) use disk::{check_writable, nearest_folder, patiently};
pub(crate) use exports::{ADAPTER, MODEL};
use exports::{CHECKSUMS_FILE, Exports, SUMMARY_FILE, exists};
pub(crate) use saved::Saved;

use super::{identity::Identity, report::Notify};
use crate::{Error, Event, Setting, StepMetrics, Summary, Warning, error::InFile};

const METRICS_FILE: &str = "metrics.jsonl";
const IDENTITY_FILE: &str = "run.json";
const PLOT_FILE: &str = "loss.svg";
const CHECKPOINTS: &str = "checkpoints";
const BEST: &str = "best";
const TENSORBOARD: &str = "tensorboard";
/// What only a run that has taken a step writes.
const RESULTS: [&str; 7] = [
    SUMMARY_FILE,
    MODEL,
    ADAPTER,
    CHECKPOINTS,
    BEST,
    PLOT_FILE,
    CHECKSUMS_FILE,
];

/// A run's folder before anything is written. If it holds a run, no other process can claim it.
pub(crate) struct Reservation {
    folder: PathBuf,
    metrics: Option<File>,
    pub exports: Exports,
}

/// A run's folder, which no other process can claim while this lives.
pub(crate) struct RunFolder {
    folder: PathBuf,
    /// Its lock is the claim. The system releases that when the process dies.
    metrics: File,
    metrics_path: PathBuf,
    /// TensorBoard's file, once the run has begun.
    events: PathBuf,
    pub exports: Exports,
}

/// Whether a run into the folder `out` writes this file, or a folder in which it lies.
pub(crate) fn writes(out: &Path, path: &Path) -> bool {
    let path = disk::resolved(path);
    let Ok(inside) = path.strip_prefix(disk::resolved(out)) else {
        return false;
    };
    let mut names = RESULTS.iter().chain(&[METRICS_FILE, IDENTITY_FILE]);
    let first = inside.iter().next();
    first.is_none_or(|first| names.any(|name| first == *name))
}

/// Returns the first of a run's results that the folder has. A run that took no step left none.
fn first_result(folder: &Path, is_run: bool) -> Option<&'static str> {
    let text = fs::read(folder.join(METRICS_FILE)).unwrap_or_default();
    let first = serde_json::from_slice::<StepMetrics>(&text);
    let has_steps = !(text.is_empty() || is_run && first.is_ok_and(|only| only.step == 0));
    let foreign = (!is_run).then_some(IDENTITY_FILE);
    let mut others = RESULTS.into_iter().chain(foreign);
    has_steps
        .then_some(METRICS_FILE)
        .or_else(|| others.find(|name| exists(&folder.join(name))))
}

/// Returns the identity of the run in a folder. Another program's `run.json` does not parse as one, so
/// this also tells whether the folder is a run's.
fn identity_in(folder: &Path) -> Option<Identity> {
    let saved = [CHECKPOINTS, BEST].map(|name| Bookmark::all_in(&folder.join(name)).next());
    let latest = saved.into_iter().flatten().max_by_key(|(step, _)| *step);
    let recorded = || {
        let text = fs::read(folder.join(IDENTITY_FILE)).ok()?;
        Identity::read(serde_json::from_slice::<Value>(&text).ok()?).ok()
    };
    latest.map(|(_, own)| own.identity).or_else(recorded)
}

fn check_free(folder: &Path, resume: bool) -> Result<(), Error> {
    let is_run = identity_in(folder).is_some();
    let Some(name) = first_result(folder, is_run).filter(|_| !(resume && is_run)) else {
        return Ok(());
    };
    let other_way = match is_run {
        true => format!("continue it with {}, or ", Setting::Resume),
        false => String::new(),
    };
    let problem = format!("holds another run's `{name}`: {other_way}choose another output folder");
    Err(Error::file(folder, problem))
}

fn lock_metrics(folder: &Path) -> Result<File, Error> {
    let path = folder.join(METRICS_FILE);
    let mut options = File::options();
    let opened = options.read(true).append(true).create(true).open(&path);
    let metrics = opened.in_file(&path)?;
    // Some network file systems have no locks, which is no reason not to train.
    if let Err(TryLockError::WouldBlock) = metrics.try_lock() {
        let problem = "is in use by another run, which is still going";
        return Err(Error::file(folder, problem));
    }
    Ok(metrics)
}

/// Returns each whole line of the metrics, with where it ends.
fn lines(mut metrics: &File) -> io::Result<Vec<(usize, StepMetrics)>> {
    let mut bytes = Vec::new();
    let mut end = 0;
    metrics.rewind()?;
    metrics.read_to_end(&mut bytes)?;
    let lines = bytes.split_inclusive(|byte| *byte == b'\n');
    let lines = lines.filter_map(|line| {
        end += line.len();
        Some((end, serde_json::from_slice(line.strip_suffix(b"\n")?).ok()?))
    });
    Ok(lines.collect())
}

/// Appends in one write, so that a reader never sees a part.
fn append(mut file: &File, bytes: &[u8]) -> io::Result<()> {
    let end = file.metadata()?.len();
    file.write_all(bytes).inspect_err(|_| {
        // A full disk may have taken some.
        let _ = file.set_len(end);
    })
}

impl Reservation {
    pub fn new(folder: &Path, resume: bool) -> Result<Self, Error> {
        check_free(folder, resume)?;
        let has_metrics = folder.join(METRICS_FILE).exists();
        let metrics = has_metrics.then(|| lock_metrics(folder)).transpose()?;
        disk::check_writable(folder)?;
        Ok(Self {
            folder: folder.to_owned(),
            metrics,
            exports: Exports::of(folder),
        })
    }

    pub fn checkpoints(&self) -> PathBuf {
        self.folder.join(CHECKPOINTS)
    }

    pub fn best(&self) -> PathBuf {
        self.folder.join(BEST)
    }

    pub fn has_model(&self) -> bool {
        self.folder.join(MODEL).exists()
    }

    /// Returns the identity of the run in the folder, if that has left any result.
    pub fn identity(&self) -> Option<Identity> {
        first_result(&self.folder, true).and_then(|_| identity_in(&self.folder))
    }

    pub fn summary(&self) -> Option<Summary> {
        serde_json::from_slice(&fs::read(self.folder.join(SUMMARY_FILE)).ok()?).ok()
    }

    pub fn metrics(&self) -> Vec<StepMetrics> {
        let lines = self.metrics.iter().flat_map(lines).flatten();
        lines.map(|(_, line)| line).collect()
    }

    /// Opens the folder for writing, and makes it if need be.
    pub fn open(self) -> Result<RunFolder, Error> {
        let folder = self.folder;
        let metrics = match self.metrics {
            Some(metrics) => metrics,
            None => {
                fs::create_dir_all(&folder).in_file(&folder)?;
                let metrics = lock_metrics(&folder)?;
                if metrics.metadata().in_file(&folder)?.len() > 0 {
                    return Err(Error::file(&folder, "was taken by another run meanwhile"));
                }
                metrics
            }
        };
        Ok(RunFolder {
            events: folder.join(TENSORBOARD).join(tensorboard::file_name()),
            metrics_path: folder.join(METRICS_FILE),
            folder,
            metrics,
            exports: self.exports,
        })
    }
}

impl RunFolder {
    /// Makes the metrics end at the step that the run goes on from.
    pub fn begin(
        &mut self,
        step: usize,
        identity: &Identity,
        notify: Notify<'_>,
    ) -> Result<(), Error> {
        self.exports.record_json(IDENTITY_FILE, identity)?;
        let mut lines = self.lines()?;
        lines.retain(|(_, metrics)| metrics.step <= step && step > 0);
        let found = lines.iter().filter(|(_, metrics)| metrics.step > 0).count();
        if found < step {
            let warning = Warning::MetricsMissing { found, steps: step };
            notify(Event::Warning(warning));
        }
        let end = lines.last().map_or(0, |(end, _)| *end);
        let cut = self.metrics.set_len(end as u64);
        cut.in_file(&self.metrics_path)?;
        self.begin_events(&Vec::from_iter(lines.into_iter().map(|(_, line)| line)))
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
        append(&self.metrics, line.as_bytes()).in_file(&self.metrics_path)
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
        self.metrics.sync_data().in_file(&self.metrics_path)
    }

    pub fn metrics(&self) -> Result<Vec<StepMetrics>, Error> {
        Ok(self.lines()?.into_iter().map(|(_, line)| line).collect())
    }

    pub fn plot(&self) -> Result<(), Error> {
        let svg = plot::losses(&self.metrics()?);
        svg.map_or(Ok(()), |svg| self.exports.record(PLOT_FILE, &svg))
    }

    pub fn finish(&self, summary: &Summary) -> Result<(), Error> {
        self.exports.record_json(SUMMARY_FILE, summary)
    }

    fn lines(&self) -> Result<Vec<(usize, StepMetrics)>, Error> {
        lines(&self.metrics).in_file(&self.metrics_path)
    }
}
