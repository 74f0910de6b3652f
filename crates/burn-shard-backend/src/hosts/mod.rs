//! A mesh of several processes, its *hosts*.
//!
//! Every host has an engine that knows all the members, and holds the shards of its own. Rank 0 passes
//! on each call of its engine as a command, so all plan the same programs and schedule the same
//! collectives, and no message describes a transfer. Nothing that only one host knows, such as a
//! failure or the bytes that it holds, may therefore decide a placement, a bucket's size or the order
//! of a window.
//!
//! The backend sees only a [`Network`], and does not depend on MPI.

mod greeting;
mod network;
mod offer;
mod pieces;
mod source;

use std::{fmt::Display, iter, mem, ops::Range, sync::Arc};

use burn_shard_kernels::Peers;
pub use greeting::Greeting;
pub use network::{Lane, Message, Network, launched_ranks};
pub(crate) use offer::Offer;
use parking_lot::Mutex;
pub(crate) use pieces::Snapshots;
pub use pieces::{Claim, HeldPiece};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
pub use source::Source;

use crate::error::{Cause, Error};

/// The other hosts plan one batch of commands while rank 0 collects the next.
const COMMANDS_IN_A_BATCH: usize = 64;

/// The processes that share a mesh, as one of them sees them.
pub struct Hosts {
    network: Box<dyn Network>,
    /// Each rank's greeting.
    greetings: Vec<Greeting>,
    /// The commands that are yet to be sent.
    batch: Mutex<Commands>,
}

/// Encoded commands, end to end.
#[derive(Default)]
struct Commands {
    count: usize,
    bytes: Vec<u8>,
}

impl Hosts {
    /// Waits until every process has called this.
    pub fn meet(network: Box<dyn Network>, own: Greeting) -> Result<Self, Error> {
        let mut hosts = Self {
            network,
            greetings: Vec::new(),
            batch: Mutex::default(),
        };
        hosts.broadcast(Lane::Answers, &own);
        let greeting = |rank| match rank == hosts.rank() {
            true => own.clone(),
            false => hosts.receive(rank, Lane::Answers),
        };
        hosts.greetings = (0..hosts.count()).map(greeting).collect();
        for (rank, greeting) in hosts.greetings.iter().enumerate() {
            greeting.check(&hosts.greetings[0], hosts.name(rank))?;
        }
        Ok(hosts)
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.network.rank()
    }

    /// The members of all hosts.
    pub fn members(&self) -> usize {
        self.members_of(self.count() - 1).end
    }

    pub(crate) fn count(&self) -> usize {
        self.network.ranks()
    }

    pub(crate) fn others(&self) -> impl Iterator<Item = usize> {
        (0..self.count()).filter(|rank| *rank != self.rank())
    }

    pub(crate) fn members_of(&self, rank: usize) -> Range<usize> {
        let first = self.greetings[..rank].iter().map(|host| host.members).sum();
        first..first + self.greetings[rank].members
    }

    /// The members of the host that has most.
    pub(crate) fn most_members(&self) -> usize {
        let counts = self.greetings.iter().map(|host| host.members);
        counts.max().expect("there is a host")
    }

    fn name(&self, rank: usize) -> String {
        format!("{} (rank {rank})", self.greetings[rank].name)
    }

    /// A failure that another host has told of.
    pub(crate) fn failure_on(&self, rank: usize, message: String) -> Cause {
        Cause::Host {
            host: self.name(rank),
            message,
        }
    }

    /// On rank 0, queues a command for the others.
    pub(crate) fn announce<C: Serialize>(&self, command: impl FnOnce() -> C) {
        if self.rank() > 0 {
            return;
        }
        let mut batch = self.batch.lock();
        rmp_serde::encode::write(&mut batch.bytes, &Some(command()))
            .expect("a command is plain data");
        batch.count += 1;
        if batch.count >= COMMANDS_IN_A_BATCH {
            drop(batch);
            self.send_commands();
        }
    }

    /// Sends the queued commands. Call it before any work in which the others have a part.
    pub(crate) fn send_commands(&self) {
        let mut batch = mem::take(&mut *self.batch.lock());
        if batch.count > 0 {
            rmp_serde::encode::write(&mut batch.bytes, &None::<()>).expect("this ends the batch");
            self.broadcast_bytes(Lane::Commands, &(Arc::new(batch.bytes) as Message));
        }
    }

