use std::{
    error,
    fmt::Display,
    io, iter,
    path::{Path, PathBuf},
};

type Cause = Box<dyn error::Error + Send + Sync>;

/// Why a model could not be loaded, trained or exported.
///
/// ```
/// use burn_shard_llm::{Error, Pretrained};
///
/// match Pretrained::open("/no/such/folder") {
///     Err(Error::File { path, problem, .. }) => println!("{}: {problem}", path.display()),
///     other => panic!("{other:?}"),
/// }
/// ```
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file or folder is missing, unreadable, or not what it should be.
    #[error("{}{}: {problem}", path.display(), line.map_or(String::new(), |n| format!(", line {n}")))]
    #[non_exhaustive]
    File {
        /// The file or folder.
        path: PathBuf,
        /// The line, from 1, where there is one.
        line: Option<usize>,
        /// What is wrong.
        problem: String,
        /// The error that `problem` reports, such as an [`io::Error`].
        source: Option<Cause>,
    },
    /// A weight file is damaged, or could not be written.
    #[error(transparent)]
    Weights(#[from] burn_shard_format::Error),
    /// A model could not be fetched from the Hugging Face hub.
    #[error("`{id}` is not a folder, and the hub could not give its {file}: {problem}")]
    #[non_exhaustive]
    Hub {
        /// The model's id.
        id: String,
        /// The file that was asked for.
        file: String,
        /// What went wrong.
        problem: String,
    },
    /// A setting makes no sense, or asks for a device that is not there.
    #[error("{0}")]
    Setting(String),
    /// A loss or a logit is a NaN or an infinity.
    #[error("{0}")]
    NonFinite(String),
    /// A step could not be taken. The weights are as they were before it.
    #[error("stopped at step {step}, before it reached the weights: {problem}")]
    #[non_exhaustive]
    Step {
        /// The step, from 1.
        step: usize,
        /// What went wrong.
        problem: String,
        /// The error that `problem` reports.
        source: Box<Error>,
    },
    /// The mesh or a device failed, a checkpoint did, or a parameter was misnamed.
    #[error(transparent)]
    Mesh(#[from] burn_shard::Error),
}

impl Error {
    pub(crate) fn file(path: &Path, problem: impl Display) -> Self {
        Self::File {
            path: path.to_owned(),
            line: None,
            problem: problem.to_string(),
            source: None,
        }
    }

    /// `problem` should include the cause's own words.
    pub(crate) fn caused(path: &Path, problem: impl Display, cause: impl Into<Cause>) -> Self {
        Self::File {
            path: path.to_owned(),
            line: None,
            problem: problem.to_string(),
            source: Some(cause.into()),
        }
    }

    pub(crate) fn is_disk_full(&self) -> bool {
        let causes = iter::successors(error::Error::source(self), |cause| cause.source());
        let mut kinds = causes.filter_map(|cause| Some(cause.downcast_ref::<io::Error>()?.kind()));
        kinds.any(|kind| {
            matches!(
                kind,
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded
            )
        })
    }
}

/// Names the file in another library's error.
pub(crate) trait InFile<T> {
    fn in_file(self, path: &Path) -> Result<T, Error>;
}

impl<T, E: Into<Cause>> InFile<T> for Result<T, E> {
    fn in_file(self, path: &Path) -> Result<T, Error> {
        self.map_err(|cause| {
            let cause = cause.into();
            Error::caused(path, cause.to_string(), cause)
        })
    }
}
