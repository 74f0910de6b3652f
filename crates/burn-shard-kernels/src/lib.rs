//! Fused operations for burn-shard, and what a mesh needs of its members' backend.
//!
//! Each [`Kernel`] exists three times: in plain tensor operations ([`reference`](mod@reference)),
//! which run on any backend and are the oracle of the tests; vectorised for the CPU backend Flex;
//! and in CubeCL. [`Kernels`] picks the right one for a backend. `kernels/mod.rs` says how to add one.
//!
//! This crate is an internal part of `burn-shard`, which is the one to depend on.

mod backend;
mod call;
mod collectives;
mod cpu;
#[cfg(feature = "cube")]
mod cube;
mod descriptor;
mod fault;
mod fetch;
mod floats;
mod kernels;
mod lent;
mod patience;
mod random;
mod rule;
mod strided;

#[cfg(feature = "cube")]
pub use backend::open_gpu::open_gpu;
pub use backend::{Buffer, Kernels, MemberBackend, reference, update_on_host};
pub use collectives::{Collectives, Incoming, Outgoing, Peers, Prepared, Wait};
pub use cpu::matmul::side_by_side;
#[cfg(feature = "cuda")]
pub use cube::cuda::cublas::observe_products;
pub use descriptor::InputSlice;
pub use fault::Fault;
pub use fetch::fetched;
pub use kernels::*;
pub use patience::patience;
pub use random::{Mask, split_mix};
pub use rule::{Combine, Rule};
pub use strided::Strided;

#[cfg(test)]
mod tests;
