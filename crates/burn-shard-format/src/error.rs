use std::{
    io,
    path::{Path, PathBuf},
};

use crate::VERSION;

/// A failure to read or write weights or a checkpoint. Each names its file.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The operating system refused.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        #[source]
        cause: io::Error,
    },
    /// The content is not what it should be.
    #[error("{}: {problem}", path.display())]
    #[non_exhaustive]
    Invalid {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong.
        problem: String,
    },
    /// A checkpoint has a version of the format that only a later release can read.
    #[error("{}: has format version {version}, but this release reads up to {VERSION}: upgrade burn-shard", path.display())]
    #[non_exhaustive]
    Newer {
        /// The manifest.
        path: PathBuf,
        /// Its version.
        version: u64,
        /// Whether its checksum is right, so that the version is not itself damage.
        is_intact: bool,
    },
}

impl Error {
    pub(crate) fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io {
            path: path.to_owned(),
            cause,
        }
    }

    pub(crate) fn invalid(path: &Path, problem: impl Into<String>) -> Self {
        Self::Invalid {
            path: path.to_owned(),
            problem: problem.into(),
        }
    }
}
