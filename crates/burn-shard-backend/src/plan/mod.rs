//! The planner, which makes every decision about an op and writes it down as a [`Program`]. It sees
//! shapes, dtypes and placements, and no device or element.
//!
//! Programs are cached by [`Signature`], so a training loop plans each kind of op once.

mod builder;
mod division;
mod embedding;
mod home;
mod hybrid;
mod op;
mod signature;
mod spans;
#[cfg(test)]
mod tests;
mod windows;

use std::sync::Arc;

pub(crate) use hybrid::{keeps_slices, mirrored};
use rustc_hash::FxHashMap;
pub(crate) use signature::{Input, OpKind, Output, Signature};

use crate::{
    layout::Placement,
    program::Program,
    rules::{BoundRule, Rule},
};
use builder::Builder;

/// Batches of ever new lengths must not fill memory.
const MAX_PROGRAMS: usize = 4096;

pub(crate) struct Planner {
    members: usize,
    programs: FxHashMap<Signature, Arc<Program>>,
    /// Under hybrid sharding, the number of each host's members.
    hosts: Option<Arc<[usize]>>,
}

impl Planner {
    pub fn new(members: usize) -> Self {
        Self {
            members,
            programs: FxHashMap::default(),
            hosts: None,
        }
    }

    /// The program of an op whose rule does not refuse it.
    pub fn plan(&mut self, signature: Signature) -> Arc<Program> {
        if let Some(program) = self.programs.get(&signature) {
            return program.clone();
        }
        if self.programs.len() == MAX_PROGRAMS {
            self.programs.clear();
        }
        let mut program = op::plan(&signature, self.members);
        if self.has_mirrors() {
            self.gather_from_mirrors(&mut program, signature.inputs.len());
        }
        let program = Arc::new(program);
        self.programs.insert(signature, program.clone());
        program
    }
}

/// The program that gives a tensor another placement.
pub(crate) fn placing(input: Input, placement: Placement, members: usize) -> Program {
    let signature = Signature {
        call: BoundRule::new("Identity", Rule::Pointwise),
        kind: OpKind::Other,
        inputs: vec![input],
        outputs: Vec::new(),
    };
    let mut builder = Builder::new(&signature, members);
    let placed = builder.place(0, placement);
    builder.finish(vec![placed])
}
