//! The communicator of members with a device each. Its transfers travel beside the devices' kernels.
//!
//! Where the devices have collectives of their own, all the gathers of a call are one all-gather. Small
//! sums join it, and each member adds them up. A large sum is a reduce-scatter by itself: the order
//! of its additions follows from its size, and must not depend on what it was called with. All else
//! is copied between pairs of members.

use burn_backend::DType;
use burn_ir::HandleKind;
use burn_shard_kernels::MemberBackend;

use super::{Arrival, Communicator, Request, Transfer, route::Route};
use crate::{
    error::Cause,
    member::{Member, Shard},
    members::Members,
    program::{Collective, Layout},
    region::Region,
    rules::Combine,
};

/// Up to this size, sending a value to every member takes no longer than a call of its own.
pub(crate) const SMALL_BYTES: usize = 64 << 10;

pub(super) struct BetweenDevices<B: MemberBackend> {
    /// The members' devices, if they have collectives of their own.
    devices: Option<Vec<B::Device>>,
}

impl<B: MemberBackend> BetweenDevices<B> {
    pub fn new(members: &Members<B>) -> Self {
        let devices: Vec<_> = members.all().iter().map(|m| m.device.clone()).collect();
        let has_collectives = members.stream().executes(|| B::has_collectives(&devices));
        Self {
            devices: has_collectives.then_some(devices),
        }
    }
}

impl<B: MemberBackend> Communicator<B> for BetweenDevices<B> {
    fn overlaps(&self) -> bool {
        true
    }

    fn start(
        &self,
        requests: Vec<Request<B>>,
        members: &Members<B>,
    ) -> Vec<Result<Arrival<B>, Cause>> {
        let Some(devices) = &self.devices else {
            let start = |request| start_copies(request, members).map(Transfer::at_hand);
            return requests.iter().map(start).collect();
        };
        let gathers: Vec<_> = requests.iter().filter(|r| is_for_all_gather(r)).collect();
        let mut gathered = all_gather(&gathers, devices, members).into_iter().flatten();
        let start = |request| {
            let transfer = if is_for_all_gather(request) {
                gathered.next()
            } else {
                reduce_scatter(request, devices, members)
            };
            // If a device has no memory, the copies find out which.
            let transfer = transfer.map_or_else(|| start_copies(request, members), Ok);
            transfer.map(Transfer::at_hand)
        };
        requests.iter().map(start).collect()
    }
}

fn is_for_all_gather<B: MemberBackend>(request: &Request<B>) -> bool {
    let mut members = 0..request.shards.len();
    let is_for_all = members.all(|member| request.output.region(member) == Some(Region::Whole));
    // Every device sends as much as the one with most.
    let most = request.shards.iter().flatten().map(Shard::bytes).max();
    let is_even = most.unwrap_or(0) * request.shards.len() <= 2 * request.input.bytes();
    request.input.bytes() <= SMALL_BYTES || is_for_all && is_even
}

fn all_gather<B: MemberBackend>(
    requests: &[&Request<B>],
    devices: &[B::Device],
    members: &Members<B>,
) -> Option<Vec<Transfer<B>>> {
    if requests.is_empty() {
        return None;
    }
    let shards_of = |sender: usize| {
        requests
            .iter()
            .filter_map(move |r| r.shards[sender].clone())
    };
    let tensors_of = |sender| shards_of(sender).map(Shard::into_tensor).collect();
    let received = B::all_gather(devices, (0..devices.len()).map(tensors_of).collect())?;

    // By request and then by member.
    let mut routes = vec![Vec::new(); requests.len()];
    for (member, tensors) in members.all().iter().zip(received) {
        let mut copies = member.adopt_received(tensors).into_iter();
        let mut local = vec![Vec::new(); requests.len()];
        for sender in 0..devices.len() {
            for (shards, request) in local.iter_mut().zip(requests) {
                let copy = request.shards[sender].as_ref().and_then(|_| copies.next());
                if let Some(copy) = &copy
                    && sender != member.index
                {
                    member.ledger.receive(copy.bytes());
                }
                shards.push(copy);
            }
        }
        for ((routes, shards), request) in routes.iter_mut().zip(local).zip(requests) {
            routes.push(request.with_shards(shards).route(member.index));
        }
    }
    Some(routes.into_iter().map(assembling).collect())
}

/// `None` unless it is a sum in `f32`, from every member and to a slice on each.
fn reduce_scatter<B: MemberBackend>(
    request: &Request<B>,
    devices: &[B::Device],
    members: &Members<B>,
) -> Option<Transfer<B>> {
    let Layout::Partial(turns) = &request.input.layout else {
        return None;
    };
    let is_sum = request.collective == Collective::ReduceScatter(Combine::Sum);
    if !is_sum || request.input.dtype != DType::F32 || turns.sequence().is_some() {
        return None;
    }
    let slices_of = |partial: &Option<Shard<B>>| {
        let slice = |receiver| match request.output.region(receiver)? {
            Region::Slice(dim, range) => Some(partial.as_ref()?.narrow(dim, range).into_float()),
            _ => None,
        };
        (0..devices.len()).map(slice).collect::<Option<Vec<_>>>()
    };
    let slices = request
        .shards
        .iter()
        .map(slices_of)
        .collect::<Option<_>>()?;

    let route = |(member, sum): (&Member<B>, _)| {
        let sum = member.adopt(HandleKind::Float(sum));
        member.ledger.receive(sum.bytes() * (devices.len() - 1));
        Some(Route::Take(sum))
    };
    let sums = members.all().iter().zip(B::reduce_scatter(slices)?);
    Some(assembling(sums.map(route).collect()))
}

/// Starts a collective as copies between pairs of members.
fn start_copies<B: MemberBackend>(
    request: &Request<B>,
    members: &Members<B>,
) -> Result<Transfer<B>, Cause> {
    let send = |member: &Member<B>| {
        let route = request.route(member.index);
        route.map(|route| route.send_to(member)).transpose()
    };
    let routes = members.all().iter().map(send).collect::<Result<_, _>>()?;
    Ok(assembling(routes))
}

/// Takes each member's route, whose parts are on their way to it.
fn assembling<B: MemberBackend>(routes: Vec<Option<Route<Shard<B>>>>) -> Transfer<B> {
    Transfer::new(move |member| Some(routes[member.index].clone()?.assemble(member)))
}
