//! [`Sharded<B>`], a Burn backend that spreads every tensor over the devices of another backend.
//!
//! It works on Burn's op IR. For each op, the rule table says how the dimensions of its operands
//! correspond, the planner picks one to divide among the members and writes a program, and the
//! runtime has each member run the op on its own slices. Whatever a member lacks is fetched from the
//! others for that op alone.
//!
//! This crate is an internal part of `burn-shard`, which is the one to depend on.

mod collectives;
mod deferred;
mod engine;
mod gather;
mod host;
mod interpret;
mod ledger;
mod lookahead;
mod member;
mod placement;
mod plan;
mod program;
mod repair;
mod router;
mod rules;
mod runtime;
mod tensor;
mod wide;

pub use deferred::Generator;
pub use engine::Target;
pub use host::{Piece, Pieces};
pub use ledger::{MemberReport, Report};
pub use placement::{Partition, Placement, weight_placement};
pub use router::{Group, MeshChannel, MeshClient, MeshDevice, Sharded, ShardedTensor};
pub use rules::rule_table;
