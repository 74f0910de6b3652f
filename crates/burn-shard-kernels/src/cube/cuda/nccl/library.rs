//! NCCL's functions, and the communicators that they take.
//!
//! The types and signatures are cudarc's, but not the loading. cudarc 0.19 never tries `libnccl.so.2`,
//! the only name that NVIDIA's run-time packages give the library, cannot be told a path, and panics if
//! the library or a function is missing.

use std::{
    ffi::{CStr, c_int, c_void},
    ptr,
    sync::LazyLock,
};

use cudarc::nccl::sys::{
    self, cudaStream_t, ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclResult_t, ncclUniqueId,
};
use libloading::Library;

static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(|| {
    // SAFETY: NVIDIA's library is safe to load.
    let load = |name| unsafe { Library::new(name).ok() };
    ["libnccl.so.2", "libnccl.so"].into_iter().find_map(load)
});

/// Calls a function of the library, or returns an error from the caller if the library lacks it.
///
/// The branch that never runs has the compiler check the arguments against cudarc's declaration.
macro_rules! call {
    (@inferred $argument:expr) => { _ };
    ($name:ident($($argument:expr),*)) => {
        if false {
            sys::$name($($argument),*)
        } else {
            let library = LIBRARY.as_ref().expect("callers ask `is_present`");
            let function = library.get::<unsafe extern "C" fn($(call!(@inferred $argument)),*) -> _>(
                stringify!($name),
            );
            function.map_err(|error| error.to_string())?($($argument),*)
        }
    };
}

/// What is only copied travels as bytes, since NCCL lacks some dtypes.
const BYTES: ncclDataType_t = ncclDataType_t::ncclUint8;

pub(super) fn is_present() -> bool {
    LIBRARY.is_some()
}

/// Returns the id of a new group of several processes.
pub(super) fn unique_id() -> Result<Vec<u8>, String> {
    let mut id = ncclUniqueId { internal: [0; _] };
    // SAFETY: it writes one id.
    succeeded(unsafe { call!(ncclGetUniqueId(&raw mut id)) })?;
    Ok(bytemuck::cast_slice(&id.internal).to_vec())
}

/// Runs the calls of `work` as one NCCL group, without which two devices that send to each other would
/// wait for ever.
pub(super) fn grouped(work: impl FnOnce() -> Result<(), String>) -> Result<(), String> {
    // SAFETY: the group is ended below, whatever `work` gives.
    succeeded(unsafe { call!(ncclGroupStart()) })?;
    let outcome = work();
    // SAFETY: it was started above.
    outcome.and(succeeded(unsafe { call!(ncclGroupEnd()) }))
}

/// One device's end of a group. It is never destroyed.
#[derive(Clone, Copy)]
pub(super) struct NcclComm(ncclComm_t);

// SAFETY: only its device's thread makes calls on it, and NCCL lets any thread ask for its errors.
unsafe impl Send for NcclComm {}
// SAFETY: as above.
unsafe impl Sync for NcclComm {}

impl NcclComm {
    /// Connects these devices of one process, and returns a communicator for each.
    pub fn of_devices(indices: &[usize]) -> Result<Vec<Self>, String> {
        let indices: Vec<_> = indices.iter().map(|index| *index as c_int).collect();
        let mut handles = vec![ptr::null_mut(); indices.len()];
        let target = handles.as_mut_ptr();
        let count = indices.len() as c_int;
        let devices = indices.as_ptr();
        // SAFETY: both arrays have `count` elements.
        succeeded(unsafe { call!(ncclCommInitAll(target, count, devices)) })?;
        Ok(handles.into_iter().map(Self).collect())
    }

    /// Makes the current device a member of the group with this [`unique_id`], and waits for the others.
    pub fn join(id: &[u8], member: usize, members: usize) -> Result<Self, String> {
        let internal = bytemuck::cast_slice(id).try_into();
        let id = ncclUniqueId {
            internal: internal.expect("all hosts run one build"),
        };
        let mut handle = ptr::null_mut();
        let member = member as c_int;
        let members = members as c_int;
        // SAFETY: it writes one handle.
        succeeded(unsafe { call!(ncclCommInitRank(&raw mut handle, members, id, member)) })?;
        Ok(Self(handle))
    }

    /// Fails if a call has failed after it was queued, as when a link is lost.
    pub fn health(self) -> Result<(), String> {
        let mut status = ncclResult_t::ncclSuccess;
        // SAFETY: it writes one status.
        succeeded(unsafe { call!(ncclCommGetAsyncError(self.0, &raw mut status)) })?;
        match status {
            ncclResult_t::ncclInProgress => Ok(()),
            status => succeeded(status),
        }
    }
}

/// The arguments of an NCCL call that are known only on the device's thread.
pub(super) struct CallArgs {
    pub input: u64,
    pub output: u64,
    pub communicator: NcclComm,
    pub stream: cudaStream_t,
}

impl CallArgs {
    /// # Safety
    ///
    /// The input holds `len` bytes, and the output as many for each member, until the stream has done this.
    pub unsafe fn all_gather(&self, len: usize) -> Result<(), String> {
        let input = self.input as *const c_void;
        let output = self.output as *mut c_void;
        let comm = self.communicator.0;
        // SAFETY: the caller keeps the buffers alive.
        succeeded(unsafe { call!(ncclAllGather(input, output, len, BYTES, comm, self.stream)) })
    }

    /// # Safety
    ///
    /// The output holds `len` values in `f32`, and the input as many for each member, until the stream has
    /// done this.
    pub unsafe fn reduce_scatter(&self, len: usize) -> Result<(), String> {
        const F32: ncclDataType_t = ncclDataType_t::ncclFloat32;
        const SUM: ncclRedOp_t = ncclRedOp_t::ncclSum;
        let from = self.input as *const c_void;
        let to = self.output as *mut c_void;
        let comm = self.communicator.0;
        let stream = self.stream;
        // SAFETY: the caller keeps the buffers alive.
        succeeded(unsafe { call!(ncclReduceScatter(from, to, len, F32, SUM, comm, stream)) })
    }

    /// # Safety
    ///
    /// The input holds `len` bytes from `start` on, until the stream has done this.
    pub unsafe fn send(&self, start: usize, len: usize, peer: usize) -> Result<(), String> {
        let from = (self.input + start as u64) as *const c_void;
        let comm = self.communicator.0;
        // SAFETY: the caller keeps the buffers alive.
        succeeded(unsafe { call!(ncclSend(from, len, BYTES, peer as c_int, comm, self.stream)) })
    }

    /// # Safety
    ///
    /// The output holds `len` bytes from `start` on, until the stream has done this.
    pub unsafe fn receive(&self, start: usize, len: usize, peer: usize) -> Result<(), String> {
        let to = (self.output + start as u64) as *mut c_void;
        let comm = self.communicator.0;
        // SAFETY: the caller keeps the buffers alive.
        succeeded(unsafe { call!(ncclRecv(to, len, BYTES, peer as c_int, comm, self.stream)) })
    }
}

fn succeeded(status: ncclResult_t) -> Result<(), String> {
    if status == ncclResult_t::ncclSuccess {
        return Ok(());
    }
    // SAFETY: it gives a static string for any status.
    let text = unsafe { CStr::from_ptr(call!(ncclGetErrorString(status))) };
    Err(format!("NCCL says: {}", text.to_string_lossy()))
}
