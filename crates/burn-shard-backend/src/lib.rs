//! [`Sharded<B>`], a Burn backend that spreads every tensor over the devices of another backend.
//!
//! It works on Burn's op IR. An op passes through these modules, in order:
//!
//! | Module | Its job |
//! |---|---|
//! | `router`, `engine` | Receive the op, and keep the tensors by id |
//! | `autocast` | Choose its precision |
//! | `rules` | List the op's loops that members could divide |
//! | `plan` | Choose one, and write a `program`: what is communicated, and what each member computes |
//! | `schedule` | Order the instructions of many programs |
//! | `runtime` | Run them on each `member`, moving shards through `comm` and `store` |
//!
//! This crate is an internal part of `burn-shard`, which is the one to depend on.

mod autocast;
mod comm;
mod compat;
mod control;
mod engine;
mod error;
mod footprint;
mod growth;
mod hosts;
mod layout;
mod member;
mod observe;
mod plan;
mod program;
mod random;
mod router;
mod rules;
mod runtime;
mod schedule;
mod store;
mod tensor;
mod wide;

pub use control::Control;
pub use engine::{
    command::Use,
    draws::{Tape, Taping},
    serve::serve,
};
pub use error::{Cause, Description, Error};
pub use footprint::Footprint;
pub use hosts::{
    Claim, Greeting, HeldPiece, Hosts, Lane, Message, Network, Source, launched_ranks,
};
pub use layout::{Partition, Placement, Target, weight_placement, zeroed};
pub use observe::{MemberReport, MemoryByRole, OpTime, Profile, Report};
pub use random::Generator;
pub use router::{Group, MeshChannel, MeshClient, MeshDevice, Sharded, ShardedTensor};
pub use rules::rule_table;
pub use store::Offload;
pub use tensor::read::Pieces;
