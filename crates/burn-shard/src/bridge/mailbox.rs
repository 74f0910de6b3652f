//! The side channel. Both ends of the connection are in one process, so a custom op carries only a
//! ticket, and the request and its reply stay in memory.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
};

use burn::{
    backend::ir::{OperationIr, TensorId},
    tensor::TensorData,
};
use burn_shard_backend::{Generator, Pieces, Placement, Target};

use crate::Error;

/// The id of the custom op that carries a [`Request`]'s ticket.
pub(super) const REQUEST: &str = "Request";

/// A tensor's value on its way from one mesh to another.
pub(super) type Parcel = Arc<OnceLock<Result<TensorData, burn_shard_backend::Error>>>;

pub(super) enum Request {
    Upload(TensorData),
    Download,
    Placement,
    Place(Target),
    /// Gets no reply.
    PlaceLater(Target),
    /// For each input, where it goes if it is deferred. Gets no reply.
    PlaceDeferredLater(Vec<Target>),
    /// Ops, taken out of their message. Gets no reply.
    Run(Vec<OperationIr>),
    /// Burn's `from_data`, taken out of its message. Gets no reply.
    Register(TensorId, TensorData),
    /// Does the work of one of Burn's reads, and leaves the result under this id. Gets no reply.
    PrepareRead(TensorId),
    /// The first half of Burn's `to_device` between two meshes. Gets no reply.
    Send(Parcel),
    /// The second half. Gets no reply.
    Receive(TensorId, Parcel),
    /// Gives the thread that runs the ops a pool of its own.
    StartPool,
    Pieces,
    /// Gets no reply.
    GeneratorLater(Box<dyn FnOnce(&mut Generator) + Send>),
}

pub(super) enum Reply {
    Done,
    Data(TensorData),
    Placement(Placement),
    Pieces(Vec<Result<Pieces, Error>>),
}

#[derive(Clone, Default)]
pub(super) struct Mailbox(Arc<Mutex<Slots>>);

#[derive(Default)]
struct Slots {
    tickets: u64,
    requests: HashMap<u64, Request>,
    replies: HashMap<u64, Result<Reply, Error>>,
}

impl Mailbox {
    pub fn post(&self, request: Request) -> u64 {
        let mut slots = self.slots();
        slots.tickets += 1;
        let ticket = slots.tickets;
        slots.requests.insert(ticket, request);
        ticket
    }

    pub fn take(&self, ticket: u64) -> Option<Request> {
        self.slots().requests.remove(&ticket)
    }

    pub fn answer(&self, ticket: u64, reply: Result<Reply, Error>) {
        self.slots().replies.insert(ticket, reply);
    }

    /// Ends the ticket, whether or not it was answered.
    pub fn collect(&self, ticket: u64) -> Option<Result<Reply, Error>> {
        let mut slots = self.slots();
        slots.requests.remove(&ticket);
        slots.replies.remove(&ticket)
    }

    fn slots(&self) -> MutexGuard<'_, Slots> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
