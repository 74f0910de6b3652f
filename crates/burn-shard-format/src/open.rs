//! Finds the checkpoint that a path means.

use std::path::Path;

use crate::{Checkpoint, Error, MANIFEST_FILE, Run};

impl Checkpoint {
    /// Opens a `step-N` folder, or the latest one in a folder of them or in its `checkpoints`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        path.metadata().map_err(Error::io(path))?;
        if path.ends_with(MANIFEST_FILE) {
            return Self::open_folder(path.parent().unwrap_or(path));
        }
        if !path.is_dir() {
            let problem = "is a file: name the checkpoint's folder";
            return Err(Error::invalid(path, problem));
        }
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let step = name.strip_prefix("step-");
        let is_step = step.is_some_and(|step| step.parse::<u64>().is_ok());
        if is_step || path.join(MANIFEST_FILE).exists() {
            return Self::open_folder(path);
        }
        for folder in [path.to_owned(), path.join("checkpoints")] {
            if let Some((_, latest)) = Run::new(folder).steps()?.pop() {
                return Self::open_folder(&latest);
            }
        }
        let problem = "holds no checkpoint: no manifest.json, and no step-N folder";
        Err(Error::invalid(path, problem))
    }
}