    /// On any other rank, waits for the next batch of commands, which may take any time.
    pub(crate) fn wait_for_commands<C: DeserializeOwned>(&self) -> Vec<C> {
        let batch = self.network.receive(0, Lane::Commands, false);
        let mut decoder = rmp_serde::Deserializer::from_read_ref(&batch[..]);
        let next = || Option::deserialize(&mut decoder).expect("all hosts run one build");
        iter::from_fn(next).collect()
    }

    /// On rank 0, the others' answers to a command, in the order of their ranks.
    pub(crate) fn answers<T: DeserializeOwned>(&self) -> Result<Vec<T>, Cause> {
        self.send_commands();
        let answer = |rank| {
            let answer: Result<T, String> = self.receive(rank, Lane::Answers);
            answer.map_err(|message| self.failure_on(rank, message))
        };
        // Every answer is taken, also after a failure.
        let answers: Vec<_> = self.others().map(answer).collect();
        answers.into_iter().collect()
    }

    /// On any other rank, answers a command.
    pub(crate) fn answer(&self, answer: Result<impl Serialize, impl Display>) {
        self.send(0, Lane::Answers, &answer.map_err(|error| error.to_string()));
    }

    /// Fails on every host if it has failed on any.
    pub(crate) fn agree<T>(&self, own: Result<T, Error>) -> Result<T, Error> {
        if self.rank() > 0 {
            self.answer(own.as_ref().map(drop));
            let verdict: Result<(), String> = self.receive(0, Lane::Answers);
            verdict.map_err(|message| Error::Device(self.failure_on(0, message)))?;
            return own;
        }
        let others = self.answers::<()>().map_err(Error::Device);
        let verdict = own.and_then(|value| others.map(|_| value));
        let told = verdict.as_ref().map(drop).map_err(Error::to_string);
        self.broadcast(Lane::Answers, &told);
        verdict
    }

    pub(crate) fn send(&self, to: usize, lane: Lane, message: &impl Serialize) {
        self.network.send(to, lane, encode(message));
    }

    /// Sends bytes as they are. Encoding and decoding would each copy a large tensor.
    pub(crate) fn send_bytes(&self, to: usize, lane: Lane, bytes: Message) {
        self.network.send(to, lane, bytes);
    }

    pub(crate) fn receive_bytes(&self, from: usize, lane: Lane) -> Vec<u8> {
        self.network.receive(from, lane, true)
    }

    fn broadcast(&self, lane: Lane, message: &impl Serialize) {
        self.broadcast_bytes(lane, &encode(message));
    }

    fn broadcast_bytes(&self, lane: Lane, message: &Message) {
        for rank in self.others() {
            self.network.send(rank, lane, message.clone());
        }
    }

    /// Waits for a message that is due.
    pub(crate) fn receive<T: DeserializeOwned>(&self, from: usize, lane: Lane) -> T {
        decode(&self.receive_bytes(from, lane))
    }
}

impl Peers for Hosts {
    fn own(&self) -> Range<usize> {
        self.members_of(self.rank())
    }

    fn members(&self) -> usize {
        self.members()
    }

    fn all(&self, own: bool) -> bool {
        if self.rank() > 0 {
            self.answer(Ok::<_, Error>(own));
            return self.receive(0, Lane::Answers);
        }
        let others = self.answers::<bool>().expect("the answer is yes or no");
        let all = own && others.into_iter().all(|other| other);
        self.broadcast(Lane::Answers, &all);
        all
    }

    fn of_first(&self, own: Vec<u8>) -> Vec<u8> {
        if self.rank() > 0 {
            return self.receive(0, Lane::Answers);
        }
        self.broadcast(Lane::Answers, &own);
        own
    }
}

fn decode<T: DeserializeOwned>(message: &[u8]) -> T {
    rmp_serde::from_slice(message).expect("all hosts run one build")
}

fn encode(message: &impl Serialize) -> Message {
    Arc::new(rmp_serde::to_vec(message).expect("a message is plain data"))
}
