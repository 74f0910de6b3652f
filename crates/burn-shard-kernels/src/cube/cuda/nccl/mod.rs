//! Transfers between GPUs through NCCL, which is loaded at run time.
//!
//! One thread queues the work of all members, and transfers run on a
//! [side stream](super::side_stream). Each device has one communicator, for all of a mesh's collectives.
//!
//! | Collective | Travels as |
//! |---|---|
//! | A bucket's all-gathers, and any collective of at most 64 KiB | One all-gather of a packed buffer. Each member then sums the small reductions in it itself, in member order. |
//! | A larger reduce-scatter, in `f32` | A reduce-scatter of its own |
//! | Any other collective | One group of sends and receives, with sums taken in member order |
//! | Every collective on a mesh in which a device repeats | Not NCCL: copies between pairs of members, with sums taken in member order |
//!
//! NCCL chooses the order of its additions from the devices and the size of the call. So a large
//! reduction is never fused with others: its rounding would depend on its neighbours in the window.
//!
//! CubeCL 0.11 has such transfers, but does not find the library under the name that NVIDIA ships it
//! with, holds neither buffer while NCCL works, and leaves the sender waiting for ever if the
//! receiver has no memory.

#![allow(unsafe_code, reason = "NCCL is a C library")]

mod check;
mod collectives;
mod device_call;
mod group;
mod library;
mod packing;

pub(crate) use group::Group;
