//! The gate through which a run's results reach its folder. Users add files to `model/` and `adapter/`, and
//! edit ours, so a file there is replaced or deleted only while it has the checksum that we recorded.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    path::{Component, Path, PathBuf},
};

use serde::Serialize;
use serde_json::json;
use xxhash_rust::xxh3::Xxh3;

use crate::{Error, error::InFile, hf::write_synced};

pub(crate) const MODEL: &str = "model";
pub(crate) const ADAPTER: &str = "adapter";
pub(crate) const CHECKSUMS_FILE: &str = "exports.json";
pub(crate) const SUMMARY_FILE: &str = "summary.json";
/// What is being written.
const SCRATCH: &str = ".burn-shard.partial";

/// The checksums of each file of each export. A file has two while it is being replaced.
type Checksums = BTreeMap<String, BTreeMap<PathBuf, Vec<String>>>;

#[derive(Clone)]
pub(crate) struct Exports {
    folder: PathBuf,
    checksums: Checksums,
}

impl Exports {
    pub fn of(folder: &Path) -> Self {
        let text = fs::read(folder.join(CHECKSUMS_FILE)).unwrap_or_default();
        Self {
            folder: folder.to_owned(),
            checksums: serde_json::from_slice(&text).unwrap_or_default(),
        }
    }

    pub fn are_there(&self, has_adapter: bool) -> bool {
        names(has_adapter).all(|name| self.folder.join(name).join(weights_of(name)).exists())
    }

    /// Fails if an export could not be written.
    pub fn check(&self, has_adapter: bool) -> Result<(), Error> {
        names(has_adapter).try_for_each(|name| self.check_one(name))
    }

    /// Refuses an export whose weights someone else wrote. Unlike an edited card, they could not stay.
    fn check_one(&self, name: &str) -> Result<(), Error> {
        let folder = self.folder.join(name);
        let weights = weights_of(name);
        if exists(&folder) && !folder.is_dir() {
            return Err(Error::file(&folder, "is not a folder: move it away"));
        }
        if exists(&folder.join(&weights)) && !self.is_ours(name, &weights) {
            let problem =
                "is not as this run wrote it, and would be replaced: move it away, or delete it";
            return Err(Error::file(&folder.join(weights), problem));
        }
        Ok(())
    }

    fn is_ours(&self, name: &str, file: &Path) -> bool {
        let path = self.folder.join(name).join(file);
        if let Some(files) = self.checksums.get(name) {
            let is_listed =
                |listed: &Vec<String>| checksum(&path).is_ok_and(|own| listed.contains(&own));
            return files.get(file).is_some_and(is_listed);
        }
        // The checksums may be missing. The summary is written last, so a later change is not ours.
        let modified = |path: &Path| path.symlink_metadata().ok()?.modified().ok();
        let times = modified(&path).zip(modified(&self.folder.join(SUMMARY_FILE)));
        times.is_some_and(|(own, summary)| own <= summary || file == weights_of(name))
    }

    /// Has `write` make an export elsewhere, and then moves its files in. It returns the files that stay
    /// as the user has them.
    pub fn write(
        &mut self,
        name: &str,
        write: impl FnOnce(&Path) -> Result<(), Error>,
    ) -> Result<Vec<PathBuf>, Error> {
        self.check_one(name)?;
        let folder = self.folder.join(name);
        // It may be a link to another disk.
        let beside = if folder.is_dir() {
            &folder
        } else {
            &self.folder
        };
        let scratch = beside.join(SCRATCH).with_added_extension(name);
        in_scratch(&scratch, |scratch| {
            write(&scratch.join(name))?;
            self.install(name, &scratch.join(name))
        })
    }

    fn install(&mut self, name: &str, staged: &Path) -> Result<Vec<PathBuf>, Error> {
        let folder = self.folder.join(name);
        let mut listed = BTreeMap::new();
        let mut moved = Vec::new();
        let mut kept = Vec::new();
        let earlier = self.checksums.get(name).cloned().unwrap_or_default();
        for file in files_in(staged).in_file(staged)? {
            let path = folder.join(&file);
            let mut sums = vec![checksum(&staged.join(&file)).in_file(staged)?];
            let old = checksum(&path).ok();
            if old.as_ref() == sums.first() {
                // It is there already.
            } else if !exists(&path) || self.is_ours(name, &file) {
                sums.extend(old);
                moved.push(file.clone());
            } else {
                kept.push(path);
            }
            listed.insert(file, sums);
        }
        let is_stale = |file: &&PathBuf| !listed.contains_key(*file) && self.is_ours(name, file);
        let is_name = |part: Component<'_>| matches!(part, Component::Normal(_));
        let is_inside = |file: &&PathBuf| file.components().all(is_name);
        for file in earlier.keys().filter(is_inside).filter(is_stale) {
            fs::remove_file(folder.join(file)).in_file(&folder)?;
        }
        self.checksums.insert(name.to_owned(), listed);
        self.record_json(CHECKSUMS_FILE, &self.checksums)?;

        if !folder.is_dir() {
            return fs::rename(staged, &folder).in_file(&folder).map(|()| kept);
        }
        for file in moved {
            let path = folder.join(&file);
            fs::create_dir_all(path.parent().unwrap_or(&folder)).in_file(&folder)?;
            fs::rename(staged.join(file), &path).in_file(&path)?;
        }
        Ok(kept)
    }

    pub fn record_json(&self, name: &str, value: &impl Serialize) -> Result<(), Error> {
        self.record(name, &format!("{:#}\n", json!(value)))
    }

    /// Replaces one of the run's own records, such as its summary.
    pub fn record(&self, name: &str, text: &str) -> Result<(), Error> {
        in_scratch(&self.folder.join(SCRATCH), |scratch| {
            let path = self.folder.join(name);
            write_synced(&scratch.join(name), text.as_bytes())?;
            fs::rename(scratch.join(name), &path).in_file(&path)
        })
    }
}

fn names(has_adapter: bool) -> impl Iterator<Item = &'static str> {
    [MODEL].into_iter().chain(has_adapter.then_some(ADAPTER))
}

fn weights_of(name: &str) -> PathBuf {
    match name {
        ADAPTER => "adapter_model.safetensors".into(),
        _ => burn_shard_format::WEIGHTS_FILE.into(),
    }
}

/// Whether anything has this path, even a broken link.
pub(crate) fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Lends an empty folder, which a killed run may have left behind.
fn in_scratch<T>(scratch: &Path, work: impl FnOnce(&Path) -> Result<T, Error>) -> Result<T, Error> {
    let clear = || match fs::remove_dir_all(scratch) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        cleared => cleared.in_file(scratch),
    };
    clear()?;
    fs::create_dir(scratch).in_file(scratch)?;
    let result = work(scratch);
    let cleared = clear();
    result.and_then(|value| cleared.map(|()| value))
}

/// Returns the paths of all files below a folder, relative to it.
fn files_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = PathBuf::from(entry.file_name());
        match entry.file_type()?.is_dir() {
            true => files.extend(files_in(&entry.path())?.iter().map(|own| name.join(own))),
            false => files.push(name),
        }
    }
    Ok(files)
}

fn checksum(path: &Path) -> io::Result<String> {
    let mut hasher = Xxh3::new();
    let mut file = io::BufReader::with_capacity(1 << 20, File::open(path)?);
    io::copy(&mut file, &mut hasher)?;
    Ok(format!("{:016x}", hasher.digest()))
}
