//! Matrix products on the CPU, of `f32` or `bf16` operands and with sums in `f32`.
//!
//! Blocks of the operands are packed into the order in which the inner kernel, which computes a small tile
//! of the result, reads them, while the next block is prefetched. An operand is a list of rows, so it may
//! be spread over several shards.
//!
//! The instruction set is chosen at the first product, and is checked on a small one. AMX is not used.
//!
//! | Processor | `f32` | `bf16` |
//! |---|---|---|
//! | AMD with AVX-512 BF16 | AVX-512 | Dot products of pairs, which treat subnormal values as zero |
//! | Others with AVX-512 | AVX-512 | Widened during packing |
//! | AVX2 | AVX2, with the bits of AVX-512 | Widened during packing |
//! | All others | Portable code on arrays | Widened during packing |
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
mod portion;
mod product;
mod tile;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use matrix::{Element, Matrix};
pub use portion::Write;

#[cfg(test)]
mod tests;
