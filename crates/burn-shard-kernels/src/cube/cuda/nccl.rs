//! Copies between GPUs through NCCL, which is loaded at run time.
//!
//! CubeCL 0.11 has such copies, but does not find the library under the name that NVIDIA ships it
//! with, holds neither buffer while NCCL works, and leaves the sender waiting for ever if the
//! receiver has no memory.

#![allow(unsafe_code, reason = "NCCL is a C library")]

use std::{
    collections::HashMap,
    ffi::{c_int, c_void},
    ptr,
    sync::{LazyLock, Mutex, PoisonError},
};

use burn_backend::{DType, StreamId, TensorMetadata};
use burn_cubecl::{CubeDevice, tensor::CubeTensor};
use cudarc::driver::sys::CUstream;
use libloading::Library;

use super::{
    guard::{self, FastPath},
    stream::{enqueue, flush},
};
use crate::{SendFault, cube::fault};

/// From the stream that computes to the one that copies. CubeCL folds ids into a pool of 128
/// streams, and the ids next to a mesh's are likely to be other threads'.
const STREAM_OFFSET: u64 = 61;
/// `ncclUint8`. Everything travels as bytes, since NCCL lacks some dtypes.
const BYTES: c_int = 1;

/// `ncclSend` or `ncclRecv`: the buffer, its length and type, the peer, the communicator, the stream.
type Half = unsafe extern "C" fn(*mut c_void, usize, c_int, c_int, *mut c_void, CUstream) -> c_int;

struct Nccl {
    init_all: unsafe extern "C" fn(*mut *mut c_void, c_int, *const c_int) -> c_int,
    send: Half,
    receive: Half,
    _library: Library,
}

static NCCL: LazyLock<Option<Nccl>> = LazyLock::new(|| {
    // SAFETY: NVIDIA's library is safe to load, and the signatures are those of `nccl.h`.
    let load = |name: &str| unsafe {
        let library = Library::new(name).ok()?;
        Some(Nccl {
            init_all: *library.get("ncclCommInitAll").ok()?,
            send: *library.get("ncclSend").ok()?,
            receive: *library.get("ncclRecv").ok()?,
            _library: library,
        })
    };
    let nccl = ["libnccl.so.2", "libnccl.so"].into_iter().find_map(load);
    if nccl.is_none() {
        log::warn!(
            "NCCL (libnccl.so.2) is not on the library path, so copies between GPUs go through \
             the host, which is much slower"
        );
    }
    nccl
});

/// One device's end of a link between two.
#[derive(Clone, Copy)]
struct End {
    /// Its address, which only that device's thread uses.
    communicator: usize,
    peer_rank: c_int,
}

/// By the device that it is on, and the one that it leads to. The lock also makes all devices see
/// their copies in one order, without which they could wait for each other.
static ENDS: LazyLock<Mutex<HashMap<[usize; 2], End>>> = LazyLock::new(Mutex::default);

/// Whether NCCL copies from one device to the other.
pub(in crate::cube) fn serves(from: &CubeDevice, to: &CubeDevice) -> bool {
    let Some(pair) = indices(from, to) else {
        return false;
    };
    NCCL.as_ref().is_some_and(|nccl| {
        guard::passes(from, FastPath::Nccl { to: pair[1] }, || {
            connect(nccl, pair)?;
            let (source, want) = guard::input(from, &[1000], DType::F32, 0);
            let copy = send(source, to).map_err(|fault| match fault {
                SendFault::Sender(fault) => format!("the sender {fault}"),
                SendFault::Receiver(fault) => format!("the receiver {fault}"),
            });
            guard::compare(copy?, want)
        })
    })
}

fn indices(from: &CubeDevice, to: &CubeDevice) -> Option<[usize; 2]> {
    match (from, to) {
        (CubeDevice::Cuda(from), CubeDevice::Cuda(to)) => Some([from.index, to.index]),
        _ => None,
    }
}

fn connect(nccl: &Nccl, [first, second]: [usize; 2]) -> Result<(), String> {
    let mut ends = ENDS.lock().unwrap_or_else(PoisonError::into_inner);
    if ends.contains_key(&[first, second]) {
        return Ok(());
    }
    let devices = [first as c_int, second as c_int];
    let mut communicators = [ptr::null_mut(); 2];
    // SAFETY: both arrays have the two elements that it is told of.
    succeeded(unsafe { (nccl.init_all)(communicators.as_mut_ptr(), 2, devices.as_ptr()) })?;
    for (rank, pair) in [[first, second], [second, first]].into_iter().enumerate() {
        let end = End {
            communicator: communicators[rank].expose_provenance(),
            peer_rank: 1 - rank as c_int,
        };
        ends.insert(pair, end);
    }
    Ok(())
}

/// Begins a copy of a dense tensor that nothing will write to. The
/// receiver's work waits for it when it first uses it, and the sender's never.
///
/// # Errors
///
/// If either end has no buffer. CubeCL would skip that half, and the other would wait for ever.
pub(in crate::cube) fn send(source: CubeTensor, to: &CubeDevice) -> Result<CubeTensor, SendFault> {
    fault::check(&source).map_err(SendFault::Sender)?;
    let nccl = NCCL.as_ref().expect("callers ask `serves`");
    let [sender, receiver] = indices(&source.device, to).expect("callers ask `serves`");
    let bytes = source.shape().num_elements() * source.dtype.size();
    // That stream's memory is only ever received into, and CubeCL frees it only once the streams
    // that read it are done.
    let copying = StreamId {
        value: StreamId::current().value.wrapping_add(STREAM_OFFSET),
    };
    copying.executes(|| {
        let mut copy = source.clone();
        (copy.client, copy.device) = (to.client(), to.clone());
        copy.handle = copy.client.empty(bytes);
        fault::check(&copy).map_err(SendFault::Receiver)?;

        let ends = ENDS.lock().unwrap_or_else(PoisonError::into_inner);
        let run = move |half: Half, end: End, buffer: u64, stream| {
            let communicator = ptr::with_exposed_provenance_mut(end.communicator);
            let buffer = buffer as *mut c_void;
            // SAFETY: the buffer holds `bytes`, and CubeCL keeps it until the stream has done this.
            succeeded(unsafe { half(buffer, bytes, BYTES, end.peer_rank, communicator, stream) })
        };
        let end = ends[&[sender, receiver]];
        enqueue(
            &source.client,
            &[&source.handle],
            None,
            move |stream, at| run(nccl.send, end, at.inputs[0], stream),
        );
        let end = ends[&[receiver, sender]];
        enqueue(&copy.client, &[], Some(&copy.handle), move |stream, at| {
            run(nccl.receive, end, at.output.expect("it has one"), stream)
        });
        // Each half may block its thread until the other has been called.
        flush(&source.client);
        flush(&copy.client);
        Ok(copy)
    })
}

fn succeeded(status: c_int) -> Result<(), String> {
    match status {
        0 => Ok(()),
        _ => Err(format!(
            "NCCL failed with status {status}; NCCL_DEBUG=WARN makes it say why"
        )),
    }
}
