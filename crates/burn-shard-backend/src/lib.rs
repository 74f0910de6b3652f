//! [`Sharded<B>`], a Burn backend that spreads every tensor over the devices of another backend.
//!
//! It works on Burn's op IR. For each op, the rule table says how the dimensions of its operands
//! correspond, the planner picks one to divide among the members, and each member runs the op on
//! its own slices. Whatever a member lacks is fetched from the others for that op alone.
//!
//! This crate is an internal part of `burn-shard`, which is the one to depend on.

mod collectives;
mod deferred;
mod embedding;
mod engine;
mod execute;
mod gather;
mod host;
mod interpret;
mod ledger;
mod lookahead;
mod member;
mod placement;
mod plan;
mod repair;
mod router;
mod rules;
mod tensor;
mod wide;
mod windows;

pub use deferred::Generator;
pub use engine::Target;
pub use host::{Piece, Pieces};
pub use ledger::{MemberReport, Report};
pub use placement::{Partition, Placement, weight_placement};
pub use router::{Group, MeshChannel, MeshClient, MeshDevice, Sharded, ShardedTensor};
pub use rules::rule_table;
