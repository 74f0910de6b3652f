use std::{
    fmt, io,
    ops::{Deref, RangeBounds},
    path::PathBuf,
    sync::Arc,
};

use burn::tensor::ExecutionError;

use crate::Mismatches;

/// What can go wrong.
///
/// ```
/// # use burn::{nn::LinearConfig, prelude::*};
/// # let mesh = burn_shard::Mesh::cpu(3)?;
/// # let device = mesh.device().autodiff();
/// # let mut model = mesh.shard(LinearConfig::new(8, 5).init(&device))?;
/// use burn_shard::{Error, NamedParams};
///
/// match model.read_param("wieght") {
///     Err(Error::NoMatch { nearest, .. }) => assert_eq!(nearest[0], "weight"),
///     other => panic!("{other:?}"),
/// }
/// # Ok::<(), burn_shard::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The devices cannot form a mesh.
    #[error("cannot make a mesh: {0}")]
    Members(String),
    /// An op failed, or a device did. After a failed op the mesh is still usable.
    #[error("{0}")]
    Execution(String),
    /// An argument makes no sense.
    #[error("{0}")]
    InvalidArgument(String),
    /// A parameter cannot be used as it is.
    #[error("parameter `{name}`: {problem}")]
    #[non_exhaustive]
    Param {
        /// Its path in the module.
        name: String,
        /// What is wrong with it.
        problem: String,
    },
    /// Two fields may be one weight or two: they are clones of one `Param`, but have come to differ.
    #[error(
        "`{first}` and `{second}` share a `ParamId`, but differ in {difference}: if one is a copy \
         that is to go its own way, call `untie` with its group; if they are one weight, call \
         `tie({first:?}, {second:?})`"
    )]
    #[non_exhaustive]
    SharedId {
        /// The path of the earlier field.
        first: String,
        /// The path of the later one.
        second: String,
        /// What differs, in words.
        difference: &'static str,
    },
    /// One submodule is a clone of another, and may be meant as a copy or as the same layer.
    #[error(
        "`{second}` is a clone of `{first}`: if it is a copy that is to go its own way, such as a \
         target network, call `untie` with its group; if they are to share their weights, call \
         `tie({first:?}, {second:?})`"
    )]
    #[non_exhaustive]
    ClonedModule {
        /// The path of the earlier one.
        first: String,
        /// The path of the later one.
        second: String,
    },
    /// A name or a pattern matches no parameter.
    #[error("no parameter matches `{pattern}`; the nearest names are `{}`", nearest.join("`, `"))]
    #[non_exhaustive]
    NoMatch {
        /// What was asked for.
        pattern: String,
        /// The names that are most like it.
        nearest: Vec<String>,
    },
    /// The operating system refused to read or write a checkpoint or a file of weights.
    #[error("{}: {}", path.display(), **source)]
    #[non_exhaustive]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// What the system said. Its `kind` tells a full disk from a missing file.
        source: SharedIoError,
    },
    /// A checkpoint or a file of weights is not what it should be. The message names the file.
    #[error("{0}")]
    Checkpoint(String),
    /// A checkpoint or a file of weights has other parameters than the module.
    #[error("what was saved does not fit the module; {0}")]
    Mismatch(Mismatches),
    /// A gradient holds a NaN or an infinity, or is so large that its norm overflows.
    #[error("the gradient of `{name}` is not finite")]
    #[non_exhaustive]
    NonFiniteGradient {
        /// The first such parameter.
        name: String,
    },
    /// A step would leave a NaN or an infinity in a weight or in running statistics.
    #[error("`{name}` would not be finite after this step")]
    #[non_exhaustive]
    NonFiniteUpdate {
        /// The first such parameter.
        name: String,
    },
    /// The loss that came with the gradients is a NaN or an infinity.
    #[error("the loss is not finite ({loss})")]
    #[non_exhaustive]
    NonFiniteLoss {
        /// Its value.
        loss: f64,
    },
}

