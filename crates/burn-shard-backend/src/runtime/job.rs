//! A program, with what its instructions need beyond their inputs.

use std::sync::Arc;

use burn_ir::OperationIr;
use burn_shard_kernels::{Kernel, Rule};

use crate::{
    error::{Cause, Description, Error},
    observe::Role,
    program::{Program, Value},
};

pub(crate) struct Job {
    pub program: Arc<Program>,
    pub origin: Origin,
    /// The greatest role of its inputs.
    role: Role,
}

#[allow(clippy::large_enum_variant, reason = "nearly every job is an op")]
pub(crate) enum Origin {
    Op {
        name: &'static str,
        ir: OperationIr,
        /// The op as a kernel, if it is one. It is decoded once, for all members and instructions.
        kernel: Option<Kernel>,
        /// The key of its random numbers, if it draws any. Keys are taken in the order of the ops.
        key: Option<u64>,
    },
    /// A change of a tensor's placement.
    Place,
}

impl Job {
    pub fn new(program: Arc<Program>, origin: Origin, role: Role) -> Arc<Self> {
        Arc::new(Self {
            program,
            origin,
            role,
        })
    }

    pub(super) fn name(&self) -> &'static str {
        match self.origin {
            Origin::Op { name, .. } => name,
            Origin::Place => "Place",
        }
    }

    pub(super) fn kernel(&self) -> Option<&Kernel> {
        match &self.origin {
            Origin::Op { kernel, .. } => kernel.as_ref(),
            Origin::Place => None,
        }
    }

    /// The role of one of the program's outputs, by its place among them.
    pub fn role_of(&self, output: usize) -> Role {
        let value = &self.program.values[self.program.outputs[output]];
        match self.kernel() {
            Some(kernel) if kernel.returns_weight() && output == 0 => Role::Weights,
            Some(kernel) if kernel.rule() == Rule::Update => Role::OptimizerState,
            _ => Role::of_result(self.role, value.placement()),
        }
    }

    pub(super) fn op(&self) -> &OperationIr {
        match &self.origin {
            Origin::Op { ir, .. } => ir,
            Origin::Place => unreachable!("a placement only moves elements"),
        }
    }

    pub(super) fn error(&self, cause: Cause) -> Arc<Error> {
        let values = &self.program.values;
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
                placement: values[self.program.outputs[0]].placement().clone(),
                cause,
            },
        })
    }
}
