//! The file that holds offloaded bytes.
//!
//! It has no name, so no other user or run can open it, and the system frees it however the process
//! ends. It is written and read around the page cache, which would only keep the bytes out of sight.

use std::{
    fs::{self, File},
    io,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use memmap2::MmapMut;
use parking_lot::Mutex;
use positioned_io::{RandomAccessFile, ReadAt, WriteAt};
use range_alloc::RangeAllocator;
use xxhash_rust::xxh3::xxh3_64;

use crate::error::Cause;

/// Direct I/O takes whole pages.
pub(crate) const PAGE_BYTES: usize = 4096;
/// The most that one call writes or reads.
pub(super) const CHUNK_BYTES: usize = if cfg!(test) { PAGE_BYTES } else { 4 << 20 };

pub(super) struct SpillFile {
    folder: PathBuf,
    file: File,
    /// The same file, for threads that each read or write at their own offset.
    shared: RandomAccessFile,
    space: Mutex<RangeAllocator<u64>>,
    /// Aligned for direct I/O, which tensors are not.
    spare_buffers: Mutex<Vec<MmapMut>>,
}

/// Bytes in the file. Dropping it frees their space.
pub(super) struct Chunk {
    file: Arc<SpillFile>,
    pages: Range<u64>,
    len: usize,
    checksum: u64,
}

impl SpillFile {
    pub fn create(folder: &Path) -> Result<Arc<Self>, Cause> {
        let failed = |error| failure("making", folder, error);
        let file = open_private(folder).map_err(failed)?;
        let shared = file.try_clone().and_then(RandomAccessFile::try_new);
        if let Some(reason) = bypass_page_cache(&file) {
            let folder = folder.display();
            log::warn!("what is offloaded to {folder} will still take memory: {reason}");
        }
        Ok(Arc::new(Self {
            folder: folder.to_owned(),
            file,
            shared: shared.map_err(failed)?,
            space: Mutex::new(RangeAllocator::new(0..i64::MAX as u64)),
            spare_buffers: Mutex::default(),
        }))
    }

    /// Writes a chunk of 1 to [`CHUNK_BYTES`] bytes.
    pub fn write(self: &Arc<Self>, bytes: &[u8]) -> Result<Chunk, Cause> {
        let padded = bytes.len().next_multiple_of(PAGE_BYTES);
        let pages = self.space.lock().allocate_range(padded as u64);
        let chunk = Chunk {
            file: self.clone(),
            pages: pages.expect("no disk is that large"),
            len: bytes.len(),
            checksum: xxh3_64(bytes),
        };
        self.with_buffer("writing", padded, |buffer| {
            buffer[..bytes.len()].copy_from_slice(bytes);
            (&self.shared).write_all_at(chunk.pages.start, buffer)
        })?;
        Ok(chunk)
    }

    fn with_buffer(
        &self,
        action: &'static str,
        len: usize,
        access: impl FnOnce(&mut [u8]) -> io::Result<()>,
    ) -> Result<(), Cause> {
        let spare = self.spare_buffers.lock().pop();
        let result = spare.map_or_else(new_buffer, Ok).and_then(|mut buffer| {
            #[cfg(test)]
            super::tests::strike(&self.folder, action)?;
            access(&mut buffer[..len])?;
            self.spare_buffers.lock().push(buffer);
            Ok(())
        });
        result.map_err(|error| failure(action, &self.folder, error))
    }
}

impl Chunk {
    /// Appends the bytes, if they are still what was written.
    pub fn read(&self, bytes: &mut Vec<u8>) -> Result<(), Cause> {
        let padded = self.len.next_multiple_of(PAGE_BYTES);
        self.file.with_buffer("reading", padded, |buffer| {
            self.file.shared.read_exact_at(self.pages.start, buffer)?;
            let read = &buffer[..self.len];
            if xxh3_64(read) != self.checksum {
                return Err(io::Error::other("bytes do not match their checksum"));
            }
            bytes.extend_from_slice(read);
            Ok(())
        })
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        let mut space = self.file.space.lock();
        space.free_range(self.pages.clone());
        if space.is_empty() {
            // The file can outlive its mesh. If this fails, the space is freed when it closes.
            let _ = self.file.file.set_len(0);
        }
    }
}

fn failure(action: &'static str, folder: &Path, error: io::Error) -> Cause {
    Cause::Spill {
        action,
        folder: folder.into(),
        reason: Arc::new(error),
    }
}

fn open_private(folder: &Path) -> io::Result<File> {
    fs::create_dir_all(folder)?;
    let file = tempfile::tempfile_in(folder)?;
    // Some file systems have no modes.
    #[cfg(unix)]
    let _ = file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o600));
    Ok(file)
}

/// Says why not, if the bytes will stay in memory.
#[cfg(target_os = "linux")]
fn bypass_page_cache(file: &File) -> Option<&'static str> {
    use rustix::fs::{OFlags, fcntl_setfl, fstatfs};
    const TMPFS: rustix::fs::FsWord = 0x0102_1994;

    if fstatfs(file).is_ok_and(|system| system.f_type == TMPFS) {
        return Some("it is on a tmpfs, and not on a disk");
    }
    let refusal = fcntl_setfl(file, OFlags::DIRECT).err();
    refusal.map(|_| "its file system has no direct I/O, so the page cache keeps what it can")
}

#[cfg(not(target_os = "linux"))]
fn bypass_page_cache(_: &File) -> Option<&'static str> {
    Some("only on Linux is the page cache bypassed")
}

fn new_buffer() -> io::Result<MmapMut> {
    let buffer = MmapMut::map_anon(CHUNK_BYTES)?;
    // A disk takes two huge pages as one request, and a thousand small ones as several.
    #[cfg(target_os = "linux")]
    let _ = buffer.advise(memmap2::Advice::HugePage);
    Ok(buffer)
}
