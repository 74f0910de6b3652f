//! The communicator of several processes through their memory: of CPU members, and of GPUs that have no
//! collectives in common.
//!
//! Every host works out from the request which parts each other host lacks, and sends those straight
//! there, once for all its members. The receiver then takes the routes of members that share memory, so
//! the bits do not depend on how members are grouped into hosts.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use burn_backend::TensorData;
use burn_ir::HandleKind;
use burn_shard_kernels::MemberBackend;
use serde::{Deserialize, Serialize};

use super::{Arrival, Communicator, Request, devices, memory, route::Part};
use crate::{
    error::{Cause, Error},
    host,
    hosts::{Hosts, Lane},
    lock,
    member::{Member, Shard},
    members::Members,
};

/// What one host sends another in a collective: its parts, or why it has none.
type Parcel = Result<Vec<Packed>, String>;

/// A part on its way. The layout of a joined tensor follows that of its parts, and decides the order
/// of later sums, so a transposed part arrives transposed.
#[derive(Serialize, Deserialize)]
struct Packed {
    data: TensorData,
    is_transposed: bool,
}

impl Packed {
    fn new<B: MemberBackend>(shard: Shard<B>) -> Result<Self, Cause> {
        let (member, tensor) = (shard.member(), shard.into_tensor());
        let (tensor, is_transposed) = match tensor {
            HandleKind::Float(float) if B::take_apart(tensor.clone()).1.is_transposed() => {
                (HandleKind::Float(B::float_transpose(float)), true)
            }
            tensor => (tensor, false),
        };
        Ok(Self {
            data: host::download::<B>(tensor, member)?,
            is_transposed,
        })
    }

    /// It becomes a shard of its sender, whose ledger on this host nobody reads.
    fn unpack<B: MemberBackend>(self, sender: &Member<B>) -> Shard<B> {
        let shard = sender.upload(self.data);
        if !self.is_transposed {
            return shard;
        }
        sender.adopt(HandleKind::Float(B::float_transpose(shard.into_float())))
    }
}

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
    fn send<B: MemberBackend>(&self, request: &Request<B>, pack: impl Fn(&[Part]) -> Parcel) {
        let own = self.hosts.members_of(self.hosts.rank());
        for rank in self.hosts.others() {
            let mut parts = request.needs(self.hosts.members_of(rank));
            parts.retain(|part| own.contains(&part.member));
            if !parts.is_empty() {
                let message = (request.number, pack(&parts));
                self.hosts.send(rank, Lane::Shards, &message);
            }
        }
    }

    /// Waits for the parts that this host's members need of the others.
    fn receive<B: MemberBackend>(
        &self,
        request: &Request<B>,
        members: &Members<B>,
    ) -> Result<Vec<(Part, Shard<B>)>, Cause> {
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
        let mut early = lock(&self.early);
        loop {
            if let Some(parcel) = early.remove(&(from, number)) {
                return parcel;
            }
            let (number, parcel) = self.hosts.receive(from, Lane::Shards);
            early.insert((from, number), parcel);
        }
    }
}

impl<B: MemberBackend> Communicator<B> for BetweenHosts {
    fn overlaps(&self) -> bool {
        true
    }

    fn start(
        &self,
        requests: Vec<Request<B>>,
        members: &Members<B>,
    ) -> Vec<Result<Arrival<B>, Cause>> {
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
                    false => devices::start_copies(&request, &received, members),
                }
            }))
        };
        requests.into_iter().map(start).collect()
    }

    fn abandon(&self, request: &Request<B>, error: &Error) {
        self.send(request, |_| Err(error.to_string()));
    }

    fn forget_before(&self, number: u64) {
        lock(&self.early).retain(|(_, own), _| *own >= number);
    }
}
