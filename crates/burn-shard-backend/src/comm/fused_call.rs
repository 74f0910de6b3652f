//! Requests as calls of the devices' own collectives.
//!
//! All the gathers of a bucket are one all-gather. Small sums join it, and each member adds them up. A
//! large sum is a reduce-scatter by itself: the order of its additions follows from its size, and must
//! not depend on what it was called with. All else is one exchange.
//!
//! Every host must make the same calls, so they follow from layouts, and never from shards.

use std::sync::Arc;

use burn_backend::{DType, Shape};
use burn_ir::HandleKind;
use burn_shard_kernels::{Collectives, MemberBackend, Outgoing, Prepared, Wait};
use parking_lot::Mutex;

use super::{
    Request, Transfer,
    route::{Fragment, Route},
};
use crate::{
    layout::{Extent, Region},
    member::{Member, Members, Shard, metadata},
    program::{Collective, Layout},
    rules::Combine,
};

/// Up to this size, sending a value to every member takes no longer than a call of its own.
pub(crate) const SMALL_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    AllGather,
    ReduceScatter,
    Exchange,
}

pub(super) struct FusedCall<'a, B: MemberBackend> {
    way: Way,
    requests: Vec<&'a Request<B>>,
    /// The requests' places in the bucket.
    indices: Vec<usize>,
}

/// Begins a call that has its buffers, and gives a transfer for each of its requests.
pub(super) type Begin<'a, B> = Box<dyn FnOnce() -> Vec<Transfer<B>> + 'a>;

/// The functions that make each member of this host wait for a call. Its transfers share them, and the
/// first to arrive does the waiting.
#[derive(Clone)]
struct Waits(Arc<Mutex<Vec<(usize, Wait)>>>);

impl Waits {
    /// A transfer that asks for a member's route only once the member has waited.
    fn transfer<B: MemberBackend>(
        &self,
        route: impl Fn(&Member<B>) -> Option<Route<Shard<B>>> + Send + Sync + 'static,
    ) -> Transfer<B> {
        let waits = self.clone();
        Transfer::routed(move |member| {
            let is_own = |(own, _): &mut (usize, Wait)| *own == member.index;
            for (_, wait) in waits.0.lock().extract_if(.., is_own) {
                wait();
            }
            route(member)
        })
    }

    fn assembling<B: MemberBackend>(&self, routes: Vec<Option<Route<Shard<B>>>>) -> Transfer<B> {
        self.transfer(move |member| routes[member.index].clone())
    }
}

/// `transfers` takes the results of this host's members. It must not launch a kernel that reads them.
fn then<'a, B: MemberBackend, T: 'a>(
    prepared: Prepared<T>,
    members: &'a Members<B>,
    transfers: impl FnOnce(Vec<T>, Waits) -> Vec<Transfer<B>> + 'a,
) -> Begin<'a, B> {
    Box::new(|| {
        let incoming = members.own_indices().zip(prepared());
        let (results, waits) = incoming
            .map(|(member, incoming)| (incoming.result, (member, incoming.wait)))
            .unzip();
        transfers(results, Waits(Arc::new(Mutex::new(waits))))
    })
}

impl<'a, B: MemberBackend> FusedCall<'a, B> {
    pub fn all(bucket: &'a [Request<B>]) -> Vec<Self> {
        let mut calls: Vec<Self> = Vec::new();
        for (index, request) in bucket.iter().enumerate() {
            let way = way_of(request);
            let shared = calls.iter_mut().find(|call| call.way == way);
            if let Some(call) = shared.filter(|_| way != Way::ReduceScatter) {
                call.requests.push(request);
                call.indices.push(index);
            } else {
                calls.push(Self {
                    way,
                    requests: vec![request],
                    indices: vec![index],
                });
            }
        }
        calls
    }

