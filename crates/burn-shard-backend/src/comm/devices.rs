//! The communicators of members with a device each. Their transfers travel beside the devices' kernels.

use std::{cell::Cell, sync::Arc};

use burn_shard_kernels::{Collectives, MemberBackend, Peers};

use super::{
    Communicator, Request, Started, Transfer, between_hosts::BetweenHosts, fused_call::FusedCall,
    route::start_copies,
};
use crate::{error::Error, hosts::Hosts, member::Members};

/// The devices of one process, with their collectives if they have any. Without those, parts are copied
/// between pairs of members.
pub(super) struct BetweenDevices<B: MemberBackend>(pub Option<Box<dyn Collectives<B>>>);

impl<B: MemberBackend> Communicator<B> for BetweenDevices<B> {
    fn start(&self, requests: Vec<Request<B>>, members: &Members<B>) -> Started<B> {
        let mut transfers = vec![None; requests.len()];
        for call in FusedCall::all(&requests) {
            if let Some(collectives) = self.0.as_deref()
                && let Some(begin) = call.prepare(collectives, members)
            {
                call.fill(&mut transfers, begin());
            }
        }
        // If a device has no memory, the copies find out which.
        let arrival = |(request, transfer): (_, Option<_>)| {
            let transfer = transfer.map_or_else(|| start_copies(request, &[], members), Ok);
            transfer.map(Transfer::at_hand)
        };
        requests.iter().zip(transfers).map(arrival).collect()
    }
}

/// The devices of several processes, which have collectives in common.
///
/// A device waits for ever in a collective that another does not join. So the hosts first agree that all
/// are ready. If one is not, the call goes through their memory, which also carries the failure.
pub(super) struct OnHosts<B: MemberBackend> {
    collectives: Box<dyn Collectives<B>>,
    hosts: Arc<Hosts>,
    through_memory: BetweenHosts,
    /// Whether the next call lacks a request on this host.
    has_abandoned: Cell<bool>,
}

impl<B: MemberBackend> OnHosts<B> {
    pub fn new(collectives: Box<dyn Collectives<B>>, hosts: Arc<Hosts>) -> Self {
        Self {
            collectives,
            through_memory: BetweenHosts::new(hosts.clone()),
            hosts,
            has_abandoned: Cell::default(),
        }
    }

    /// `None` on every host, or on none.
    fn begin(&self, requests: &[Request<B>], members: &Members<B>) -> Option<Vec<Transfer<B>>> {
        let calls = FusedCall::all(requests);
        let prepare = |call| FusedCall::prepare(call, &*self.collectives, members);
        let prepare_all = || calls.iter().map(prepare).collect::<Option<Vec<_>>>();
        let prepared = match self.has_abandoned.take() {
            true => None,
            false => members.guard(prepare_all).ok().flatten(),
        };
        if !self.hosts.all(prepared.is_some()) {
            return None;
        }
        let mut transfers = vec![None; requests.len()];
        for (call, begin) in calls.iter().zip(prepared?) {
            call.fill(&mut transfers, begin());
        }
        transfers.into_iter().collect()
    }
}

impl<B: MemberBackend> Communicator<B> for OnHosts<B> {
    fn start(&self, requests: Vec<Request<B>>, members: &Members<B>) -> Started<B> {
        match self.begin(&requests, members) {
            Some(transfers) => transfers.into_iter().map(|t| Ok(t.at_hand())).collect(),
            None => self.through_memory.start(requests, members),
        }
    }

    fn abandon(&self, request: &Request<B>, error: &Error) {
        self.has_abandoned.set(true);
        self.through_memory.abandon(request, error);
    }

    fn forget_before(&self, number: u64) {
        Communicator::<B>::forget_before(&self.through_memory, number);
    }
}
