//! The elements of a value, which an instruction in the window may be yet to make.

use std::sync::{Arc, OnceLock};

use burn_shard_kernels::MemberBackend;

use crate::{
    comm::Transfer,
    error::Error,
    member::Shard,
    store::{Parked, ParkedShards},
    tensor::Content,
};

/// Its clones keep the elements alive. The last one to be used gives them up, so that an op may
/// write over them.
#[derive(Clone)]
pub(crate) struct Promise<B: MemberBackend>(Arc<Cell<B>>);

struct Cell<B: MemberBackend> {
    /// The place in the window of the instruction that fills the slot.
    producer: usize,
    slot: OnceLock<Result<Slot<B>, Arc<Error>>>,
}

#[derive(Clone)]
pub(super) enum Slot<B: MemberBackend> {
    Held(Content<B>),
    /// An operand that each member takes just before it computes. So on a CPU, only the members that
    /// are at work hold a gathered weight.
    Arriving(Transfer<B>),
}

impl<B: MemberBackend> Promise<B> {
    pub fn ready(content: Content<B>) -> Self {
        let promise = Self::new(0);
        promise.keep(Ok(Slot::Held(content)));
        promise
    }

    pub(super) fn new(producer: usize) -> Self {
        Self(Arc::new(Cell {
            producer,
            slot: OnceLock::new(),
        }))
    }

    pub fn is_pending(&self) -> bool {
        self.0.slot.get().is_none()
    }

    pub fn failure(&self) -> Option<Error> {
        Some(Error::clone(self.0.slot.get()?.as_ref().err()?))
    }

    /// Whether nothing else holds a member's shard, on a mesh that has a store.
    pub fn is_alone_on(&self, member: usize) -> bool {
        let shard = self.parked().and_then(|shards| shards[member].as_ref());
        Arc::strong_count(&self.0) == 1 && shard.is_none_or(Parked::is_alone)
    }

    /// Tells live values apart.
    pub(super) fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    pub(super) fn parked(&self) -> Option<&ParkedShards<B>> {
        self.0.slot.get()?.as_ref().ok()?.parked()
    }

    /// The instruction that it waits for, if any.
    pub(super) fn producer(&self) -> Option<usize> {
        self.is_pending().then_some(self.0.producer)
    }

    pub(super) fn keep(&self, slot: Result<Slot<B>, Arc<Error>>) {
        assert!(self.0.slot.set(slot).is_ok(), "a value is made once");
    }

    pub(super) fn take(self) -> Result<Slot<B>, Arc<Error>> {
        let slot = match Arc::try_unwrap(self.0) {
            Ok(last) => last.slot.into_inner(),
            Err(shared) => shared.slot.get().cloned(),
        };
        slot.expect("a value is made before it is used")
    }

    /// The elements of a tensor, once it is not pending.
    pub fn into_content(self) -> Result<Content<B>, Arc<Error>> {
        self.take().map(Slot::into_content)
    }
}

impl<B: MemberBackend> Slot<B> {
    pub fn shards(shards: Vec<Option<Shard<B>>>) -> Self {
        Self::Held(Content::Shards(shards))
    }

    pub fn parked(&self) -> Option<&ParkedShards<B>> {
        match self {
            Self::Held(Content::Parked(shards)) => Some(shards),
            _ => None,
        }
    }

    /// Turns parked shards, which the store has brought to their devices, into ordinary ones.
    pub fn unparked(self) -> Self {
        match self {
            Self::Held(Content::Parked(shards)) => {
                let shards = shards.into_iter().map(|shard| shard.map(Parked::unpark));
                Self::shards(shards.collect())
            }
            other => other,
        }
    }

    pub fn into_content(self) -> Content<B> {
        match self {
            Self::Held(content) => content,
            Self::Arriving(_) => unreachable!("only operands arrive late"),
        }
    }

    pub fn into_shards(self) -> Vec<Option<Shard<B>>> {
        match self.into_content() {
            Content::Shards(shards) => shards,
            _ => unreachable!("a value is built or brought before it is used so"),
        }
    }
}