    /// `None` if a shard or a buffer has failed.
    pub fn prepare(
        &'a self,
        collectives: &dyn Collectives<B>,
        members: &'a Members<B>,
    ) -> Option<Begin<'a, B>> {
        match self.way {
            Way::AllGather => self.all_gather(collectives, members),
            Way::ReduceScatter => self.reduce_scatter(collectives, members),
            Way::Exchange => self.exchange(collectives, members),
        }
    }

    /// Puts its transfers among those of the bucket.
    pub fn fill(&self, bucket: &mut [Option<Transfer<B>>], transfers: Vec<Transfer<B>>) {
        for (index, transfer) in self.indices.iter().zip(transfers) {
            bucket[*index] = Some(transfer);
        }
    }

    fn all_gather(
        &'a self,
        collectives: &dyn Collectives<B>,
        members: &'a Members<B>,
    ) -> Option<Begin<'a, B>> {
        let shards = |request: &&'a Request<B>| {
            let request = *request;
            (0..members.count()).filter_map(move |m| Some((request, whole_shard(request, m)?)))
        };
        let parts = self.requests.iter().flat_map(shards);
        let tensors = parts.map(|(request, part)| outgoing(request, &part, members));
        let prepared = collectives.all_gather(tensors.collect::<Option<_>>()?)?;
        Some(then(prepared, members, move |results, waits| {
            // Each request on each member's copies. A route may cut those with a kernel, so it comes later.
            let mut gathered: Vec<Vec<_>> = self.requests.iter().map(|_| Vec::new()).collect();
            for (member, tensors) in members.own().iter().zip(results) {
                let mut copies = member.adopt_received(tensors).into_iter();
                for (gathered, request) in gathered.iter_mut().zip(&self.requests) {
                    let copy = |sender| {
                        request.input.layout.region(sender)?;
                        let copy = copies.next()?;
                        if sender != member.index {
                            member.ledger.receive(copy.bytes());
                        }
                        Some(copy)
                    };
                    gathered.push(request.with_shards((0..members.count()).map(copy).collect()));
                }
            }
            let first = members.own_indices().start;
            let transfer = |own: Vec<Request<B>>| {
                waits.transfer(move |member| own[member.index - first].route(member.index, &[]))
            };
            gathered.into_iter().map(transfer).collect()
        }))
    }

    fn reduce_scatter(
        &self,
        collectives: &dyn Collectives<B>,
        members: &'a Members<B>,
    ) -> Option<Begin<'a, B>> {
        let request = self.requests[0];
        let slices_of = |sender: usize| {
            let partial = request.shards[sender].as_ref()?;
            let slice = |receiver| match request.output.region(receiver)? {
                Region::Slice(dim, range) => Some(partial.narrow(dim, range).into_float()),
                _ => None,
            };
            (0..members.count()).map(slice).collect::<Option<Vec<_>>>()
        };
        let slices = members.own_indices().map(slices_of);
        let prepared = collectives.reduce_scatter(slices.collect::<Option<_>>()?)?;
        Some(then(prepared, members, move |results, waits| {
            let mut routes = vec![None; members.count()];
            for (member, sum) in members.own().iter().zip(results) {
                let sum = member.adopt(HandleKind::Float(sum));
                member.ledger.receive(sum.bytes() * (members.count() - 1));
                routes[member.index] = Some(Route::Take(sum));
            }
            vec![waits.assembling(routes)]
        }))
    }

    fn exchange(
        &'a self,
        collectives: &dyn Collectives<B>,
        members: &'a Members<B>,
    ) -> Option<Begin<'a, B>> {
        let requests = self.requests.iter();
        let parts: Vec<_> = requests.map(|r| parts_to_move(r, members)).collect();
        let mut tensors = Vec::new();
        for (request, parts) in self.requests.iter().zip(&parts) {
            for (part, receivers) in parts {
                tensors.push((outgoing(request, part, members)?, receivers.clone()));
            }
        }
        let prepared = collectives.exchange(tensors)?;
        Some(then(prepared, members, move |results, waits| {
            let mut routes = vec![vec![None; members.count()]; self.requests.len()];
            for (member, tensors) in members.own().iter().zip(results) {
                let copies = member.adopt_received(tensors);
                member.ledger.receive(copies.iter().map(Shard::bytes).sum());
                let mut copies = copies.into_iter();
                for (nth, request) in self.requests.iter().enumerate() {
                    let parts = parts[nth].iter();
                    let own = parts.filter(|(_, to)| to.contains(&member.index));
                    let own = own.map(|(part, _)| part.clone());
                    let received: Vec<_> = own.zip(&mut copies).collect();
                    routes[nth][member.index] = request.route(member.index, &received);
                }
            }
            let transfer = |routes| waits.assembling(routes);
            routes.into_iter().map(transfer).collect()
        }))
    }
}

