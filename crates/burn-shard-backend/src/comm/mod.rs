//! Collectives: all that moves between members.

mod between_hosts;
mod devices;
mod fused_call;
mod memory;
mod parcel;
mod route;

use std::sync::Arc;

use burn_shard_kernels::{MemberBackend, Peers};
pub(crate) use fused_call::SMALL_BYTES;

use crate::{
    error::{Cause, Error},
    member::{Member, Members, Shard},
    program::{Collective, Layout, Value},
};
use route::Route;

/// A collective on one value.
pub(crate) struct Request<B: MemberBackend> {
    /// Its place among all the mesh's requests, which is the same on every host.
    pub number: u64,
    pub collective: Collective,
    pub input: Value,
    /// What each member has of the input.
    pub shards: Vec<Option<Shard<B>>>,
    /// What each member is to have.
    pub output: Layout,
}

impl<B: MemberBackend> Request<B> {
    /// Returns a copy of the request with other shards.
    fn with_shards(&self, shards: Vec<Option<Shard<B>>>) -> Self {
        Self {
            number: self.number,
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
    fn overlaps(&self) -> bool {
        true
    }

    /// Starts collectives that do not depend on each other, as one call.
    fn start(&self, requests: Vec<Request<B>>, members: &Members<B>) -> Started<B>;

    /// Tells whoever would wait for a collective that its input has failed. The request has no shards.
    fn abandon(&self, _request: &Request<B>, _error: &Error) {}

    /// Lets go of what has come for the requests before this one, which have all ended.
    fn forget_before(&self, _number: u64) {}
}

pub(crate) fn communicator<B: MemberBackend>(members: &Members<B>) -> Box<dyn Communicator<B>> {
    let devices: Vec<_> = members.own().iter().map(|m| m.device.clone()).collect();
    let hosts = members.hosts().filter(|hosts| hosts.count() > 1);
    let peers = hosts.map(|hosts| &**hosts as &dyn Peers);
    let connect = || B::collectives(&devices, peers);
    let collectives = match members.count() {
        1 => None,
        _ => members.stream.executes(connect),
    };
    match (hosts.cloned(), collectives) {
        (Some(hosts), Some(collectives)) => Box::new(devices::OnHosts::new(collectives, hosts)),
        (Some(hosts), None) => Box::new(between_hosts::BetweenHosts::new(hosts)),
        (None, _) if B::SYNCHRONOUS => Box::new(memory::InMemory),
        (None, collectives) => Box::new(devices::BetweenDevices(collectives)),
    }
}

/// For each collective of a call, its arrival or why it could not start.
pub(crate) type Started<B> = Vec<Result<Arrival<B>, Cause>>;

/// Waits until a collective's parts have come to this host.
pub(crate) type Arrival<B> = Box<dyn FnOnce(&Members<B>) -> Result<Transfer<B>, Cause> + Send>;

/// A value on its way to the members.
#[derive(Clone)]
pub(crate) struct Transfer<B: MemberBackend>(Arc<Arrive<B>>);

type Arrive<B> = dyn Fn(&Member<B>) -> Option<Arrived<B>> + Send + Sync;

/// A member's region of a value.
pub(crate) enum Arrived<B: MemberBackend> {
    Whole(Shard<B>),
    /// Slices to join along a dimension. They may view other members' memory, and may only be read.
    Slices(Vec<Shard<B>>, usize),
}

impl<B: MemberBackend> Arrived<B> {
    pub fn join(self, member: &Member<B>) -> Shard<B> {
        match self {
            Self::Whole(shard) => shard,
            Self::Slices(slices, dim) => member.join(slices, dim),
        }
    }
}

impl<B: MemberBackend> Transfer<B> {
    pub fn new(finish: impl Fn(&Member<B>) -> Option<Shard<B>> + Send + Sync + 'static) -> Self {
        Self(Arc::new(move |member| finish(member).map(Arrived::Whole)))
    }

    /// Makes a transfer from a function that returns each member's route.
    fn routed(
        route: impl Fn(&Member<B>) -> Option<Route<Shard<B>>> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(move |member| Some(route(member)?.arrive(member))))
    }

    /// Returns an arrival that waits for no other host.
    fn at_hand(self) -> Arrival<B> {
        Box::new(|_| Ok(self))
    }

    /// The member's region, if it gets one. Its later work waits for that.
    pub fn finish(&self, member: &Member<B>) -> Option<Shard<B>> {
        Some(self.arrive(member)?.join(member))
    }

    /// Like [`Transfer::finish`], but leaves the last join to the caller.
    pub fn arrive(&self, member: &Member<B>) -> Option<Arrived<B>> {
        self.0(member)
    }
}
