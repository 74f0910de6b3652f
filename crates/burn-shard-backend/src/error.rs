//! Why a tensor has no value, or a request was refused.

use std::{any::Any, fmt, io, path::Path, sync::Arc};

use burn_backend::{ExecutionError, Shape};
use burn_ir::TensorId;
use burn_shard_kernels::Fault;
use bytesize::ByteSize;

use crate::layout::Placement;

/// What went wrong on a mesh. An op's error passes to whatever is computed from its outputs.
#[derive(Clone, Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum Error {
    #[error("{name} of ({}) failed: {cause}", listed(operands))]
    Op {
        name: &'static str,
        operands: Vec<Description>,
        cause: Cause,
    },
    #[error("cannot make {tensor} {placement}: {cause}")]
    Place {
        tensor: Box<Description>,
        placement: Placement,
        cause: Cause,
    },
    #[error("the weights cannot be updated: {0}")]
    Update(Cause),
    #[error("reading {tensor} failed: {cause}")]
    Read {
        tensor: Box<Description>,
        cause: Cause,
    },
    #[error(
        "Burn cannot read {bytes} bytes from a mesh at once: use `burn_shard::download` for a \
         tensor, and `move_to` or `Checkpoints` for a module"
    )]
    TooLargeToRead { bytes: usize },
    #[error("{0} must be set before the mesh has any tensor")]
    HasTensors(&'static str),
    #[error("{0} is not on this mesh")]
    Missing(TensorId),
    #[error(
        "an op mixes two meshes: its input of shape {:?} is not on the mesh of the others, so move it \
         with `to_device`",
        .0.as_slice()
    )]
    Foreign(Shape),
    #[error("{host} runs another build than rank 0: give every host a copy of one program")]
    OtherBuild { host: String },
    #[error("{host} has {devices}, but rank 0 has {on_rank_0}: all hosts need devices of one kind")]
    OtherDevices {
        host: String,
        devices: String,
        on_rank_0: String,
    },
    /// Work that was queued on a device fails late, when no op can be named.
    #[error(transparent)]
    Device(Cause),
}

/// The reason for an [`Error`].
#[derive(Clone, Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum Cause {
    #[error("{0}")]
    Refused(&'static str),
    #[error("it would have to gather and run whole, and the mesh is strict")]
    Strict,
    #[error("the id {id} is outside the table of {rows} rows")]
    IdOutsideTable { id: i64, rows: usize },
    #[error("only a new tensor is deferred")]
    NotNew,
    #[error("the slices must be {members} and cover the dimension")]
    SlicesDoNotFit { members: usize },
    #[error("it has no elements")]
    NoElements,
    #[error("member {member} {fault}")]
    Member { member: usize, fault: Fault },
    #[error("on {host}: {message}")]
    Host { host: String, message: String },
    #[error("{reason}, in {action} the spill file in {}", folder.display())]
    Spill {
        action: &'static str,
        folder: Arc<Path>,
        reason: Arc<io::Error>,
    },
    #[error(
        "it needs a memory limit of at least {needed} bytes ({}), but the limit is {limit}{}",
        ByteSize(*needed),
        if *offloads { "" } else { ", and nothing is offloaded" }
    )]
    OverLimit {
        needed: u64,
        limit: u64,
        offloads: bool,
    },
    #[error("{}", .0.reason())]
    Backend(Box<ExecutionError>),
    /// Burn's backends panic at a bad argument.
    #[error("{0}")]
    Panic(String),
}

impl Cause {
    /// Returns the cause for what `catch_unwind` has caught.
    pub fn of_panic(panic: &(dyn Any + Send)) -> Self {
        let message = match panic.downcast_ref::<String>() {
            Some(message) => Some(message.as_str()),
            None => panic.downcast_ref::<&str>().copied(),
        };
        Self::Panic(message.unwrap_or("a panic without a message").to_owned())
    }
}

impl From<Error> for ExecutionError {
    fn from(error: Error) -> Self {
        match error {
            Error::Device(Cause::Backend(error)) => *error,
            error => Self::with_context(error.to_string()),
        }
    }
}

/// A tensor, as an error names it.
#[derive(Clone, Debug)]
pub struct Description {
    /// The shape of the whole.
    pub shape: Shape,
    /// Where it was.
    pub placement: Placement,
}

impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {}", self.shape.as_slice(), self.placement)
    }
}

fn listed(operands: &[Description]) -> String {
    let operands: Vec<_> = operands.iter().map(Description::to_string).collect();
    operands.join("; ")
}
