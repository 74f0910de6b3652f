//! Transfers between GPUs through NCCL, which is loaded at run time.
//!
//! CubeCL 0.11 has such transfers, but does not find the library under the name that NVIDIA ships it
//! with, holds neither buffer while NCCL works, and leaves the sender waiting for ever if the
//! receiver has no memory.

#![allow(unsafe_code, reason = "NCCL is a C library")]

mod check;
mod collectives;
pub(in crate::cube) mod copies;
mod group;
mod library;
mod packing;

use burn_backend::StreamId;
use burn_cubecl::CubeDevice;
pub(in crate::cube) use group::Group;

/// From the stream that computes to the one that copies. CubeCL folds ids into a pool of 128
/// streams, and the ids next to a mesh's are likely to be other threads'.
const STREAM_OFFSET: u64 = 61;

/// Its memory is only ever received into, and CubeCL frees that only once the streams that read it
/// are done.
fn copying_stream() -> StreamId {
    StreamId {
        value: StreamId::current().value.wrapping_add(STREAM_OFFSET),
    }
}

fn index(device: &CubeDevice) -> Option<usize> {
    match device {
        CubeDevice::Cuda(device) => Some(device.index),
        _ => None,
    }
}
