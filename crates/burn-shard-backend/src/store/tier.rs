//! The places for bytes that are not on a device.

use std::{path::PathBuf, sync::Arc};

use burn_backend::Bytes;

use super::file::{CHUNK_BYTES, Chunk, SpillFile};
use crate::error::Cause;

/// Where a mesh keeps the weights, gradients and optimizer state that are not on its members.
///
/// ```
/// # use burn_shard_backend::Offload;
/// // For `Mesh::with_offload`:
/// let on_a_fast_disk = Offload::Folder("/scratch/spill".into());
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Offload {
    /// In the host's memory, pinned. Members on the CPU save no memory by that.
    Host,
    /// In a private file in this folder, which is made if need be, and which meshes may share.
    Folder(PathBuf),
}

#[derive(Clone)]
pub(super) enum Tier {
    Host,
    File(Arc<SpillFile>),
}

/// A copy of an allocation, in a tier.
#[derive(Clone)]
pub(super) enum Spill {
    Host(Arc<Bytes>),
    File(Arc<[Chunk]>),
}

impl Tier {
    pub fn open(offload: &Offload) -> Result<Self, Cause> {
        match offload {
            Offload::Host => Ok(Self::Host),
            Offload::Folder(folder) => SpillFile::create(folder).map(Self::File),
        }
    }

    pub fn write(&self, bytes: Arc<Bytes>) -> Result<Spill, Cause> {
        match self {
            Self::Host => Ok(Spill::Host(bytes)),
            Self::File(file) => {
                let chunks = bytes.chunks(CHUNK_BYTES).map(|chunk| file.write(chunk));
                chunks.collect::<Result<_, _>>().map(Spill::File)
            }
        }
    }
}

impl Spill {
    /// Reads all its `len` bytes.
    pub fn read(self, len: usize) -> Result<Arc<Bytes>, Cause> {
        match self {
            Self::Host(bytes) => Ok(bytes),
            Self::File(chunks) => {
                let mut bytes = Vec::with_capacity(len);
                chunks.iter().try_for_each(|chunk| chunk.read(&mut bytes))?;
                Ok(Arc::new(Bytes::from_bytes_vec(bytes)))
            }
        }
    }

    /// Reads its `index`th chunk of at most [`CHUNK_BYTES`] bytes.
    pub fn read_chunk(&self, index: usize) -> Result<Arc<Bytes>, Cause> {
        let mut bytes = Vec::new();
        match self {
            Self::Host(all) => bytes.extend(all.chunks(CHUNK_BYTES).nth(index).unwrap_or_default()),
            Self::File(chunks) => chunks[index].read(&mut bytes)?,
        }
        Ok(Arc::new(Bytes::from_bytes_vec(bytes)))
    }
}
