//! The communicator of members that share the host's memory.
//!
//! Copying takes the cores that would compute, so nothing is gained by doing it beside other work.
//! To hold least memory, a reduction is summed as soon as it starts, and a gather is copied only when a
//! member needs it. A product reads a weight's shards without any copy, if each holds whole rows of it.

use burn_shard_kernels::MemberBackend;

use super::{Communicator, Request, Started, Transfer, route::Fragment};
use crate::member::{Members, Shard};

pub(super) struct InMemory;

impl<B: MemberBackend> Communicator<B> for InMemory {
    fn overlaps(&self) -> bool {
        false
    }

    fn start(&self, requests: Vec<Request<B>>, members: &Members<B>) -> Started<B> {
        let start = |request| Ok(transfer(request, Vec::new(), members).at_hand());
        requests.into_iter().map(start).collect()
    }
}

/// Starts a collective among this host's members, given the parts that other hosts have sent.
pub(super) fn transfer<B: MemberBackend>(
    request: Request<B>,
    received: Vec<(Fragment, Shard<B>)>,
    members: &Members<B>,
) -> Transfer<B> {
    let reduces = request.collective.reduces();
    let elements = request.input.shape.num_elements();
    let transfer = Transfer::routed(move |member| {
        let route = request.route(member.index, &received)?.send_to(member);
        Some(route.expect("memory is only viewed"))
    });
    if !reduces {
        return transfer;
    }
    let sums = members.each(elements, |member| transfer.finish(member));
    Transfer::new(move |member| sums[member.index].clone())
}
