//! The side channel. Both ends of the connection are in one process, so a custom op carries only a
//! ticket, and the request stays in memory.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
};

use burn::{
    backend::ir::{OperationIr, TensorId, TensorIr},
    tensor::TensorData,
};
use burn_shard_backend::{Control, Error};
use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce};

/// The id of the custom op that carries a [`MeshRequest`]'s ticket.
pub(super) const REQUEST: &str = "Request";

const MAX_BACKLOG: usize = 32;

/// A tensor's value on its way from one mesh to another.
pub(super) type Handover = Arc<OnceLock<Result<TensorData, Error>>>;

/// Gets the backend, and the inputs and outputs of its op under the backend's ids.
type EngineCall = Box<dyn FnOnce(&dyn Control, &[TensorIr]) + Send>;

pub(super) enum MeshRequest {
    Call(EngineCall),
    /// Ops, taken out of their message.
    Run(Vec<OperationIr>),
    /// Burn's `from_data`, taken out of its message.
    Register(TensorId, TensorData),
    /// Does the work of one of Burn's reads, and leaves the result under this id.
    PrepareRead(TensorId),
    /// The two halves of Burn's `to_device` between meshes.
    Send(Handover),
    Receive(TensorId, Handover),
}

#[derive(Clone, Default)]
pub(super) struct Mailbox {
    slots: Arc<Mutex<Slots>>,
    taken: Arc<Notify>,
    /// Why the connection is to end.
    pub breakage: Arc<SetOnce<String>>,
}

#[derive(Default)]
struct Slots {
    tickets: u64,
    requests: HashMap<u64, MeshRequest>,
}

impl Mailbox {
    pub fn post(&self, request: MeshRequest) -> u64 {
        let mut slots = self.slots.lock();
        slots.tickets += 1;
        let ticket = slots.tickets;
        slots.requests.insert(ticket, request);
        ticket
    }

    pub fn take(&self, ticket: u64) -> Option<MeshRequest> {
        let request = self.slots.lock().requests.remove(&ticket);
        self.taken.notify_one();
        request
    }

    /// Waits while the server is far behind with the ops and the data that were taken out of messages.
    /// Those do not fill the socket, so nothing else would hold back a program that never reads.
    pub async fn until_there_is_room(&self) {
        while self.backlog() >= MAX_BACKLOG {
            self.taken.notified().await;
        }
    }

    fn backlog(&self) -> usize {
        let is_taken_out =
            |r: &&MeshRequest| matches!(r, MeshRequest::Run(_) | MeshRequest::Register(..));
        let slots = self.slots.lock();
        slots.requests.values().filter(is_taken_out).count()
    }

    /// Has the relay close the connection, which fails every read and sync from now on.
    pub fn break_off(&self, cause: String) {
        let _ = self.breakage.set(cause);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn there_is_no_room_until_the_server_takes_some_of_a_backlog() {
        let mailbox = Mailbox::default();
        let post = |_| mailbox.post(MeshRequest::Run(Vec::new()));
        let tickets: Vec<_> = (0..MAX_BACKLOG).map(post).collect();
        // The relay has yet to see the op of this one.
        mailbox.post(MeshRequest::Call(Box::new(|_, _| {})));

        let mut waiting = Box::pin(mailbox.until_there_is_room());
        assert!(waiting.as_mut().now_or_never().is_none());
        mailbox.take(tickets[0]);
        assert!(waiting.now_or_never().is_some());
    }
}
