//! Matrix products on the CPU, of `f32` or `bf16` operands and with sums in `f32`.
//!
//! The order of an element's sum follows from the length of that sum alone. So its bits depend
//! neither on the number of threads, nor on the operands' layout, nor on the other rows and columns.
//!
//! This crate is an internal part of `burn-shard`, which is the one to depend on. It is a crate of its
//! own, with no generic entry, so that a debug build can optimise it in seconds.

mod blocks;
mod instructions;
mod matrix;
mod pack;
mod portable;
mod product;
mod tile;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use matrix::{Element, Matrix};
pub use product::Write;

#[cfg(test)]
mod tests;
