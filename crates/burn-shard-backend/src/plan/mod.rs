//! The planner, which makes every decision about an op and writes it down as a [`Program`]. It sees
//! shapes, dtypes and placements, and no device or element.

mod builder;
mod division;
mod embedding;
mod home;
mod op;
mod signature;
mod spans;
#[cfg(test)]
mod tests;
mod windows;

use std::sync::Arc;

use rustc_hash::FxHashMap;
pub(crate) use signature::{Input, Signature};

use crate::{placement::Placement, program::Program};
use builder::Builder;

/// Batches of ever new lengths must not fill memory.
const MAX_PROGRAMS: usize = 4096;

pub(crate) struct Planner {
    members: usize,
    programs: FxHashMap<Signature, Arc<Program>>,
}

impl Planner {
    pub fn new(members: usize) -> Self {
        Self {
            members,
            programs: FxHashMap::default(),
        }
    }

    /// The program of an op whose rule does not refuse it.
    pub fn plan(&mut self, signature: Signature) -> Arc<Program> {
        if self.programs.len() == MAX_PROGRAMS {
            self.programs.clear();
        }
        let plan = |signature: &Signature| Arc::new(op::plan(signature, self.members));
        let program = self.programs.entry(signature).or_insert_with_key(plan);
        program.clone()
    }
}

/// The program that gives a tensor another placement.
pub(crate) fn placing(input: Input, placement: Placement, members: usize) -> Program {
    let signature = Signature::of_identity(input);
    let mut builder = Builder::new(&signature, members);
    let placed = builder.place(0, placement);
    builder.finish(vec![placed])
}
