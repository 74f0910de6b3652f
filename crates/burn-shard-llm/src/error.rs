use std::{
    error,
    fmt::Display,
    io::{self, ErrorKind},
    iter,
    path::{Path, PathBuf},
};

use crate::Setting;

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
        /// The error that `problem` reports.
        source: Cause,
    },
    /// A setting has a value that cannot be used, or asks for a device or for memory that is not there.
    #[error("{problem}")]
    #[non_exhaustive]
    Setting {
        /// The setting.
        setting: Setting,
        /// What is wrong, and any advice.
        problem: String,
        /// The error that `problem` reports.
        source: Option<Cause>,
    },
    /// Two settings exclude each other.
    #[error("give {0} or {1}, not both")]
    Conflict(Setting, Setting),
    /// A setting would do nothing, which is more likely a mistake than not.
    #[error("{setting} does nothing without {needs}")]
    #[non_exhaustive]
    Unused {
        /// The setting.
        setting: Setting,
        /// What would give it an effect.
        needs: String,
    },
    /// A text is not in the form that its type is written in.
    #[error("`{text}` {problem}")]
    #[non_exhaustive]
    Parse {
        /// The text.
        text: String,
        /// What it should have been.
        problem: &'static str,
    },
    /// A model, a family or an objective does not suit the call that got it.
    #[error("{0}")]
    Invalid(String),
    /// A loss, a logit or an adapter's weight is a NaN or an infinity.
    #[error("{0}")]
    NonFinite(String),
    /// A checkpoint belongs to a run whose identity has a later version than this release reads.
    #[error("{}: is from a newer release of burn-shard, whose runs have version {version}", path.display())]
    #[non_exhaustive]
    NewerRun {
        /// The checkpoint.
        path: PathBuf,
        /// The version of its run's identity.
        version: u64,
    },
    /// A step could not be taken. The weights are as they were before it.
    #[error("stopped at step {step}, before it reached the weights: {source}")]
    #[non_exhaustive]
    Step {
        /// The step, from 1.
        step: usize,
        /// What went wrong.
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
        Self::file(path, problem).with_source(cause)
    }

    /// Gives a file's or a setting's error the error that it reports.
    pub(crate) fn with_source(mut self, cause: impl Into<Cause>) -> Self {
        if let Self::File { source, .. } | Self::Setting { source, .. } = &mut self {
            *source = Some(cause.into());
        }
        self
    }

    pub(crate) fn parse(text: &str, problem: &'static str) -> Self {
        Self::Parse {
            text: text.to_owned(),
            problem,
        }
    }

    pub(crate) fn is_disk_full(&self) -> bool {
        let causes = iter::successors(error::Error::source(self), |cause| cause.source());
        let mut kinds = causes.filter_map(|cause| Some(cause.downcast_ref::<io::Error>()?.kind()));
        kinds.any(|kind| matches!(kind, ErrorKind::StorageFull | ErrorKind::QuotaExceeded))
    }
}

impl Setting {
    /// Returns the error for a value of this setting that cannot be used.
    pub(crate) fn refuse(self, problem: impl Into<String>) -> Error {
        Error::Setting {
            setting: self,
            problem: problem.into(),
            source: None,
        }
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
