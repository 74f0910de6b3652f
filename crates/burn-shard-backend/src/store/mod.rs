//! Where each shard's bytes are: on its member's device, in host memory or in a file.
//!
//! A mesh has a store only if it offloads or has a memory limit. Then every result is *parked* here,
//! and is brought back for the instruction that uses it. Whole allocations move, and views keep their
//! strides, so an op cannot tell where its inputs have been.
//!
//! A backend's order of additions can depend on the strides, which is why they are kept.

mod block;
mod file;
mod movers;
mod residents;
#[cfg(test)]
mod tests;
mod tier;
mod update;

use std::{ops::Range, sync::Arc};

pub(crate) use block::Parked;
use burn_shard_kernels::{Kernel, MemberBackend};
pub(crate) use file::PAGE_BYTES;
use movers::Crew;
use residents::{Refusal, Residents};
pub use tier::Offload;
use tier::Tier;

use crate::{
    error::Cause,
    member::{Member, Members, Shard},
};

/// Without a limit, a CPU member's larger shards are updated in chunks.
const MAX_WHOLE_UPDATE_BYTES: u64 = if cfg!(test) { 8 << 10 } else { 32 << 20 };
/// An update holds four shards, and three more if it cannot write over them.
const MIN_SHARDS_IN_LIMIT: u64 = 8;

/// What a user has asked for.
#[derive(Clone, Debug, Default)]
pub(crate) struct Residency {
    pub offload: Option<Offload>,
    /// The most bytes that the members of one host may hold together.
    pub limit: Option<u64>,
}

/// A value's shard on each member that has one.
pub(crate) type ParkedShards<B> = Vec<Option<Parked<B>>>;

pub(crate) struct Store<B: MemberBackend> {
    pub residency: Residency,
    crew: Option<Arc<Crew>>,
    members: Vec<Residents<B>>,
    /// The indices of this host's members. The others hold nothing here, and have no limit.
    own: Range<usize>,
    /// Whether an update on the CPU gives the members' own bits.
    can_update_on_cpu: bool,
    /// The number of the step that runs, over all windows.
    now: u64,
    /// How many callers' updates are under way. Meanwhile, a step without room runs all the same.
    pub updating: usize,
}

impl<B: MemberBackend> Store<B> {
    pub fn new(residency: Residency, members: &Members<B>) -> Result<Self, Cause> {
        let mut crew = None;
        let mut can_update_on_cpu = false;
        if let Some(offload) = &residency.offload {
            let threads = Crew::new(Tier::open(offload)?, members.stream, members.own().len())?;
            crew = Some(Arc::new(threads));
            can_update_on_cpu = B::SYNCHRONOUS || all_agree_with_cpu(members)?;
        }
        let own = members.own_indices();
        let share = residency.limit.map(|limit| limit / own.len() as u64);
        let residents = |member: &Member<B>| {
            let share = share.filter(|_| own.contains(&member.index));
            Residents::new(member.clone(), share, crew.clone())
        };
        Ok(Self {
            residency,
            members: members.all().iter().map(residents).collect(),
            own,
            crew,
            can_update_on_cpu,
            now: 0,
            updating: 0,
        })
    }

    /// Each member's share of the limit.
    pub fn share(&self) -> Option<u64> {
        self.members[self.own.start].limit
    }

    /// The number of the step that will run next.
    pub fn next_step(&self) -> u64 {
        self.now + 1
    }

    pub fn park(&mut self, shards: Vec<Option<Shard<B>>>, is_state: bool) -> ParkedShards<B> {
        let shards = shards.into_iter().zip(&mut self.members);
        let parked = shards.map(|(shard, member)| Some(member.park(shard?, is_state)));
        parked.collect()
    }

    /// Notes that a step will need these shards on their devices.
    pub fn expect(&mut self, shards: &ParkedShards<B>, step: u64) {
        for shard in shards.iter().flatten() {
            self.members[shard.member()].expect(&shard.block, step);
        }
    }

