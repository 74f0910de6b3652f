//! An allocation that may leave its device, and the shards that view it.

use std::sync::Arc;

use burn_backend::{DType, TensorData};
use burn_shard_kernels::{MemberBackend, Strided};
use parking_lot::{Mutex, MutexGuard};

use super::tier::Spill;
use crate::{
    error::Cause,
    member::{
        Fetch, Member, Shard,
        ledger::{Absence, Allocation},
    },
    observe::Role,
};

/// A shard between the instruction that made it and those that use it.
#[derive(Clone)]
pub(crate) struct Parked<B: MemberBackend> {
    pub(super) block: Arc<MemoryBlock<B>>,
    pub(super) strided: Strided,
}

/// Its bytes never change: an op can write over them only after the block is gone. So a block is
/// written to its tier at most once, and can then be evicted without a write.
pub(super) struct MemoryBlock<B: MemberBackend> {
    pub member: Member<B>,
    pub bytes: u64,
    status: Mutex<Status<B>>,
}

pub(super) struct Status<B: MemberBackend> {
    pub place: Place<B>,
    /// There is one at least while the block is away.
    pub spill: Option<Spill>,
    /// Whether it is being written or loaded.
    pub is_moving: bool,
    /// Whether it holds a weight, a gradient or optimizer state, rather than an activation.
    pub is_state: bool,
    /// The role that the ledger gives it when it comes back to the device.
    pub role: Role,
    /// The steps in the window that use it.
    pub uses: Vec<u64>,
    pub last_use: u64,
}

pub(super) enum Place<B: MemberBackend> {
    Device(B::Memory, Arc<Allocation>),
    Away(#[expect(dead_code, reason = "it is held for its drop")] Absence),
}

impl<B: MemberBackend> MemoryBlock<B> {
    /// A block of state that has never been on the device.
    pub fn away(member: &Member<B>, bytes: u64, spill: Spill) -> Arc<Self> {
        let block = Self::new(member, bytes, Place::Away(member.ledger.offload(bytes)));
        block.status().spill = Some(spill);
        block.status().is_state = true;
        block
    }

    pub fn new(member: &Member<B>, bytes: u64, place: Place<B>) -> Arc<Self> {
        Arc::new(Self {
            member: member.clone(),
            bytes,
            status: Mutex::new(Status {
                place,
                spill: None,
                is_moving: false,
                is_state: false,
                role: Role::Buffers,
                uses: Vec::new(),
                last_use: 0,
            }),
        })
    }

    /// Returns its copy on the device and its copy in the tier, of which it has one at least.
    pub fn copies(&self) -> (Option<B::Memory>, Option<Spill>) {
        let status = self.status();
        match &status.place {
            Place::Device(memory, _) => (Some(memory.clone()), status.spill.clone()),
            Place::Away(_) => (None, status.spill.clone()),
        }
    }

    pub fn status(&self) -> MutexGuard<'_, Status<B>> {
        self.status.lock()
    }
}

impl<B: MemberBackend> Status<B> {
    pub fn is_away(&self) -> bool {
        matches!(self.place, Place::Away(_))
    }

    pub fn needs_load(&self) -> bool {
        self.is_away() && !self.is_moving
    }

    /// Whether leaving the device would free its memory, which a transfer or a recipe may hold too.
    pub fn can_leave(&self) -> bool {
        match &self.place {
            Place::Device(_, allocation) => !self.is_moving && Arc::strong_count(allocation) == 1,
            Place::Away(_) => false,
        }
    }

    /// `u64::MAX` if it is beyond the window.
    pub fn next_use(&self, now: u64) -> u64 {
        let later = self.uses.iter().copied().filter(|step| *step >= now);
        later.min().unwrap_or(u64::MAX)
    }
}

impl<B: MemberBackend> Parked<B> {
    pub fn member(&self) -> usize {
        self.block.member.index
    }

    pub fn set_role(&self, role: Role) {
        let mut status = self.block.status();
        status.role = role;
        if let Place::Device(_, allocation) = &status.place {
            allocation.set_role(role);
        }
    }

    pub fn is_on_device(&self) -> bool {
        !self.block.status().is_away()
    }

    /// Whether a kernel could write over it.
    pub fn is_writable(&self) -> bool {
        self.is_alone() && self.strided.dtype == DType::F32
    }

    /// Whether it is all of its block, and the block's only holder.
    pub fn is_alone(&self) -> bool {
        Arc::strong_count(&self.block) == 1 && self.is_dense()
    }

    pub(super) fn is_dense(&self) -> bool {
        self.strided.fills(self.block.bytes as usize)
    }

    /// Returns the shard, whose block must be on its device. An op may write over a block's last shard.
    pub fn unpark(self) -> Shard<B> {
        let member = &self.block.member;
        let Place::Device(memory, allocation) = &self.block.status().place else {
            unreachable!("the inputs of a step are brought first");
        };
        let tensor = B::put_together(memory.clone(), &self.strided, &member.device);
        Shard {
            tensor,
            member: member.index,
            allocation: allocation.clone(),
        }
    }

    /// Reads the elements wherever they are, on any thread, and takes no room on the device.
    pub fn read(&self, fetch: Fetch<B>) -> Result<TensorData, Cause> {
        let member = &self.block.member;
        let (memory, spill) = self.block.copies();
        if let Some(memory) = memory {
            let tensor = B::put_together(memory, &self.strided, &member.device);
            return fetch(tensor, member.index);
        }
        let spill = spill.expect("a block that is away has a spill");
        member.ledger.count_read(self.block.bytes);
        Ok(self.strided.read(spill.read(self.block.bytes as usize)?))
    }
}
