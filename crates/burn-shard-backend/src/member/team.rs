//! All the members of a mesh, and the way to give each its work.
//!
//! On the CPU, the members' parts of a small op run in turn on one thread. If all its operands are
//! replicated it runs once, and they share the result. On GPUs, one thread queues the work of all.

use std::{
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::Instant,
};

use burn_backend::{DType, StreamId};
use burn_shard_kernels::{MemberBackend, side_by_side};
use rayon::prelude::*;

use super::Member;
use crate::{
    error::Cause,
    hosts::Hosts,
    observe::{Activity, Profile, Profiler},
};

/// Below this many elements, waking other threads takes longer than the work.
const PARALLEL_ELEMENTS: usize = 1 << 15;

pub(crate) struct Members<B: MemberBackend> {
    /// Every host's members. Another host's do no work here, and have this host's first device.
    members: Vec<Member<B>>,
    own: Range<usize>,
    hosts: Option<Arc<Hosts>>,
    /// Stream ids are per thread. One id for the mesh keeps each device's work in one queue.
    pub stream: StreamId,
    pub profiler: Option<Profiler>,
}

impl<B: MemberBackend> Members<B> {
    /// Makes the members of all hosts, given this host's devices.
    pub fn new(devices: Vec<B::Device>, hosts: Option<Arc<Hosts>>) -> Self {
        let (own, count) = match &hosts {
            Some(hosts) => (hosts.members_of(hosts.rank()), hosts.members()),
            None => (0..devices.len(), devices.len()),
        };
        let own_device = |index: usize| devices.get(index.checked_sub(own.start)?);
        let member = |index| Member {
            index,
            device: own_device(index).unwrap_or(&devices[0]).clone(),
            ledger: Arc::default(),
        };
        Self {
            members: (0..count).map(member).collect(),
            own,
            hosts,
            stream: StreamId::allocate(),
            profiler: None,
        }
    }

    /// Returns this host's members.
    pub fn own(&self) -> &[Member<B>] {
        &self.members[self.own_indices()]
    }

    pub fn own_indices(&self) -> Range<usize> {
        self.own.clone()
    }

    pub fn hosts(&self) -> Option<&Arc<Hosts>> {
        self.hosts.as_ref()
    }

    pub fn all(&self) -> &[Member<B>] {
        &self.members
    }

    pub fn count(&self) -> usize {
        self.members.len()
    }

    /// Whether all can give a product of this dtype in `f32`.
    pub fn have_wide_matmul(&self, dtype: DType) -> bool {
        let mut members = self.members.iter();
        members.all(|member| B::has_wide_matmul(&member.device, dtype))
    }

    /// Does the members' work on the mesh's stream, and catches a backend's panic.
    pub fn guard<R>(&self, work: impl FnOnce() -> R) -> Result<R, Cause> {
        catch_unwind(AssertUnwindSafe(|| self.stream.executes(work)))
            .map_err(|panic| Cause::of_panic(&*panic))
    }

    /// Waits for this host's members. The outer error is a panic, and the inner one a device's fault.
    pub fn wait(&self) -> Result<Result<(), Cause>, Cause> {
        self.guard(|| self.own().iter().try_for_each(Member::wait))
    }

    /// Starts a new profile, or ends the present one.
    pub fn set_profiling(&mut self, on: bool) {
        self.profiler = on.then(Profiler::new);
        for member in self.own() {
            member.ledger.set_profiled(on);
        }
    }

    pub fn profile(&self) -> Option<Profile> {
        let peaks = self.own().iter().map(|own| own.ledger.peak_by_role());
        let peak = peaks.max_by_key(|peak| peak.total())?;
        Some(self.profiler.as_ref()?.profile(peak))
    }

    /// Does some of the engine's work, and counts its time if there is a profile.
    pub fn timed<R>(&self, activity: Activity, work: impl FnOnce() -> R) -> R {
        let Some(profiler) = &self.profiler else {
            return work();
        };
        let _span = activity.enter();
        let start = Instant::now();
        let result = work();
        // A GPU has only queued the work.
        if !B::SYNCHRONOUS
            && let Ok(Err(fault)) = self.wait()
        {
            log::error!("a device failed while it was profiled: {fault}");
        }
        profiler.add(activity, start.elapsed());
        result
    }

    /// Returns whether work of this size that all members would repeat is better done once.
    pub fn share_work_of(&self, elements: usize) -> bool {
        B::SYNCHRONOUS && elements < PARALLEL_ELEMENTS
    }

    /// Has each member of this host do the work, and gives the default for the others. `elements` is
    /// the size of the largest tensor involved.
    pub fn each<R: Default + Send>(
        &self,
        elements: usize,
        work: impl Fn(&Member<B>) -> R + Sync,
    ) -> Vec<R> {
        self.each_with(vec![(); self.count()], elements, |member, ()| work(member))
    }

    /// Like [`Members::each`], but moves one of the values in `own` to each member.
    pub fn each_with<T: Send, R: Default + Send>(
        &self,
        own: Vec<T>,
        elements: usize,
        work: impl Fn(&Member<B>, T) -> R + Sync,
    ) -> Vec<R> {
        let work = |(member, own): (&Member<B>, T)| match self.own.contains(&member.index) {
            true => work(member, own),
            false => R::default(),
        };
        if B::SYNCHRONOUS && self.own.len() > 1 && elements >= PARALLEL_ELEMENTS {
            let work = |job| side_by_side(|| work(job));
            self.members.par_iter().zip(own).map(work).collect()
        } else {
            self.members.iter().zip(own).map(work).collect()
        }
    }
}
