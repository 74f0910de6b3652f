//! The communicator of members that share the host's memory.
//!
//! Copying takes the cores that would compute, so nothing is gained by doing it beside other work.
//! Each collective copies at whichever of its two ends holds less memory.

use burn_shard_kernels::MemberBackend;

use super::{Communicator, Request, Transfer};
use crate::{
    error::Cause,
    member::{Member, Shard},
    members::Members,
};

pub(super) struct InMemory;

impl<B: MemberBackend> Communicator<B> for InMemory {
    fn overlaps(&self) -> bool {
        false
    }

    fn start(
        &self,
        requests: Vec<Request<B>>,
        members: &Members<B>,
    ) -> Vec<Result<Transfer<B>, Cause>> {
        let start = |request: Request<B>| {
            if !request.collective.reduces() {
                return Ok(Transfer::new(move |member| copy(&request, member)));
            }
            let elements = request.input.shape.num_elements();
            let sums = members.each(elements, |member| copy(&request, member));
            Ok(Transfer::new(move |member| sums[member.index].clone()))
        };
        requests.into_iter().map(start).collect()
    }
}

fn copy<B: MemberBackend>(request: &Request<B>, member: &Member<B>) -> Option<Shard<B>> {
    let route = request.route(member.index)?.send_to(member);
    Some(route.expect("memory is only viewed").assemble(member))
}
