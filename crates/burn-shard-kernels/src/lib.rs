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
mod cpu;
#[cfg(feature = "cube")]
mod cube;
mod ir;
mod kernel;
mod noise;
pub mod reference;

pub use adamw::AdamWStep;
pub use backend::{Buffer, Kernels, MemberBackend};
pub use kernel::{Causal, Gradient, Kernel};
pub use noise::Noise;

#[cfg(test)]
mod tests;
