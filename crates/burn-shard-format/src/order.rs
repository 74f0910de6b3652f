//! One file of a checkpoint, which the process that holds its pieces may write by itself.

use std::{ffi::OsString, io, path::Path};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::{Error, disk::Disk, finite::Finite, sharing::FileWriter};

/// A slice's bytes, in row-major order.
pub type PieceBytes = Box<dyn std::ops::Deref<Target = [u8]>>;

/// Has another process [carry out](FileOrder::carry_out) an order, and returns the result.
pub type Delegate = Box<dyn FnOnce(&FileOrder) -> io::Result<Option<Vec<u64>>> + Send>;

/// All that it takes to write a file, but for the bytes of its pieces.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FileOrder {
    pub(crate) path: OsString,
    /// A file beside it, with a name that no other save has used. Whoever sees that shares the folder.
    pub(crate) witness: Option<OsString>,
    /// An earlier checkpoint's file, which may have the very same bytes.
    pub(crate) earlier: Option<OsString>,
    pub(crate) header: Vec<u8>,
    pub(crate) pieces: Vec<PieceOrder>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PieceOrder {
    pub key: String,
    pub len: usize,
    pub finite: Option<Finite>,
}

impl FileOrder {
    /// The tensors of which the file has a piece, in order.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.pieces.iter().map(|piece| piece.key.as_str())
    }

    /// Makes the file durable, and returns the checksums of its pieces. If this process does not see the
    /// folder, it reads no piece and returns `None`.
    pub fn carry_out(
        &self,
        pieces: impl Iterator<Item = Result<PieceBytes, String>>,
    ) -> Result<Option<Vec<u64>>, Error> {
        let is_shared = self.witness.as_ref().is_some_and(|w| Path::new(w).exists());
        let write = || self.write(pieces, &Disk::default());
        is_shared.then(write).transpose()
    }

    pub(crate) fn write(
        &self,
        pieces: impl Iterator<Item = Result<PieceBytes, String>>,
        disk: &Disk,
    ) -> Result<Vec<u64>, Error> {
        let path = Path::new(&self.path);
        let earlier = self.earlier.as_ref().map(Path::new);
        let mut output = FileWriter::new(path, self.bytes(), earlier, disk)?;
        output.write(&self.header)?;
        let mut checksums = Vec::new();
        for (PieceOrder { key, len, finite }, bytes) in self.pieces.iter().zip(pieces) {
            let failed =
                |problem| Error::invalid(path, format!("`{key}` could not be read: {problem}"));
            let bytes = bytes.map_err(failed)?;
            if bytes.len() != *len {
                return Err(failed(format!("it has {} bytes, not {len}", bytes.len())));
            }
            if finite.is_some_and(|finite| !finite.holds_for(&bytes)) {
                let problem = format!("is not saved, since `{key}` has values that are not finite");
                return Err(Error::invalid(path, problem));
            }
            output.write(&bytes)?;
            checksums.push(xxh3_64(&bytes));
        }
        output.finish()?;
        Ok(checksums)
    }

    pub(crate) fn bytes(&self) -> u64 {
        let pieces = self.pieces.iter().map(|piece| piece.len as u64);
        self.header.len() as u64 + pieces.sum::<u64>()
    }
}