    /// Takes a step: brings the shards that it is expected to need, and makes room for `growth` more
    /// bytes on each member.
    pub fn take_step(&mut self, growth: &[u64]) -> Result<(), Cause> {
        self.now += 1;
        for (member, growth) in self.members.iter_mut().zip(growth) {
            member.turn_to(self.now);
            member.advance(*growth);
        }
        let mut most_needed = None;
        for (member, growth) in self.members.iter_mut().zip(growth) {
            let mut room = member.wait_for_room(*growth);
            if room.is_err() && self.updating > 0 {
                let limit = member.limit.replace(u64::MAX);
                member.advance(*growth);
                room = member.wait_for_room(*growth);
                member.limit = limit;
            }
            match room {
                Ok(()) => {}
                Err(Refusal::NoRoom(needed)) => most_needed = most_needed.max(Some(needed)),
                Err(Refusal::Failed(cause)) => return Err(cause),
            }
        }
        most_needed.map_or(Ok(()), |needed| {
            Err(Cause::OverLimit {
                needed: needed * self.own.len() as u64,
                limit: self.residency.limit.unwrap_or(0),
                offloads: self.crew.is_some(),
            })
        })
    }

    /// Passes over a step that will not run, since an input has failed.
    pub fn skip_step(&mut self) {
        self.now += 1;
    }

    /// Lets go of what need not stay, and waits until it has left.
    pub fn settle(&mut self) {
        self.now += 1;
        for member in &mut self.members {
            member.settle();
            member.turn_to(self.now);
            member.advance(0);
        }
        self.members.iter_mut().for_each(Residents::settle);
    }

    /// Reports a failed write or load once, also if nothing was lost by it.
    pub fn check(&mut self) -> Result<(), Cause> {
        let failures = self.members.iter_mut().map(|member| member.failure.take());
        failures.fold(None, Option::or).map_or(Ok(()), Err)
    }

    /// Whether shards of this size that are away had better be updated there than be brought.
    pub fn updates_away(&self, shard_bytes: u64) -> bool {
        let most = self.share().map(|share| share / MIN_SHARDS_IN_LIMIT);
        let is_large = shard_bytes > most.unwrap_or(MAX_WHOLE_UPDATE_BYTES);
        self.can_update_on_cpu && (is_large || !B::SYNCHRONOUS)
    }

    /// Whether there is a limit, and room within it for `growth` more bytes on each member.
    pub fn can_keep(&self, growth: &[u64]) -> bool {
        let mut members = self.members.iter().zip(growth);
        self.share().is_some() && members.all(|(member, growth)| member.has_room_for(*growth))
    }

    /// Runs a fused optimizer without bringing its inputs.
    pub fn update(
        &mut self,
        optimizer: &Kernel,
        mut inputs: Vec<ParkedShards<B>>,
        members: &Members<B>,
    ) -> Result<Vec<ParkedShards<B>>, Cause> {
        let tier = &self.crew.as_ref().expect("the store offloads").tier;
        let weights = inputs[0].iter().flatten();
        let elements = weights.map(|own| own.strided.shape.num_elements()).sum();
        let mut outputs = vec![vec![None; members.count()]; inputs.len() - 1];
        let of_member = |member: usize| inputs.iter_mut().map(|all| all[member].take()).collect();
        let own = (0..members.count()).map(of_member).collect();
        let update = |_: &_, own: Option<_>| own.map(|own| update::update(tier, optimizer, own));
        let results = members.guard(|| members.each_with(own, elements, update))?;

        for (index, result) in results.into_iter().enumerate() {
            let Some((shards, failure)) = result.transpose()? else {
                continue;
            };
            let member = &mut self.members[index];
            member.failure = member.failure.take().or(failure);
            for (output, shard) in outputs.iter_mut().zip(shards) {
                output[index] = Some(shard);
            }
        }
        Ok(outputs)
    }
}

fn all_agree_with_cpu<B: MemberBackend>(members: &Members<B>) -> Result<bool, Cause> {
    for member in members.own() {
        if !members.guard(|| update::agrees_with_cpu(member))?? {
            log::warn!(
                "offloaded state is updated on the devices, since member {} rounds otherwise than \
                 the CPU",
                member.index
            );
            return Ok(false);
        }
    }
    Ok(true)
}
