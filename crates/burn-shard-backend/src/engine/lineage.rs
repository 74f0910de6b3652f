//! Hybrid sharding: each host keeps a *mirror* of a weight that it has gathered, in slices among its own
//! members, and gathers from that for as long as the weight lives.
//!
//! Tensors never change, and an update makes a new one, so a mirror cannot be stale.
//! What an op gathers is seldom the weight itself, but a cast or a view of it that was made for this use.
//! Those remember the weight, and their views are repeated on its mirror.

use std::sync::Arc;

use burn_backend::DType;
use burn_ir::{BaseOperationIr, OperationIr};
use burn_shard_kernels::MemberBackend;
use parking_lot::Mutex;

use super::{Engine, Planned, command::Command};
use crate::{
    error::Error,
    observe::Role,
    plan,
    program::{Program, Value},
    rules::Rule,
    runtime::{Job, Origin, Promise},
    wide,
};

/// A loop that reshapes a tensor must not grow its lineage for ever.
const MAX_VIEWS: usize = 8;

/// How a stored tensor follows from a weight: by a cast and by views, whose order makes no difference.
#[derive(Clone)]
pub(super) struct Lineage<B: MemberBackend> {
    weight: Arc<Weight<B>>,
    dtype: DType,
    /// Each op with its name and its program.
    views: Vec<(&'static str, OperationIr, Arc<Program>)>,
}

struct Weight<B: MemberBackend> {
    value: Value,
    content: Promise<B>,
    mirrors: Mutex<Vec<(DType, Promise<B>)>>,
}

impl<B: MemberBackend> Lineage<B> {
    /// Returns the lineage of a tensor that is no view or cast of another, if it can have a mirror.
    pub fn of_own(value: &Value, content: &Promise<B>) -> Option<Self> {
        plan::mirrored(value).then(|| Self {
            weight: Arc::new(Weight {
                value: value.clone(),
                content: content.clone(),
                mirrors: Mutex::default(),
            }),
            dtype: value.dtype,
            views: Vec::new(),
        })
    }

    /// Returns the lineage of an op's result, if the op is a view or a cast of this tensor.
    pub fn after(
        &self,
        name: &'static str,
        rule: Rule,
        op: &OperationIr,
        program: &Arc<Program>,
    ) -> Option<Self> {
        if !plan::keeps_slices(program) || self.views.len() == MAX_VIEWS {
            return None;
        }
        let mut next = self.clone();
        match (op, rule) {
            (_, Rule::Permute | Rule::Reshape) => {
                next.views.push((name, op.clone(), program.clone()));
            }
            (OperationIr::BaseFloat(BaseOperationIr::Cast(cast)), _)
                if wide::is_wider(self.dtype, cast.out.dtype) =>
            {
                next.dtype = cast.out.dtype;
            }
            _ => return None,
        }
        Some(next)
    }
}

impl<B: MemberBackend> Engine<B> {
    /// Turns mirrors on. Tensors that exist would have none, so there must be none.
    pub fn set_hybrid(&mut self) -> Result<(), Error> {
        if !self.is_idle() {
            return Err(Error::HasTensors("hybrid sharding"));
        }
        self.announce(|| Command::SetHybrid);
        if let Some(hosts) = self.runtime.members.hosts().filter(|h| h.count() > 1) {
            let members = (0..hosts.count()).map(|rank| hosts.members_of(rank).len());
            self.planner.mirror_on(members.collect());
        }
        Ok(())
    }

    /// A mirror that has failed, as for want of memory, would fail every later use of its weight. So all
    /// go once a failure has been read.
    pub fn forget_mirrors(&mut self) {
        self.announce(|| Command::ForgetMirrors);
        let tensors = self.tensors.values().flatten();
        for lineage in tensors.filter_map(|tensor| tensor.lineage.as_ref()) {
            lineage.weight.mirrors.lock().clear();
        }
    }

    /// Returns the tensor's mirror, for a program that gathers from it.
    pub(super) fn mirror_of(&mut self, tensor: &Planned<B>) -> Promise<B> {
        let lineage = tensor.lineage.as_ref().expect("it can have a mirror");
        let mut mirror = self.mirror_in(&lineage.weight, lineage.dtype);
        for (name, op, program) in &lineage.views {
            let origin = Origin::Op {
                name,
                ir: op.clone(),
                kernel: None,
                key: None,
            };
            let view = self.planner.view_of_mirror(program, lineage.dtype);
            mirror = self.run_on(mirror, view, origin);
        }
        mirror
    }

    fn mirror_in(&mut self, weight: &Weight<B>, dtype: DType) -> Promise<B> {
        let mut mirrors = weight.mirrors.lock();
        if let Some((_, mirror)) = mirrors.iter().find(|(own, _)| *own == dtype) {
            return mirror.clone();
        }
        let program = self.planner.mirroring(&weight.value, dtype);
        let mirror = self.run_on(weight.content.clone(), program, Origin::Place);
        mirrors.push((dtype, mirror.clone()));
        mirror
    }

    fn run_on(&mut self, input: Promise<B>, program: Program, origin: Origin) -> Promise<B> {
        let job = Job::new(Arc::new(program), origin, Role::Weights);
        self.runtime.submit(job, vec![input]).remove(0)
    }
}
