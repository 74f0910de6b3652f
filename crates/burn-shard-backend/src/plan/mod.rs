//! The planner, which makes every decision about an op and writes it down as a [`Program`]. It sees
//! shapes, dtypes and placements, and no device or element.

mod builder;
mod division;
mod embedding;
mod op;
mod signature;
#[cfg(test)]
mod tests;
mod windows;

use std::collections::HashMap;

pub(crate) use signature::{Input, Signature};

use crate::program::Program;

/// A training step has a few hundred signatures. Batches of ever new lengths must not fill memory.
const MAX_PROGRAMS: usize = 4096;

pub(crate) struct Planner {
    members: usize,
    programs: HashMap<Signature, Program>,
}

impl Planner {
    pub fn new(members: usize) -> Self {
        Self {
            members,
            programs: HashMap::new(),
        }
    }

    /// The program of an op whose rule does not refuse it.
    pub fn plan(&mut self, signature: Signature) -> &Program {
        if self.programs.len() == MAX_PROGRAMS {
            self.programs.clear();
        }
        let program = self.programs.entry(signature);
        program.or_insert_with_key(|signature| op::plan(signature, self.members))
    }
}
