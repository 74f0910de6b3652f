//! Which of one member's blocks are on its device: what leaves, and what is loaded ahead.
//!
//! The window says which blocks each step needs. The state whose next use is furthest away leaves
//! first. Of the state that the window does not use, the most recently used is assumed to be needed
//! last, since training goes through it in cycles. Activations leave only when an op would exceed the
//! limit.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use burn_shard_kernels::MemberBackend;
use rustc_hash::FxHashMap;

use super::{
    block::{MemoryBlock, Parked, Place},
    movers::{Crew, Delivery, Move, Movers},
};
use crate::{
    error::Cause,
    member::{Member, Shard, ledger::Allocation},
};

/// Loads run ahead by this fraction of the member's bytes, which is a layer or two, within the two
/// limits below. Writes may lag by about as much.
const AHEAD_DIVISOR: u64 = 32;
const MAX_AHEAD_BYTES: u64 = 64 << 20;
const AHEAD_DIVISOR_OF_LIMIT: u64 = 16;
/// A smaller block costs a call of the disk, and frees next to nothing.
const SMALL_BYTES: u64 = 64 << 10;

pub(super) struct Residents<B: MemberBackend> {
    pub member: Member<B>,
    /// This member's share of the memory limit.
    pub limit: Option<u64>,
    /// Without one, nothing can leave.
    crew: Option<Arc<Crew>>,
    movers: Movers<B>,
    /// The blocks on the device, by the address of their entry in the ledger.
    blocks: FxHashMap<usize, Weak<MemoryBlock<B>>>,
    /// The blocks that each coming step uses.
    agenda: BTreeMap<u64, Vec<Weak<MemoryBlock<B>>>>,
    now: u64,
    /// The last step whose blocks are wanted on the device already.
    horizon: u64,
    /// The first failed write or load that is yet to be reported.
    pub failure: Option<Cause>,
}

/// Why a step cannot run.
pub(super) enum Refusal {
    /// It needs this many bytes at once.
    NoRoom(u64),
    Failed(Cause),
}

impl<B: MemberBackend> Residents<B> {
    pub fn new(member: Member<B>, limit: Option<u64>, crew: Option<Arc<Crew>>) -> Self {
        Self {
            member,
            limit,
            crew,
            movers: Movers::new(),
            blocks: FxHashMap::default(),
            agenda: BTreeMap::new(),
            now: 0,
            horizon: 0,
            failure: None,
        }
    }

    /// Takes a shard in. A view of a parked shard joins that one's block.
    pub fn park(&mut self, shard: Shard<B>, is_state: bool) -> Parked<B> {
        let allocation = shard.allocation;
        let (memory, strided) = B::take_apart(shard.tensor);
        let key = address(&allocation);
        let viewed = self.blocks.get(&key).and_then(Weak::upgrade);
        let block = viewed.unwrap_or_else(|| {
            let bytes = allocation.buffer.bytes;
            let block = MemoryBlock::new(&self.member, bytes, Place::Device(memory, allocation));
            self.blocks.insert(key, Arc::downgrade(&block));
            block
        });
        let mut status = block.status();
        status.is_state |= is_state;
        status.last_use = self.now;
        drop(status);
        Parked { block, strided }
    }

    pub fn expect(&mut self, block: &Arc<MemoryBlock<B>>, step: u64) {
        let mut status = block.status();
        status.uses.retain(|step| *step >= self.now);
        if !status.uses.contains(&step) {
            status.uses.push(step);
            let blocks = self.agenda.entry(step).or_default();
            blocks.push(Arc::downgrade(block));
        }
    }

    pub fn turn_to(&mut self, step: u64) {
        self.now = step;
        self.agenda = self.agenda.split_off(&step);
    }

    /// Begins the writes and loads that this step and the next ones call for, and waits for none. The
    /// step's own results will take `growth` bytes.
    pub fn advance(&mut self, growth: u64) {
        while let Some(ended) = self.movers.poll() {
            self.receive(ended);
        }
        let Some(crew) = self.crew.clone() else {
            return;
        };
        let wanted = self.look_ahead();
        let coming: u64 = wanted.iter().map(|block| block.bytes).sum();
        let excess = self.limit.map_or(u64::MAX, |limit| {
            let planned = self.taken() + coming + growth + self.ahead();
            planned.saturating_sub(limit.saturating_add(self.movers.writing))
        });
        self.evict(excess, false);
        for block in wanted {
            if !self.has_room_for(block.bytes + growth) {
                break;
            }
            self.movers.load(&crew, &block);
        }
    }

    /// Waits until this step's blocks are on the device, with room for its results. A write or a load
    /// that it waits for may fail once.
    pub fn wait_for_room(&mut self, growth: u64) -> Result<(), Refusal> {
        let inputs = self.agenda.get(&self.now).into_iter().flatten();
        let inputs: Vec<_> = inputs.filter_map(Weak::upgrade).collect();
        let mut has_failed = false;
        loop {
            let missing = inputs.iter().filter(|block| block.status().needs_load());
            let missing: u64 = missing.map(|block| block.bytes).sum();
            let needed = self.taken() + missing + growth;
            let lack = match self.limit {
                Some(limit) => needed.saturating_sub(limit),
                None => self.movers.writing.saturating_sub(2 * self.ahead()),
            };
            if lack == 0 && missing == 0 && !inputs.iter().any(|block| block.status().is_moving) {
                for block in &inputs {
                    block.status().last_use = self.now;
                }
                return Ok(());
            }
            if !self.evict(lack.saturating_sub(self.movers.writing), true) {
                let ended = self.movers.wait().ok_or(Refusal::NoRoom(needed))?;
                let is_input = |block| ended.block.as_ptr() == Arc::as_ptr(block);
                if let Err(cause) = &ended.result
                    && (lack > 0 || inputs.iter().any(is_input))
                    && std::mem::replace(&mut has_failed, true)
                {
                    let refusal = Refusal::Failed(cause.clone());
                    self.receive(ended);
                    return Err(refusal);
                }
                self.receive(ended);
            }
            self.advance(growth);
        }
    }

