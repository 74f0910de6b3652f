//! Fused operations for burn-shard.
//!
//! Each one exists three times: in plain tensor operations ([`reference`](mod@reference)), which
//! run on any backend and are the oracle of the tests; vectorised for the CPU backend Flex; and as
//! a CubeCL kernel. [`Kernels`] picks the right one for a backend.
//!
//! This crate is a part of `burn-shard`, which is the one to depend on.

mod backend;
mod cpu;
#[cfg(feature = "cube")]
mod cube;
mod kernel;
pub mod reference;

pub use backend::{Buffer, Kernels, MemberBackend};
pub use kernel::{AdamWStep, Kernel};

#[cfg(test)]
mod tests;
