//! A folder of checkpoints.
//!
//! A folder gets the name `step-N` only by a rename, once all of it is durable, and loses it by a
//! rename before any of it is deleted. So whenever a process dies, every `step-N` is complete.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    num::NonZero,
    path::{self, Path, PathBuf},
};

use crate::{Checkpoint, Draft, Error, MANIFEST_FILE, disk::Disk};

/// Being written.
const PARTIAL: &str = "partial";
/// Complete, and about to be replaced. It stands in for its step until the new one is there.
const REPLACED: &str = "replaced";
/// Being deleted.
const DELETED: &str = "deleted";

/// A folder of `step-N` folders.
#[derive(Clone, Debug)]
pub struct Run {
    folder: PathBuf,
    pub(crate) disk: Disk,
}

impl Run {
    /// The folder need not exist yet.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self {
            folder: folder.into(),
            disk: Disk::default(),
        }
    }

    /// The complete checkpoints, by rising step.
    pub fn steps(&self) -> Result<Vec<(u64, PathBuf)>, Error> {
        let mut steps = BTreeMap::new();
        for (step, state, path) in self.entries()? {
            if state.is_empty() || state == REPLACED && !steps.contains_key(&step) {
                steps.insert(step, path);
            }
        }
        Ok(steps.into_iter().collect())
    }

    /// The latest checkpoint that has no fault, and the first fault of each later one.
    ///
    /// It is an error if there are only damaged checkpoints, or one that a later release wrote.
    pub fn latest_intact(&self) -> Result<(Option<Checkpoint>, Vec<Error>), Error> {
        let mut faults = Vec::new();
        for (_, path) in self.steps()?.into_iter().rev() {
            match open_intact(&path) {
                Ok(checkpoint) => return Ok((Some(checkpoint), faults)),
                Err(error @ Error::Newer { is_intact, .. }) if is_intact => return Err(error),
                Err(error) => faults.push(error),
            }
        }
        if faults.is_empty() {
            return Ok((None, faults));
        }
        let faults: Vec<_> = faults.iter().map(Error::to_string).collect();
        let problem = format!("has only damaged checkpoints: {}", faults.join("; "));
        Err(Error::invalid(&self.folder, problem))
    }

    /// Fails if a resume would take a later checkpoint than one of this step.
    pub fn check_none_later(&self, step: u64) -> Result<(), Error> {
        for (later, path) in self.later_than(step)?.into_iter().rev() {
            if open_intact(&path).is_ok() {
                let problem = format!(
                    "holds step {later}, which a resume would take in place of step {step}: call \
                     `Checkpoints::roll_back` to go back, or save into another folder"
                );
                return Err(Error::invalid(&self.folder, problem));
            }
        }
        Ok(())
    }

    /// Opens the checkpoint of this step and, if it has no fault, moves all later ones into a new
    /// folder `abandoned-N`.
    pub fn roll_back(&self, step: u64) -> Result<Checkpoint, Error> {
        let _lock = self.lock_and_tidy()?;
        let steps = BTreeMap::from_iter(self.steps()?);
        let Some(path) = steps.get(&step) else {
            let others = Vec::from_iter(steps.keys());
            let problem = format!("has no checkpoint of step {step}, but of {others:?}");
            return Err(Error::invalid(&self.folder, problem));
        };
        let checkpoint = open_intact(path)?;
        let aside = first_free(|number| self.folder.join(format!("abandoned-{number}")));
        // The latest goes last, so that a resume sees all of this call or none of it.
        for (later, path) in self.later_than(step)? {
            self.disk.create_folder(&aside)?;
            let moved = aside.join(format!("step-{later}"));
            self.disk.rename(&path, &moved)?;
            self.disk.sync_folder(&aside)?;
            self.disk.sync_folder(&self.folder)?;
        }
        Ok(checkpoint)
    }

    fn later_than(&self, step: u64) -> Result<Vec<(u64, PathBuf)>, Error> {
        let mut steps = self.steps()?;
        steps.retain(|(other, _)| *other > step);
        Ok(steps)
    }

    /// Saves a checkpoint, in place of any with that step. Once it is durable, and given `keep`, it
    /// deletes earlier ones until that many are left up to this step.
    pub fn save(
        &self,
        step: u64,
        mut draft: Draft,
        keep: Option<NonZero<usize>>,
    ) -> Result<PathBuf, Error> {
        let disk = &self.disk;
        let is_new = |path: &&Path| *path != Path::new("") && !path.exists();
        let new: Vec<_> = self.folder.ancestors().take_while(is_new).collect();
        disk.create_folder(&self.folder)?;
        for parent in new.iter().filter_map(|path| path.parent()) {
            disk.sync_folder(parent)?;
        }
        let _lock = self.lock_and_tidy()?;

        let path = self.folder.join(format!("step-{step}"));
        let partial = path.with_extension(PARTIAL);
        draft.manifest.step = step;
        // Other hosts need not have started in this process's folder.
        let latest = self.steps()?.pop();
        let latest = latest.and_then(|(_, folder)| path::absolute(folder).ok());
        let commit = || {
            disk.create_folder(&partial)?;
            draft.write(&partial, latest.as_deref(), disk)?;
            if path.exists() {
                disk.rename(&path, &path.with_extension(REPLACED))?;
            }
            disk.rename(&partial, &path)?;
            disk.sync_folder(&self.folder)
        };
        if let Err(error) = commit() {
            // Gives a full disk its space back. The first error is the one to report.
            let _ = self.tidy();
            return Err(error);
        }
        self.prune(step, keep)?;
        Ok(path)
    }

    /// Deletes what a save of this step would have, had its process not died first.
    pub fn clean_up(&self, step: u64, keep: Option<NonZero<usize>>) -> Result<(), Error> {
        if !self.folder.exists() {
            return Ok(());
        }
        let _lock = self.lock_and_tidy()?;
        self.prune(step, keep)
    }

    /// Deletes the checkpoint of this step, if there is one.
    pub fn remove(&self, step: u64) -> Result<(), Error> {
        let path = self.folder.join(format!("step-{step}"));
        if !path.exists() {
            return Ok(());
        }
        let _lock = self.lock_and_tidy()?;
        self.disk.rename(&path, &path.with_extension(DELETED))?;
        self.tidy()
    }

    fn prune(&self, step: u64, keep: Option<NonZero<usize>>) -> Result<(), Error> {
        let latest_first = self.steps()?.into_iter().rev();
        let earlier = latest_first.filter(|(other, _)| *other <= step);
        for (_, old) in earlier.skip(keep.map_or(usize::MAX, NonZero::get)) {
            self.disk.rename(&old, &old.with_extension(DELETED))?;
        }
        self.tidy()
    }

    /// Waits until no other save is at work here, in any process, and tidies up after the last.
    fn lock_and_tidy(&self) -> Result<File, Error> {
        let lock = || {
            let file = match cfg!(unix) {
                true => File::open(&self.folder)?,
                false => File::create(self.folder.join(".lock"))?,
            };
            match file.lock() {
                // Some network file systems have no locks, and must still take checkpoints.
                Err(error) if error.kind() == io::ErrorKind::Interrupted => Err(error),
                _ => Ok(file),
            }
        };
        let lock = lock().map_err(Error::io(&self.folder))?;
        self.tidy()?;
        Ok(lock)
    }

    /// Finishes or undoes whatever a save left half done.
    fn tidy(&self) -> Result<(), Error> {
        for (_, state, path) in self.entries()? {
            match state.as_str() {
                REPLACED if !path.with_extension("").exists() => {
                    self.disk.rename(&path, &path.with_extension(""))?;
                }
                PARTIAL | REPLACED | DELETED => {
                    // The rename that put it out of use must be durable before its files go.
                    self.disk.sync_folder(&self.folder)?;
                    if state == PARTIAL || path.is_symlink() {
                        self.disk.remove_folder(&path)?;
                    } else {
                        remove_own_files(&path, &self.disk)?;
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Every folder named `step-N` or `step-N.STATE`.
    fn entries(&self) -> Result<Vec<(u64, String, PathBuf)>, Error> {
        let entries = match fs::read_dir(&self.folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.map_err(Error::io(&self.folder))?,
        };
        let mut found = Vec::new();
        for entry in entries {
            let path = entry.map_err(Error::io(&self.folder))?.path();
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let (stem, state) = name.split_once('.').unwrap_or((&name, ""));
            if let Some(Ok(step)) = stem.strip_prefix("step-").map(str::parse)
                && stem == format!("step-{step}")
                && path.is_dir()
            {
                found.push((step, state.to_owned(), path.clone()));
            }
        }
        Ok(found)
    }
}

/// Deletes the files that a checkpoint's manifest lists. If any others are left, the folder stays, as
/// `step-N.kept-K`.
fn remove_own_files(folder: &Path, disk: &Disk) -> Result<(), Error> {
    if let Ok(checkpoint) = Checkpoint::open_folder(folder) {
        let manifest = checkpoint.manifest();
        let all = [manifest].into_iter().chain(manifest.parts.values());
        let names = all.flat_map(|part| part.files.keys().map(String::as_str));
        // The manifest goes last, so that a later call can finish the work.
        for path in names.chain([MANIFEST_FILE]).map(|name| folder.join(name)) {
            if path.is_file() {
                disk.remove_file(&path)?;
            }
        }
    }
    let mut left = fs::read_dir(folder).map_err(Error::io(folder))?;
    if left.next().is_none() {
        return disk.remove_folder(folder);
    }
    let free = first_free(|number| folder.with_extension(format!("kept-{number}")));
    disk.rename(folder, &free)
}

fn first_free(path: impl Fn(u64) -> PathBuf) -> PathBuf {
    let free = (1..u64::MAX).map(path).find(|path| !path.exists());
    free.expect("a name is free")
}

fn open_intact(folder: &Path) -> Result<Checkpoint, Error> {
    let checkpoint = Checkpoint::open_folder(folder)?;
    checkpoint.verify()?;
    Ok(checkpoint)
}
