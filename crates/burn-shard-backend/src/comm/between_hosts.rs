//! The communicator of several processes through their memory: of CPU members, and of GPUs that have no
//! collectives in common.
//!
//! Every host works out from the request which parts each other host lacks, and sends those straight
//! there, once for all its members. The receiver then takes the routes of members that share memory, so
//! the bits do not depend on how members are grouped into hosts.

use std::{collections::HashMap, sync::Arc};

use burn_shard_kernels::{MemberBackend, Peers};
use parking_lot::Mutex;

use super::{
    Arrival, Communicator, Request, Started, memory,
    parcel::{self, Packed, Parcel},
    route::{Fragment, start_copies},
};
use crate::{
    error::{Cause, Error},
    hosts::Hosts,
    member::{Members, Shard},
};

#[derive(Clone)]
pub(super) struct BetweenHosts {
    hosts: Arc<Hosts>,
    /// Collectives need not finish in the order of their starts. By their sender and number.
    early: Arc<Mutex<HashMap<(usize, u64), Parcel>>>,
}

impl BetweenHosts {
    pub fn new(hosts: Arc<Hosts>) -> Self {
        Self {
            hosts,
            early: Arc::default(),
        }
    }

    /// Sends a parcel to each host that needs any part of this one's.
    fn send<B: MemberBackend>(&self, request: &Request<B>, pack: impl Fn(&[Fragment]) -> Parcel) {
        let own = self.hosts.own();
        for rank in self.hosts.others() {
            let mut parts = request.needs(self.hosts.members_of(rank));
            parts.retain(|part| own.contains(&part.member));
            if !parts.is_empty() {
                parcel::send(&self.hosts, rank, request.number, pack(&parts));
            }
        }
    }

    /// Waits for the parts that this host's members need of the others.
    fn receive<B: MemberBackend>(
        &self,
        request: &Request<B>,
        members: &Members<B>,
    ) -> Result<Vec<(Fragment, Shard<B>)>, Cause> {
        let needs = request.needs(members.own_indices());
        let mut received = Vec::new();
        for rank in self.hosts.others() {
            let senders = self.hosts.members_of(rank);
            let parts = needs.iter().filter(|part| senders.contains(&part.member));
            let parts: Vec<_> = parts.collect();
            if parts.is_empty() {
                continue;
            }
            let parcel = self.parcel(rank, request.number);
            let parcel = parcel.map_err(|message| self.hosts.failure_on(rank, message))?;
            for (part, packed) in parts.into_iter().zip(parcel) {
                received.push((part.clone(), packed.unpack(&members.all()[part.member])));
            }
        }
        Ok(received)
    }

    fn parcel(&self, from: usize, number: u64) -> Parcel {
        let mut early = self.early.lock();
        loop {
            if let Some(parcel) = early.remove(&(from, number)) {
                return parcel;
            }
            let (number, parcel) = parcel::receive(&self.hosts, from);
            early.insert((from, number), parcel);
        }
    }
}

impl<B: MemberBackend> Communicator<B> for BetweenHosts {
    fn start(&self, requests: Vec<Request<B>>, members: &Members<B>) -> Started<B> {
        let start = |request: Request<B>| -> Result<Arrival<B>, Cause> {
            self.send(&request, |parts| {
                let pack = |part| Packed::new(request.view(part));
                let packed = members.guard(|| parts.iter().map(pack).collect());
                packed.flatten().map_err(|cause| cause.to_string())
            });
            let this = self.clone();
            Ok(Box::new(move |members| {
                let received = this.receive(&request, members)?;
                match B::SYNCHRONOUS {
                    true => Ok(memory::transfer(request, received, members)),
                    false => start_copies(&request, &received, members),
                }
            }))
        };
        requests.into_iter().map(start).collect()
    }

    fn abandon(&self, request: &Request<B>, error: &Error) {
        self.send(request, |_| Err(error.to_string()));
    }

    fn forget_before(&self, number: u64) {
        self.early.lock().retain(|(_, own), _| *own >= number);
    }
}
