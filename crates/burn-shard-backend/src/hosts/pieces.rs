//! The pieces of a checkpoint that other hosts hold. They are written beside the mesh's work: by their
//! host if it sees the folder, and else by rank 0, which fetches one at a time.

use std::{
    collections::HashMap,
    fmt, io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    thread,
};

use burn_backend::{ExecutionError, TensorData};
use burn_shard_format::{FileOrder, PieceBytes};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{Hosts, Lane, decode};
use crate::error::{Cause, Error};

/// What one member holds of a tensor. It keeps that value alive and unchanged until it is read.
pub enum HeldPiece {
    /// A piece that a member of this process holds.
    Here(Box<dyn FnOnce() -> Result<TensorData, ExecutionError> + Send>),
    /// A piece that a member on another host holds.
    Elsewhere(Arc<Claim>),
}

impl HeldPiece {
    /// Reads it, on any thread and while the mesh works on. Booleans come as one byte each.
    pub fn read(self) -> Result<TensorData, ExecutionError> {
        match self {
            Self::Here(read) => read(),
            Self::Elsewhere(claim) => {
                let Claim { holder, number } = &*claim;
                let data: Result<_, String> = holder.ask(&Wish::Fetch(*number));
                Ok(data.map_err(|message| holder.failure(message))?)
            }
        }
    }
}

/// What rank 0 asks of another host, which knows its pieces by their numbers.
#[derive(Serialize, Deserialize)]
enum Wish {
    Fetch(u64),
    Write(FileOrder, Vec<u64>),
    Release(u64),
}

#[derive(Serialize, Deserialize)]
struct WriteFailure {
    message: String,
    /// The operating system's, by which rank 0 knows a full disk.
    code: Option<i32>,
}

impl From<burn_shard_format::Error> for WriteFailure {
    fn from(error: burn_shard_format::Error) -> Self {
        let code = match &error {
            burn_shard_format::Error::Io { cause, .. } => cause.raw_os_error(),
            _ => None,
        };
        let message = error.to_string();
        Self { message, code }
    }
}

pub(crate) struct Snapshots {
    hosts: Arc<Hosts>,
    /// This host's pieces that rank 0 has a claim to.
    held: Arc<Mutex<HashMap<u64, HeldPiece>>>,
    next_number: u64,
    /// On rank 0, the other hosts.
    holders: Vec<Arc<Holder>>,
}

impl Snapshots {
    pub fn new(hosts: Arc<Hosts>) -> Self {
        let held = Arc::default();
        if hosts.rank() > 0 {
            let hosts = hosts.clone();
            let held = Arc::clone(&held);
            thread::spawn(move || grant_wishes(&hosts, &held));
        }
        let holder = |rank| Holder {
            hosts: hosts.clone(),
            rank,
            turn: Mutex::default(),
        };
        Self {
            holders: hosts.others().map(holder).map(Arc::new).collect(),
            hosts,
            held,
            next_number: 0,
        }
    }

    /// Takes this host's pieces of a tensor. Rank 0 gets those of all hosts, in member order.
    pub fn join(&mut self, own: Result<Vec<HeldPiece>, Error>) -> Result<Vec<HeldPiece>, Error> {
        if self.hosts.rank() > 0 {
            let numbers =
                own.map(|pieces| Vec::from_iter(pieces.into_iter().map(|p| self.hold(p))));
            // A failure is within the answer, so that rank 0 still releases the others' pieces.
            let numbers = numbers.map_err(|error| error.to_string());
            self.hosts.answer(Ok::<_, Error>(numbers));
            return Ok(Vec::new());
        }
        let answers = self.hosts.answers::<Result<Vec<u64>, String>>();
        let mut others = Vec::new();
        let mut failure = None;
        for (holder, numbers) in self.holders.iter().zip(answers.map_err(Error::Device)?) {
            let claim = |number| {
                let holder = holder.clone();
                HeldPiece::Elsewhere(Arc::new(Claim { holder, number }))
            };
            match numbers {
                Ok(numbers) => others.extend(numbers.into_iter().map(claim)),
                Err(message) => failure = Some(self.hosts.failure_on(holder.rank, message)),
            }
        }
        let pieces = own?.into_iter().chain(others).collect();
        failure.map_or(Ok(pieces), |cause| Err(Error::Device(cause)))
    }

    fn hold(&mut self, piece: HeldPiece) -> u64 {
        self.next_number += 1;
        self.held.lock().insert(self.next_number, piece);
        self.next_number
    }
}

/// Another host, as rank 0 asks it for pieces.
struct Holder {
    hosts: Arc<Hosts>,
    rank: usize,
    /// Held from a wish to its answer.
    turn: Mutex<()>,
}

impl Holder {
    fn ask<T: DeserializeOwned>(&self, wish: &Wish) -> T {
        let _turn = self.turn.lock();
        self.hosts.send(self.rank, Lane::Pieces, wish);
        self.hosts.receive(self.rank, Lane::Pieces)
    }

    fn failure(&self, message: String) -> Error {
        Error::Device(self.hosts.failure_on(self.rank, message))
    }
}

/// Keeps a piece alive on another host, from which it can be taken once.
pub struct Claim {
    holder: Arc<Holder>,
    number: u64,
}

impl Claim {
    /// Has the host of these pieces [carry out](FileOrder::carry_out) the order for their file.
    pub fn write(claims: &[&Self], order: &FileOrder) -> io::Result<Option<Vec<u64>>> {
        let numbers = claims.iter().map(|claim| claim.number).collect();
        let holder = &claims[0].holder;
        let written: Result<_, WriteFailure> = holder.ask(&Wish::Write(order.clone(), numbers));
        written.map_err(|WriteFailure { message, code }| {
            let kind = code.map(|code| io::Error::from_raw_os_error(code).kind());
            let kind = kind.unwrap_or(io::ErrorKind::Other);
            io::Error::new(kind, holder.failure(message))
        })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let Holder { hosts, rank, .. } = &*self.holder;
        hosts.send(*rank, Lane::Pieces, &Wish::Release(self.number));
    }
}

impl fmt::Debug for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "piece {} of rank {}", self.number, self.holder.rank)
    }
}

fn grant_wishes(hosts: &Hosts, held: &Mutex<HashMap<u64, HeldPiece>>) {
    let read = |number| {
        let piece = held.lock().remove(&number).expect("a piece is taken once");
        match catch_unwind(AssertUnwindSafe(|| piece.read())) {
            Ok(data) => data.map_err(|error| error.reason().to_string()),
            Err(panic) => Err(Cause::of_panic(&*panic).to_string()),
        }
    };
    loop {
        // The next wish is up to the user's program, so it may take any time.
        match decode(&hosts.network.receive(0, Lane::Pieces, false)) {
            Wish::Release(number) => drop(held.lock().remove(&number)),
            Wish::Fetch(number) => hosts.send(0, Lane::Pieces, &read(number)),
            Wish::Write(order, numbers) => {
                let bytes = |number| Ok(Box::new(read(number)?.into_bytes()) as PieceBytes);
                let written = order.carry_out(numbers.into_iter().map(bytes));
                hosts.send(0, Lane::Pieces, &written.map_err(WriteFailure::from));
            }
        }
    }
}
