//! Transfers between GPUs through NCCL, which is loaded at run time.
//!
//! CubeCL 0.11 has such transfers, but does not find the library under the name that NVIDIA ships it
//! with, holds neither buffer while NCCL works, and leaves the sender waiting for ever if the
//! receiver has no memory.

#![allow(unsafe_code, reason = "NCCL is a C library")]

mod check;
mod collectives;
mod group;
mod library;
mod packing;
mod share;

pub(in crate::cube) use group::Group;
