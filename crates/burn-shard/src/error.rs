use std::fmt;

use burn::tensor::ExecutionError;

/// What can go wrong on a mesh or in an optimizer step.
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
    /// A gradient holds a NaN or an infinity, or is so large that its norm overflows.
    #[error("the gradient of `{name}` is not finite")]
    #[non_exhaustive]
    NonFiniteGradient {
        /// The first such parameter.
        name: String,
    },
}

impl Error {
    pub(crate) fn param(name: impl Into<String>, problem: impl fmt::Display) -> Self {
        Self::Param {
            name: name.into(),
            problem: problem.to_string(),
        }
    }
}

impl From<ExecutionError> for Error {
    fn from(error: ExecutionError) -> Self {
        Self::Execution(error.reason().to_owned())
    }
}

/// An error together with the module that the failed call took, unchanged.
pub struct Rejected<M> {
    module: Box<M>,
    error: Error,
}

impl<M> Rejected<M> {
    pub(crate) fn new(module: M, error: Error) -> Self {
        let module = Box::new(module);
        Self { module, error }
    }

    /// Why the call failed.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The module, as it was before the call.
    pub fn into_module(self) -> M {
        *self.module
    }
}

impl<M> From<Rejected<M>> for Error {
    fn from(rejected: Rejected<M>) -> Self {
        rejected.error
    }
}

impl<M> fmt::Debug for Rejected<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Rejected").field(&self.error).finish()
    }
}

impl<M> fmt::Display for Rejected<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<M> std::error::Error for Rejected<M> {}
