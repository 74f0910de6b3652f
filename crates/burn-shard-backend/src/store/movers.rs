//! The threads that write and load one member's blocks while it computes.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Weak,
        mpsc::{Receiver, Sender, channel},
    },
};

use burn_backend::StreamId;
use burn_shard_kernels::MemberBackend;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::{
    block::{MemoryBlock, Place},
    tier::{Spill, Tier},
};
use crate::{error::Cause, member::ledger::Allocation};

/// A tier, with threads that all members share. Loads have their own, so none waits behind a write.
pub(super) struct Crew {
    pub tier: Tier,
    stream: StreamId,
    loaders: ThreadPool,
    writers: ThreadPool,
}

impl Crew {
    pub fn new(tier: Tier, stream: StreamId, members: usize) -> Result<Self, Cause> {
        let pool = |name: &'static str| {
            let builder = ThreadPoolBuilder::new().num_threads(members.clamp(2, 8));
            let builder = builder.thread_name(move |index| format!("burn-shard-{name}-{index}"));
            let refused = Cause::Refused("there are no threads for offloading");
            builder.build().map_err(|_| refused)
        };
        Ok(Self {
            tier,
            stream,
            loaders: pool("load")?,
            writers: pool("write")?,
        })
    }
}

pub(super) struct Movers<B: MemberBackend> {
    /// The bytes of the loads that are under way, and of the writes.
    pub loading: u64,
    pub writing: u64,
    sender: Sender<Move<B>>,
    receiver: Receiver<Move<B>>,
}

/// A write or a load that has ended. Its block may be gone by then.
pub(super) struct Move<B: MemberBackend> {
    pub block: Weak<MemoryBlock<B>>,
    pub result: Result<Delivery<B>, Cause>,
    bytes: u64,
    /// What a write reads stays on the ledger until then.
    source: Option<Arc<Allocation>>,
}

pub(super) enum Delivery<B: MemberBackend> {
    InTier(Spill),
    OnDevice(B::Memory),
}

impl<B: MemberBackend> Movers<B> {
    pub fn new() -> Self {
        let (sender, receiver) = channel();
        Self {
            loading: 0,
            writing: 0,
            sender,
            receiver,
        }
    }

    /// Begins to copy a block from its device to the tier.
    pub fn write(&mut self, crew: &Crew, block: &Arc<MemoryBlock<B>>) {
        let mut status = block.status();
        let Place::Device(memory, allocation) = &status.place else {
            unreachable!("only what is on the device is written");
        };
        let memory = memory.clone();
        let source = Some(allocation.clone());
        status.is_moving = true;
        self.writing += block.bytes;
        block.member.ledger.count_written(block.bytes);

        let member = block.member.clone();
        let tier = crew.tier.clone();
        let write = move || tier.write(member.to_host(memory)?).map(Delivery::InTier);
        let job = self.job(crew, block, source, write);
        crew.writers.spawn_fifo(job);
    }

    /// Begins to copy a block that is away to its device.
    pub fn load(&mut self, crew: &Crew, block: &Arc<MemoryBlock<B>>) {
        let mut status = block.status();
        let spill = status.spill.clone().expect("it is away");
        status.is_moving = true;
        self.loading += block.bytes;
        block.member.ledger.count_read(block.bytes);

        let member = block.member.clone();
        let len = block.bytes as usize;
        let load = move || member.load(spill.read(len)?).map(Delivery::OnDevice);
        crew.loaders.spawn_fifo(self.job(crew, block, None, load));
    }

    fn job<F: FnOnce() -> Result<Delivery<B>, Cause> + Send + 'static>(
        &self,
        crew: &Crew,
        block: &Arc<MemoryBlock<B>>,
        source: Option<Arc<Allocation>>,
        work: F,
    ) -> impl FnOnce() + Send + use<B, F> {
        let sender = self.sender.clone();
        let stream = crew.stream;
        let bytes = block.bytes;
        let block = Arc::downgrade(block);
        move || {
            let result = catch_unwind(AssertUnwindSafe(|| stream.executes(work)));
            let result = result.unwrap_or_else(|panic| Err(Cause::of_panic(&*panic)));
            // The store may be gone.
            let _ = sender.send(Move {
                block,
                result,
                bytes,
                source,
            });
        }
    }

    /// A move that has ended, if one has.
    pub fn poll(&mut self) -> Option<Move<B>> {
        let ended = self.receiver.try_recv().ok()?;
        Some(self.count(ended))
    }

    /// The next move to end, unless none is under way.
    pub fn wait(&mut self) -> Option<Move<B>> {
        if self.loading + self.writing == 0 {
            return None;
        }
        let ended = self.receiver.recv().expect("this holds a sender");
        Some(self.count(ended))
    }

    fn count(&mut self, mut ended: Move<B>) -> Move<B> {
        match ended.source.take() {
            Some(_) => self.writing -= ended.bytes,
            None => self.loading -= ended.bytes,
        }
        ended
    }
}
