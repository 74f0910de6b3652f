//! A program, with what its instructions need beyond their inputs.

use std::sync::Arc;

use burn_ir::OperationIr;

use crate::{
    error::{Cause, Description, Error},
    program::{Program, Value},
};

pub(crate) struct Job {
    pub program: Arc<Program>,
    pub origin: Origin,
}

#[allow(clippy::large_enum_variant, reason = "nearly every job is an op")]
pub(crate) enum Origin {
    Op {
        name: &'static str,
        ir: OperationIr,
        /// The key of its random numbers, if it draws any. Keys are taken in the order of the ops.
        key: Option<u64>,
    },
    /// A change of a tensor's placement.
    Place,
}

impl Job {
    pub(super) fn op(&self) -> &OperationIr {
        match &self.origin {
            Origin::Op { ir, .. } => ir,
            Origin::Place => unreachable!("a placement only moves elements"),
        }
    }

    pub(super) fn error(&self, cause: Cause) -> Arc<Error> {
        let Program {
            values, outputs, ..
        } = &*self.program;
        let describe = |value: &Value| Description {
            shape: value.shape.clone(),
            placement: value.placement().clone(),
        };
        Arc::new(match &self.origin {
            Origin::Op { name, ir, .. } => Error::Op {
                name,
                operands: values[..ir.inputs().count()].iter().map(describe).collect(),
                cause,
            },
            Origin::Place => Error::Place {
                tensor: Box::new(describe(&values[0])),
                placement: values[outputs[0]].placement().clone(),
                cause,
            },
        })
    }
}
