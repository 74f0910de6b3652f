//! [`Sharded<B>`], a Burn backend that spreads every tensor over the devices of another backend.
//!
//! It works on Burn's op IR. For each op, the rule table says how the dimensions of its operands
//! correspond, and the planner picks one to divide among the members and writes a program. The
//! scheduler orders the instructions of many programs, and the runtime has each member run them on its
//! own slices. Whatever a member lacks comes from the others for that op alone.
//!
//! This crate is an internal part of `burn-shard`, which is the one to depend on.

mod assemble;
mod comm;
mod compat;
mod engine;
mod error;
mod host;
mod hosts;
mod interpret;
mod ledger;
mod member;
mod members;
mod mirror;
mod partition;
mod placement;
mod plan;
mod profile;
mod program;
mod random;
mod recipe;
mod region;
mod report;
mod role;
mod router;
mod rules;
mod runtime;
mod schedule;
mod store;
mod stress;
mod tensor;
mod uploads;
mod wide;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use engine::{
    draws::{Tape, Taping},
    updates::Use,
};
pub use error::{Cause, Description, Error};
pub use host::{Piece, Pieces};
pub use hosts::{Claim, Greeting, Hosts, Lane, Message, Network, Source, launched_ranks, serve};
pub use partition::Partition;
pub use placement::{Placement, Target, tokens_of_busiest, weight_placement};
pub use profile::{MemoryByRole, OpTime, Profile};
pub use random::Generator;
pub use region::zeroed;
pub use report::{MemberReport, Report};
pub use router::{Group, MeshChannel, MeshClient, MeshDevice, Sharded, ShardedTensor};
pub use rules::rule_table;
pub use store::Offload;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