fn way_of<B: MemberBackend>(request: &Request<B>) -> Way {
    let input = &request.input;
    let output = &request.output;
    let members = || 0..request.shards.len();
    let is_for_all = members().all(|member| output.region(member) == Some(Region::Whole));
    // In an all-gather, every device sends as much as the one with most.
    let shards = members().filter_map(|member| whole_shard(request, member));
    let most = shards.map(|shard| shape_of(&shard).num_elements()).max();
    let is_even = most.unwrap_or(0) * members().len() <= 2 * input.shape.num_elements();
    let has_term_and_slice = |member| {
        input.layout.region(member) == Some(Region::Whole)
            && matches!(output.region(member), Some(Region::Slice(..)))
    };
    match &input.layout {
        Layout::Mirror(_) => Way::Exchange,
        _ if input.bytes() <= SMALL_BYTES || is_for_all && is_even => Way::AllGather,
        _ if request.collective == Collective::ReduceScatter(Combine::Sum)
            && input.dtype == DType::F32
            && members().all(has_term_and_slice) =>
        {
            Way::ReduceScatter
        }
        _ => Way::Exchange,
    }
}

fn whole_shard<B: MemberBackend>(request: &Request<B>, member: usize) -> Option<Fragment> {
    let region = request.input.layout.region(member)?;
    let extent = Extent::all(&region.shape(&request.input.shape));
    Some(Fragment { member, extent })
}

fn shape_of(part: &Fragment) -> Shape {
    let lens = part.extent.0.iter().map(ExactSizeIterator::len);
    lens.collect::<Vec<_>>().into()
}

/// The parts that leave or reach a member of this host, each with its receivers. Any two members see the
/// parts between them in one order, which is how their sends and receives are matched.
fn parts_to_move<B: MemberBackend>(
    request: &Request<B>,
    members: &Members<B>,
) -> Vec<(Fragment, Vec<usize>)> {
    let own = members.own_indices();
    let mut parts: Vec<(Fragment, Vec<usize>)> = Vec::new();
    for receiver in 0..members.count() {
        for part in request.needs(receiver..receiver + 1) {
            if part.member == receiver || !own.contains(&part.member) && !own.contains(&receiver) {
                continue;
            }
            match parts.iter_mut().find(|(known, _)| *known == part) {
                Some((_, receivers)) => receivers.push(receiver),
                None => parts.push((part, vec![receiver])),
            }
        }
    }
    parts.sort_by_cached_key(|(part, _)| {
        let bounds = part.extent.0.iter().map(|range| (range.start, range.end));
        bounds.collect::<Vec<_>>()
    });
    parts
}

/// `None` if this host has the part in another form than the others expect.
fn outgoing<B: MemberBackend>(
    request: &Request<B>,
    part: &Fragment,
    members: &Members<B>,
) -> Option<Outgoing<B>> {
    let planned = (shape_of(part), request.input.dtype);
    let is_own = members.own_indices().contains(&part.member);
    let tensor = is_own.then(|| request.view(part).into_tensor());
    if tensor.as_ref().is_some_and(|own| metadata(own) != planned) {
        return None;
    }
    Some(Outgoing {
        sender: part.member,
        shape: planned.0,
        dtype: planned.1,
        tensor,
    })
}
