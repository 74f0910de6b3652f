//! Collectives: all that moves between members.

mod devices;
mod memory;
mod route;

use std::sync::Arc;

use burn_shard_kernels::MemberBackend;
pub(crate) use devices::SMALL_BYTES;

use crate::{
    error::Cause,
    member::{Member, Shard},
    members::Members,
    program::{Collective, Layout, Value},
};

/// A collective on one value.
pub(crate) struct Request<B: MemberBackend> {
    pub collective: Collective,
    pub input: Value,
    /// What each member has of the input.
    pub shards: Vec<Option<Shard<B>>>,
    /// What each member is to have.
    pub output: Layout,
}

impl<B: MemberBackend> Request<B> {
    /// The same request, on copies of its shards.
    fn with_shards(&self, shards: Vec<Option<Shard<B>>>) -> Self {
        Self {
            collective: self.collective,
            input: self.input.clone(),
            shards,
            output: self.output.clone(),
        }
    }
}

/// Carries out collectives. It starts them, and each member later finishes its own part.
pub(crate) trait Communicator<B: MemberBackend>: Send {
    /// Whether transfers travel while the members compute, so that it pays to start them early.
    fn overlaps(&self) -> bool;

    /// Starts collectives that do not depend on each other, as one call.
    fn start(
        &self,
        requests: Vec<Request<B>>,
        members: &Members<B>,
    ) -> Vec<Result<Transfer<B>, Cause>>;
}

pub(crate) fn communicator<B: MemberBackend>(members: &Members<B>) -> Box<dyn Communicator<B>> {
    if B::SYNCHRONOUS {
        Box::new(memory::InMemory)
    } else {
        Box::new(devices::BetweenDevices::new(members))
    }
}

/// A value on its way to the members.
#[derive(Clone)]
pub(crate) struct Transfer<B: MemberBackend>(Arc<Finish<B>>);

type Finish<B> = dyn Fn(&Member<B>) -> Option<Shard<B>> + Send + Sync;

impl<B: MemberBackend> Transfer<B> {
    pub fn new(finish: impl Fn(&Member<B>) -> Option<Shard<B>> + Send + Sync + 'static) -> Self {
        Self(Arc::new(finish))
    }

    /// The member's region, if it gets one. Its later work waits for that.
    pub fn finish(&self, member: &Member<B>) -> Option<Shard<B>> {
        self.0(member)
    }
}
