//! What one member needs of the others' shards in a collective, and how it puts that together.
//! The parts are always in member order, so results do not vary.

use std::ops::Range;

use burn_shard_kernels::MemberBackend;

use super::{Arrived, Request, Transfer};
use crate::{
    error::Cause,
    layout::{Extent, Partition, Region, overlap},
    member::{Member, Members, Shard},
    program::{Collective, Layout},
    rules::Combine,
};

/// An extent of a member's shard.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Fragment {
    pub member: usize,
    pub extent: Extent,
}

/// Copies of parts, which have come from their members.
pub(super) type Received<B> = [(Fragment, Shard<B>)];

#[derive(Clone)]
pub(super) enum Route<T> {
    /// A [`Fragment`], or a view of it.
    Take(T),
    /// Joins along this dimension.
    Join(Vec<Self>, usize),
    /// Each partial result comes with its share of the reduced length.
    Combine(Vec<(Self, f64)>, Combine),
}

impl<B: MemberBackend> Request<B> {
    /// How a member gets its region, if it is to have one. It prefers the parts that it has `received`.
    pub(super) fn route(&self, member: usize, received: &Received<B>) -> Option<Route<Shard<B>>> {
        let take = &mut |part| match received.iter().find(|(own, _)| *own == part) {
            Some((_, shard)) => shard.clone(),
            None => self.view(&part),
        };
        Some(self.plan(member)?.map(take))
    }

    /// The parts that these members need, each of them once.
    pub(super) fn needs(&self, members: Range<usize>) -> Vec<Fragment> {
        let mut needs = Vec::new();
        for route in members.filter_map(|member| self.plan(member)) {
            route.map(&mut |part| {
                if !needs.contains(&part) {
                    needs.push(part);
                }
            });
        }
        needs
    }

    pub(super) fn view(&self, part: &Fragment) -> Shard<B> {
        let shard = self.shards[part.member].as_ref();
        shard.expect("a member has its region").view(&part.extent)
    }

    /// Like [`Request::route`], without a look at the shards.
    fn plan(&self, member: usize) -> Option<Route<Fragment>> {
        let region = self.output.region(member)?;
        let senders = match &self.input.layout {
            Layout::Mirror(mirror) => mirror.host_of(member),
            _ => 0..self.shards.len(),
        };
        let extents = region.extents(&self.input.shape).into_iter();
        let routes = extents.map(|(extent, _)| self.route_of(&extent, &senders));
        let dim = match &region {
            Region::Span(span) => span.sequence.dim,
            _ => 0,
        };
        Some(Route::join(routes.collect(), dim))
    }

    /// How the input is divided among the members, or else the turns that made it.
    fn held(&self) -> &Partition {
        if let Layout::Partial(turns) = &self.input.layout {
            return turns;
        }
        let slices = self.input.placement().partition();
        slices.expect("only slices move")
    }

    fn route_of(&self, wanted: &Extent, senders: &Range<usize>) -> Route<Fragment> {
        let held = self.held();
        let Some(sequence) = held.sequence() else {
            let share = |member| held.range(member).len() as f64 / held.len() as f64;
            return self.merge(wanted, senders, held.dim(), share);
        };
        // Each row has its own holders.
        let route_of_row = |row: usize| {
            let tokens = row * sequence.len..(row + 1) * sequence.len;
            let share = |member| {
                let own = overlap(&held.range(member), &tokens).unwrap_or_default();
                own.len() as f64 / sequence.len as f64
            };
            let wanted = wanted.with(held.dim(), row..row + 1);
            self.merge(&wanted, senders, sequence.dim, share)
        };
        let rows = wanted.0[held.dim()].clone();
        Route::join(rows.map(route_of_row).collect(), held.dim())
    }

    /// Combines what the senders have of an extent, or joins it along `dim`.
    fn merge(
        &self,
        wanted: &Extent,
        senders: &Range<usize>,
        dim: usize,
        share: impl Fn(usize) -> f64,
    ) -> Route<Fragment> {
        let part = |member| {
            let extents = self.input.layout.region(member)?.extents(&self.input.shape);
            let extent = extents.iter().find_map(|held| wanted.in_shard(held))?;
            Some((Route::Take(Fragment { member, extent }), share(member)))
        };
        let parts = senders.clone().filter_map(part);
        match self.collective {
            Collective::ReduceScatter(combine) | Collective::AllReduce(combine) => {
                Route::Combine(parts.collect(), combine)
            }
            Collective::AllGather | Collective::Exchange => {
                Route::join(parts.map(|(route, _)| route).collect(), dim)
            }
        }
    }
}

impl<T> Route<T> {
    fn join(mut routes: Vec<Self>, dim: usize) -> Self {
        match routes.len() {
            1 => routes.remove(0),
            _ => Self::Join(routes, dim),
        }
    }

    /// Visits the parts in order.
    fn map<U>(self, take: &mut impl FnMut(T) -> U) -> Route<U> {
        match self {
            Self::Take(part) => Route::Take(take(part)),
            Self::Join(routes, dim) => {
                Route::Join(routes.into_iter().map(|r| r.map(take)).collect(), dim)
            }
            Self::Combine(partials, combine) => {
                let partials = partials.into_iter();
                let partials = partials.map(|(route, share)| (route.map(take), share));
                Route::Combine(partials.collect(), combine)
            }
        }
    }
}

impl<B: MemberBackend> Route<Shard<B>> {
    /// Begins to bring all the parts to a member.
    pub fn send_to(self, member: &Member<B>) -> Result<Self, Cause> {
        Ok(match self {
            Self::Take(shard) => Self::Take(member.receive(shard)?),
            Self::Join(routes, dim) => {
                let routes = routes.into_iter().map(|route| route.send_to(member));
                Self::Join(routes.collect::<Result<_, _>>()?, dim)
            }
            Self::Combine(partials, combine) => {
                let send = |(route, share): (Self, f64)| Ok((route.send_to(member)?, share));
                let partials = partials.into_iter().map(send);
                Self::Combine(partials.collect::<Result<_, Cause>>()?, combine)
            }
        })
    }

    /// Puts the parts, which must all be on this member, together. The last join is left to the caller.
    pub fn arrive(self, member: &Member<B>) -> Arrived<B> {
        let part = |route: Self| match route {
            Self::Take(view) => view,
            route => route.arrive(member).join(member),
        };
        match self {
            Self::Take(view) => Arrived::Whole(member.copy(view)),
            Self::Join(routes, dim) => Arrived::Slices(routes.into_iter().map(part).collect(), dim),
            Self::Combine(partials, combine) => {
                let partials = partials.into_iter();
                let partials = partials.map(|(route, share)| (part(route), share));
                Arrived::Whole(member.combine(partials.collect(), combine))
            }
        }
    }
}

/// Starts a collective as copies between pairs of this host's members.
pub(super) fn start_copies<B: MemberBackend>(
    request: &Request<B>,
    received: &Received<B>,
    members: &Members<B>,
) -> Result<Transfer<B>, Cause> {
    let send = |member: &Member<B>| {
        let route = request.route(member.index, received);
        route.map(|route| route.send_to(member))
    };
    let routes = members.each(0, send).into_iter().map(Option::transpose);
    let routes = routes.collect::<Result<Vec<_>, _>>()?;
    Ok(Transfer::routed(move |own| routes[own.index].clone()))
}
