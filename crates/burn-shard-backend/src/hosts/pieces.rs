//! The pieces of a checkpoint that other hosts hold. Rank 0 fetches one at a time, beside the mesh's
//! work, so a save needs no shared folder and little memory.

use std::{
    collections::HashMap,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Mutex},
    thread,
};

use burn_backend::TensorData;
use serde::{Deserialize, Serialize};

use super::{Hosts, Lane};
use crate::{Cause, Error, Piece, lock};

/// Each names a piece by its number on its host.
#[derive(Serialize, Deserialize)]
enum Wish {
    Fetch(u64),
    Release(u64),
}

pub(crate) struct Snapshots {
    hosts: Arc<Hosts>,
    /// This host's pieces that rank 0 may yet fetch.
    held: Arc<Mutex<HashMap<u64, Piece>>>,
    next_number: u64,
    /// Held from a fetch to its answer.
    turn: Arc<Mutex<()>>,
}

impl Snapshots {
    pub fn new(hosts: Arc<Hosts>) -> Self {
        let held = Arc::default();
        if hosts.rank() > 0 {
            let (hosts, held) = (hosts.clone(), Arc::clone(&held));
            thread::spawn(move || grant_wishes(&hosts, &held));
        }
        Self {
            hosts,
            held,
            next_number: 0,
            turn: Arc::default(),
        }
    }

    /// Takes this host's pieces of a tensor. Rank 0 gets those of all hosts, in member order.
    pub fn join(&mut self, own: Result<Vec<Piece>, Error>) -> Result<Vec<Piece>, Error> {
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
        for (rank, numbers) in self.hosts.others().zip(answers.map_err(Error::Device)?) {
            match numbers {
                Ok(numbers) => others.extend(numbers.into_iter().map(|n| self.claim(rank, n))),
                Err(message) => failure = Some(self.hosts.failure_on(rank, message)),
            }
        }
        let pieces = own?.into_iter().chain(others).collect();
        failure.map_or(Ok(pieces), |cause| Err(Error::Device(cause)))
    }

    fn hold(&mut self, piece: Piece) -> u64 {
        self.next_number += 1;
        lock(&self.held).insert(self.next_number, piece);
        self.next_number
    }

    fn claim(&self, rank: usize, number: u64) -> Piece {
        let (hosts, turn) = (self.hosts.clone(), self.turn.clone());
        let claim = Claim {
            hosts,
            rank,
            number,
        };
        Box::new(move || {
            let _turn = lock(&turn);
            Ok(claim.fetch()?)
        })
    }
}

/// Keeps a piece alive on another host.
struct Claim {
    hosts: Arc<Hosts>,
    rank: usize,
    number: u64,
}

impl Claim {
    fn fetch(self) -> Result<TensorData, Error> {
        let (hosts, rank) = (&self.hosts, self.rank);
        hosts.send(rank, Lane::Pieces, &Wish::Fetch(self.number));
        let data: Result<TensorData, String> = hosts.receive(rank, Lane::Pieces);
        data.map_err(|message| Error::Device(hosts.failure_on(rank, message)))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let wish = Wish::Release(self.number);
        self.hosts.send(self.rank, Lane::Pieces, &wish);
    }
}

fn grant_wishes(hosts: &Hosts, held: &Mutex<HashMap<u64, Piece>>) {
    loop {
        match hosts.receive(0, Lane::Pieces) {
            Wish::Release(number) => drop(lock(held).remove(&number)),
            Wish::Fetch(number) => {
                let read = lock(held).remove(&number).expect("a piece is fetched once");
                let data = match catch_unwind(AssertUnwindSafe(read)) {
                    Ok(data) => data.map_err(|error| error.reason().to_string()),
                    Err(panic) => Err(Cause::of_panic(&*panic).to_string()),
                };
                hosts.send(0, Lane::Pieces, &data);
            }
        }
    }
}
