//! A file that becomes a hard link to an earlier one, if it turns out to have the same bytes.
//!
//! The bytes themselves are compared, not checksums, so a damaged file is never passed on.

use std::{
    fs::File,
    io::{Read, Seek},
    path::Path,
};

use crate::{Error, disk::Disk};

const BUFFER_BYTES: usize = if cfg!(test) { 16 } else { 1 << 20 };

pub(crate) struct FileWriter<'a> {
    path: &'a Path,
    disk: &'a Disk,
    state: WriterMode<'a>,
}

enum WriterMode<'a> {
    Comparing(EarlierFile<'a>),
    Writing(File),
}

struct EarlierFile<'a> {
    path: &'a Path,
    file: File,
    /// How many bytes the new file has so far. They are all the same as this file's.
    matched: u64,
}

impl<'a> FileWriter<'a> {
    /// The file will have `len` bytes.
    pub fn new(
        path: &'a Path,
        len: u64,
        earlier: Option<&'a Path>,
        disk: &'a Disk,
    ) -> Result<Self, Error> {
        let state = match earlier.and_then(|path| EarlierFile::open(path, len)) {
            Some(earlier) => WriterMode::Comparing(earlier),
            None => WriterMode::Writing(disk.create(path)?),
        };
        Ok(Self { path, disk, state })
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        let earlier = match &mut self.state {
            WriterMode::Writing(file) => return self.disk.write(self.path, file, bytes),
            WriterMode::Comparing(earlier) => earlier,
        };
        if earlier.goes_on_with(bytes) {
            return Ok(());
        }
        self.state = WriterMode::Writing(earlier.copy_matched(self.path, self.disk)?);
        self.write(bytes)
    }

    /// Makes the file durable.
    pub fn finish(self) -> Result<(), Error> {
        let file = match self.state {
            WriterMode::Writing(file) => file,
            WriterMode::Comparing(earlier) if self.disk.link(earlier.path, self.path).is_ok() => {
                return Ok(());
            }
            // The file system has no hard links, or allows this file no more of them.
            WriterMode::Comparing(mut earlier) => earlier.copy_matched(self.path, self.disk)?,
        };
        self.disk.sync(self.path, &file)
    }
}

impl<'a> EarlierFile<'a> {
    fn open(path: &'a Path, len: u64) -> Option<Self> {
        // A link to a symbolic link would not keep the bytes.
        let metadata = path.symlink_metadata().ok()?;
        if !metadata.is_file() || metadata.len() != len {
            return None;
        }
        Some(Self {
            path,
            file: File::open(path).ok()?,
            matched: 0,
        })
    }

    fn goes_on_with(&mut self, bytes: &[u8]) -> bool {
        let mut buffer = vec![0; bytes.len().min(BUFFER_BYTES)];
        for run in bytes.chunks(BUFFER_BYTES) {
            let buffer = &mut buffer[..run.len()];
            if self.file.read_exact(buffer).is_err() || buffer != run {
                return false;
            }
        }
        self.matched += bytes.len() as u64;
        true
    }

    fn copy_matched(&mut self, to: &Path, disk: &Disk) -> Result<File, Error> {
        let mut copy = disk.create(to)?;
        let mut buffer = vec![0; self.matched.min(BUFFER_BYTES as u64) as usize];
        self.file.rewind().map_err(Error::io(self.path))?;
        for start in (0..self.matched).step_by(BUFFER_BYTES) {
            let len = (self.matched - start).min(BUFFER_BYTES as u64);
            let buffer = &mut buffer[..len as usize];
            self.file.read_exact(buffer).map_err(Error::io(self.path))?;
            disk.write(to, &mut copy, buffer)?;
        }
        Ok(copy)
    }
}
