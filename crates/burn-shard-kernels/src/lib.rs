//! Fused operations for burn-shard.
//!
//! Each [`Kernel`] exists three times: in plain tensor operations ([`reference`](mod@reference)),
//! which run on any backend and are the oracle of the tests; vectorised for the CPU backend Flex;
//! and in CubeCL. [`Kernels`] picks the right one for a backend.
//!
//! This crate is an internal part of `burn-shard`, which is the one to depend on.

mod adamw;
mod backend;
mod blocked;
mod collectives;
mod cpu;
#[cfg(feature = "cube")]
mod cube;
mod fault;
mod fetch;
mod floats;
mod ir;
mod kernel;
mod lent;
mod noise;
mod patience;
mod random;
pub mod reference;
mod strided;

pub use adamw::AdamWStep;
pub use backend::{Buffer, Kernels, MemberBackend};
pub use collectives::{Collectives, Incoming, Outgoing, Peers, Prepared, Wait};
pub use cpu::{adamw_on_host, side_by_side};
#[cfg(feature = "cuda")]
pub use cube::observe_products;
#[cfg(feature = "cube")]
pub use cube::open_gpu;
pub use fault::Fault;
pub use fetch::fetched;
pub use kernel::{Causal, Gradient, Kernel, KernelKind, Nf4Product};
pub use noise::Noise;
pub use patience::patience;
pub use random::{Mask, split_mix};
pub use strided::Strided;

#[cfg(test)]
mod tests;