/// An [`io::Error`] that can be cloned. Two are equal if their kinds are.
///
/// ```
/// use burn_shard::{Checkpoint, Error};
///
/// match Checkpoint::open("/no/such/folder") {
///     Err(Error::Io { source, .. }) => assert_eq!(source.kind(), std::io::ErrorKind::NotFound),
///     other => panic!("{other:?}"),
/// }
/// ```
#[derive(Clone, Debug)]
pub struct SharedIoError(Arc<io::Error>);

impl Deref for SharedIoError {
    type Target = io::Error;

    fn deref(&self) -> &io::Error {
        &self.0
    }
}

impl PartialEq for SharedIoError {
    fn eq(&self, other: &Self) -> bool {
        self.kind() == other.kind()
    }
}

impl Error {
    pub(crate) fn io(path: impl Into<PathBuf>, source: io::Error) -> Self {
        Self::Io {
            path: path.into(),
            source: SharedIoError(Arc::new(source)),
        }
    }

    pub(crate) fn invalid(problem: impl Into<String>) -> Self {
        Self::InvalidArgument(problem.into())
    }

    pub(crate) fn param(name: impl Into<String>, problem: impl fmt::Display) -> Self {
        Self::Param {
            name: name.into(),
            problem: problem.to_string(),
        }
    }
}

pub(crate) fn require(what: &str, value: f64, range: impl RangeBounds<f64>) -> Result<(), Error> {
    if !range.contains(&value) {
        return Err(Error::invalid(format!("{what} cannot be {value}")));
    }
    Ok(())
}

impl From<burn_shard_format::Error> for Error {
    fn from(error: burn_shard_format::Error) -> Self {
        match error {
            burn_shard_format::Error::Io { path, cause, .. } => Self::io(path, cause),
            other => Self::Checkpoint(other.to_string()),
        }
    }
}

impl From<burn_shard_backend::Error> for Error {
    fn from(error: burn_shard_backend::Error) -> Self {
        Self::Execution(error.to_string())
    }
}

impl From<ExecutionError> for Error {
    fn from(error: ExecutionError) -> Self {
        Self::Execution(error.reason().to_owned())
    }
}

/// An error together with the module that the failed call took, unchanged.
///
/// ```
/// # use burn::{nn::LinearConfig, prelude::*};
/// # let mesh = burn_shard::Mesh::cpu(3)?;
/// # let device = mesh.device().autodiff();
/// # let mut model = mesh.shard(LinearConfig::new(8, 5).init(&device))?;
/// use burn_shard::{AdamWConfig, Error, Gradients};
///
/// let grads = Gradients::of(&model, (model.weight.val().sum() * f32::NAN).backward());
/// model = match AdamWConfig::new().init().step(1e-3, model, grads) {
///     Ok(model) => model,
///     // Skip the batch.
///     Err(rejected) if matches!(rejected.error(), Error::NonFiniteGradient { .. }) => rejected.into_module(),
///     Err(rejected) => return Err(rejected.into()),
/// };
/// # Ok::<(), burn_shard::Error>(())
/// ```
#[derive(thiserror::Error)]
#[error("{error}")]
pub struct Rejected<M> {
    module: Box<M>,
    error: Box<Error>,
}

impl<M> Rejected<M> {
    pub(crate) fn unless(result: Result<(), Error>, module: M) -> Result<M, Self> {
        match result {
            Ok(()) => Ok(module),
            Err(error) => Err(Self {
                module: Box::new(module),
                error: Box::new(error),
            }),
        }
    }

    /// Why the call failed.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The module, as it was before the call. After a step, its running statistics are those from before
    /// the passes of that step.
    pub fn into_module(self) -> M {
        *self.module
    }
}

impl<M> From<Rejected<M>> for Error {
    fn from(rejected: Rejected<M>) -> Self {
        *rejected.error
    }
}

impl<M> fmt::Debug for Rejected<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Rejected").field(&self.error).finish()
    }
}
