//! Requests as calls of the devices' own collectives.
//!
//! All the gathers of a bucket are one all-gather. Small sums join it, and each member adds them up. A
//! large sum is a reduce-scatter by itself: the order of its additions follows from its size, and must
//! not depend on what it was called with. All else is one exchange.
//!
//! Every host must make the same calls, so they follow from layouts, and never from shards.

use burn_backend::{DType, Shape};
use burn_ir::HandleKind;
use burn_shard_kernels::{Collectives, MemberBackend, Outgoing, Prepared};

use super::{
    Request, Transfer,
    route::{Part, Route},
};
use crate::{
    member::{Shard, metadata},
    members::Members,
    program::{Collective, Layout},
    region::{Block, Region},
    rules::Combine,
};

/// Up to this size, sending a value to every member takes no longer than a call of its own.
pub(crate) const SMALL_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Way {
    AllGather,
    ReduceScatter,
    Exchange,
}

pub(super) struct Call<'a, B: MemberBackend> {
    pub way: Way,
    requests: Vec<&'a Request<B>>,
    /// Theirs in the bucket.
    indices: Vec<usize>,
}

/// Begins a call that has its buffers. No kernel that reads what it brings runs yet.
pub(super) type Begin<'a, B> = Box<dyn FnOnce() -> Begun<'a, B> + 'a>;

/// Gives a transfer for each of the call's requests.
type Begun<'a, B> = Box<dyn FnOnce() -> Vec<Transfer<B>> + 'a>;

fn then<'a, B: MemberBackend, T: 'a>(
    prepared: Prepared<T>,
    transfers: impl FnOnce(Vec<T>) -> Vec<Transfer<B>> + 'a,
) -> Begin<'a, B> {
    Box::new(|| {
        let results = prepared();
        Box::new(|| transfers(results))
    })
}

/// By request, and then by member.
type Routes<B> = Vec<Vec<Option<Route<Shard<B>>>>>;

impl<'a, B: MemberBackend> Call<'a, B> {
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
    pub fn fill(&self, bucket: &mut [Option<Transfer<B>>], begun: Begun<'a, B>) {
        for (index, transfer) in self.indices.iter().zip(begun()) {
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
        Some(then(prepared, move |results| {
            let mut routes = self.no_routes(members);
            for (member, tensors) in members.own().iter().zip(results) {
                let mut copies = member.adopt_received(tensors).into_iter();
                for (routes, request) in routes.iter_mut().zip(&self.requests) {
                    let copy = |sender| {
                        request.input.layout.region(sender)?;
                        let copy = copies.next()?;
                        if sender != member.index {
                            member.ledger.receive(copy.bytes());
                        }
                        Some(copy)
                    };
                    let request = request.with_shards((0..members.count()).map(copy).collect());
                    routes[member.index] = request.route(member.index, &[]);
                }
            }
            routes.into_iter().map(Transfer::assembling).collect()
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
        Some(then(prepared, move |results| {
            let mut routes = vec![None; members.count()];
            for (member, sum) in members.own().iter().zip(results) {
                let sum = member.adopt(HandleKind::Float(sum));
                member.ledger.receive(sum.bytes() * (members.count() - 1));
                routes[member.index] = Some(Route::Take(sum));
            }
            vec![Transfer::assembling(routes)]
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
        Some(then(prepared, move |results| {
            let mut routes = self.no_routes(members);
            for (member, tensors) in members.own().iter().zip(results) {
                let copies = member.adopt_received(tensors);
                member.ledger.receive(copies.iter().map(Shard::bytes).sum());
                let mut copies = copies.into_iter();
                for ((routes, request), parts) in routes.iter_mut().zip(&self.requests).zip(&parts)
                {
                    let own = parts.iter().filter(|(_, to)| to.contains(&member.index));
                    let own = own.map(|(part, _)| part.clone());
                    let received: Vec<_> = own.zip(&mut copies).collect();
                    routes[member.index] = request.route(member.index, &received);
                }
            }
            routes.into_iter().map(Transfer::assembling).collect()
        }))
    }

    fn no_routes(&self, members: &Members<B>) -> Routes<B> {
        vec![vec![None; members.count()]; self.requests.len()]
    }
}

fn way_of<B: MemberBackend>(request: &Request<B>) -> Way {
    let (input, output) = (&request.input, &request.output);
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

fn whole_shard<B: MemberBackend>(request: &Request<B>, member: usize) -> Option<Part> {
    let region = request.input.layout.region(member)?;
    let block = Block::all(&region.shape(&request.input.shape));
    Some(Part { member, block })
}

fn shape_of(part: &Part) -> Shape {
    let lens = part.block.0.iter().map(ExactSizeIterator::len);
    lens.collect::<Vec<_>>().into()
}

/// The parts that leave or reach a member of this host, each with its receivers. Any two members see the
/// parts between them in one order, which is how their sends and receives are matched.
fn parts_to_move<B: MemberBackend>(
    request: &Request<B>,
    members: &Members<B>,
) -> Vec<(Part, Vec<usize>)> {
    let own = members.own_indices();
    let mut parts: Vec<(Part, Vec<usize>)> = Vec::new();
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
        let bounds = part.block.0.iter().map(|range| (range.start, range.end));
        bounds.collect::<Vec<_>>()
    });
    parts
}

/// `None` if this host has the part in another form than the others expect.
fn outgoing<B: MemberBackend>(
    request: &Request<B>,
    part: &Part,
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
