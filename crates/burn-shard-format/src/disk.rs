//! Every operation by which a save changes the disk, in one place, so that tests can fail each.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::Path,
};

use crate::Error;

#[derive(Clone, Debug, Default)]
pub(crate) struct Disk {
    #[cfg(test)]
    pub fault: std::sync::Arc<crate::tests::Fault>,
}

impl Disk {
    fn attempt<T>(
        &self,
        path: &Path,
        operation: impl FnOnce() -> io::Result<T>,
    ) -> Result<T, Error> {
        #[cfg(test)]
        self.fault.strike().map_err(Error::io(path))?;
        operation().map_err(Error::io(path))
    }

    pub fn create_folder(&self, path: &Path) -> Result<(), Error> {
        self.attempt(path, || fs::create_dir_all(path))
    }

    pub fn create(&self, path: &Path) -> Result<File, Error> {
        self.attempt(path, || File::create_new(path))
    }

    pub fn write(&self, path: &Path, file: &mut File, bytes: &[u8]) -> Result<(), Error> {
        self.attempt(path, || file.write_all(bytes))
    }

    pub fn sync(&self, path: &Path, file: &File) -> Result<(), Error> {
        self.attempt(path, || file.sync_all())
    }

    pub fn write_file(&self, path: &Path, bytes: &[u8]) -> Result<(), Error> {
        let mut file = self.create(path)?;
        self.write(path, &mut file, bytes)?;
        self.sync(path, &file)
    }

    /// Makes a folder's list of names durable. Only Unix can open a folder to do so.
    pub fn sync_folder(&self, mut path: &Path) -> Result<(), Error> {
        if path.as_os_str().is_empty() {
            path = Path::new(".");
        }
        if !cfg!(unix) {
            return Ok(());
        }
        self.attempt(path, || File::open(path)?.sync_all())
    }

    pub fn link(&self, original: &Path, link: &Path) -> Result<(), Error> {
        self.attempt(link, || fs::hard_link(original, link))
    }

    pub fn rename(&self, from: &Path, to: &Path) -> Result<(), Error> {
        self.attempt(from, || fs::rename(from, to))
    }

    pub fn remove_file(&self, path: &Path) -> Result<(), Error> {
        self.attempt(path, || fs::remove_file(path))
    }

    pub fn remove_folder(&self, path: &Path) -> Result<(), Error> {
        self.attempt(path, || fs::remove_dir_all(path))
    }
}