    /// Waits for the moves that are under way.
    pub fn settle(&mut self) {
        while let Some(ended) = self.movers.wait() {
            self.receive(ended);
        }
    }

    pub fn has_room_for(&self, bytes: u64) -> bool {
        self.limit.is_none_or(|limit| self.taken() + bytes <= limit)
    }

    fn taken(&self) -> u64 {
        self.member.ledger.report().held_bytes + self.movers.loading
    }

    fn ahead(&self) -> u64 {
        let report = self.member.ledger.report();
        let share = (report.held_bytes + report.offloaded_bytes) / AHEAD_DIVISOR;
        let room = self.limit.unwrap_or(u64::MAX) / AHEAD_DIVISOR_OF_LIMIT;
        share.min(room).min(MAX_AHEAD_BYTES)
    }

    /// Moves the horizon, and gives the blocks to load before it, in the order of their uses.
    fn look_ahead(&mut self) -> Vec<Arc<MemoryBlock<B>>> {
        let ahead = self.ahead();
        let mut wanted = Vec::new();
        let mut bytes = 0;
        self.horizon = self.now;
        for (&step, blocks) in &self.agenda {
            if bytes > ahead {
                break;
            }
            self.horizon = step;
            for block in blocks.iter().filter_map(Weak::upgrade) {
                let status = block.status();
                if status.next_use(self.now) != step {
                    continue;
                }
                if step > self.now && (status.is_state || status.is_away()) {
                    bytes += block.bytes;
                }
                if status.needs_load() {
                    wanted.push(block.clone());
                }
            }
        }
        wanted
    }

    /// Has `bytes` of the state beyond the horizon leave, or if it is urgent, of whatever this step does
    /// not use. Returns whether any memory is free already, without a write.
    fn evict(&mut self, mut bytes: u64, is_urgent: bool) -> bool {
        let Some(crew) = self.crew.clone().filter(|_| bytes > 0) else {
            return false;
        };
        let kept_until = if is_urgent { self.now } else { self.horizon };
        let mut candidates = Vec::new();
        self.blocks.retain(|_, block| {
            let Some(block) = block.upgrade() else {
                return false;
            };
            let status = block.status();
            let next_use = status.next_use(self.now);
            let may_leave = next_use > kept_until && (status.is_state || is_urgent);
            if may_leave && status.can_leave() && block.bytes > 0 {
                // Beyond the window, the next use is a guess. State is used in cycles, so what has
                // just been used has longest to wait. Activations are a stack.
                let guess = match status.is_state {
                    true => status.last_use,
                    false => u64::MAX - status.last_use,
                };
                let rank = (block.bytes >= SMALL_BYTES, next_use, status.is_state, guess);
                candidates.push((rank, block.clone()));
            }
            true
        });
        candidates.sort_unstable_by_key(|(rank, _)| Reverse(*rank));

        let mut has_freed = false;
        for (_, block) in candidates {
            if bytes == 0 {
                break;
            }
            bytes = bytes.saturating_sub(block.bytes);
            if block.status().spill.is_some() {
                self.release(&block);
                has_freed = true;
            } else {
                self.movers.write(&crew, &block);
            }
        }
        has_freed
    }

    /// Frees the memory of a block that has a spill.
    fn release(&mut self, block: &MemoryBlock<B>) {
        let away = Place::Away(self.member.ledger.offload(block.bytes));
        if let Place::Device(_, allocation) = std::mem::replace(&mut block.status().place, away) {
            self.blocks.remove(&address(&allocation));
        }
    }

    /// A block whose move has failed stays where it was.
    fn receive(&mut self, ended: Move<B>) {
        if let Err(cause) = &ended.result {
            self.failure.get_or_insert_with(|| cause.clone());
        }
        let Some(block) = ended.block.upgrade() else {
            return;
        };
        let mut status = block.status();
        status.is_moving = false;
        match ended.result {
            Ok(Delivery::InTier(spill)) => {
                status.spill = Some(spill);
                if status.can_leave() && status.next_use(self.now) > self.horizon {
                    drop(status);
                    self.release(&block);
                }
            }
            Ok(Delivery::OnDevice(memory)) => {
                let buffer = B::buffer_of(&memory);
                let allocation = self.member.ledger.allocate(buffer, status.role);
                let key = address(&allocation);
                self.blocks.insert(key, Arc::downgrade(&block));
                status.place = Place::Device(memory, allocation);
            }
            Err(_) => {}
        }
    }
}

fn address(allocation: &Arc<Allocation>) -> usize {
    Arc::as_ptr(allocation).addr()
}
