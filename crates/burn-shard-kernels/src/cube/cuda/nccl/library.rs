//! NCCL's functions, and the communicators that they take.

use std::{
    collections::HashMap,
    ffi::{c_int, c_void},
    ptr,
    sync::{LazyLock, Mutex, MutexGuard, PoisonError},
};

use cudarc::driver::sys::CUstream;
use libloading::Library;

/// `ncclUint8`. What is only copied travels as bytes, since NCCL lacks some dtypes.
pub(super) const BYTES: c_int = 1;
pub(super) const FLOAT32: c_int = 7;
pub(super) const SUM: c_int = 0;

/// An address on a device.
type Buffer = u64;
type Handle = *mut c_void;

/// `ncclSend` or `ncclRecv`: the buffer, its length and type, the peer, the communicator, the stream.
pub(super) type Half = unsafe extern "C" fn(Buffer, usize, c_int, c_int, Handle, CUstream) -> c_int;

/// `ncclUniqueId`, by which the members of several processes find each other.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct UniqueId(pub [u8; 128]);

pub(super) struct Nccl {
    get_unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    /// The communicator, the number of members, their id, this member.
    init_rank: unsafe extern "C" fn(*mut Handle, c_int, UniqueId, c_int) -> c_int,
    pub group_start: unsafe extern "C" fn() -> c_int,
    pub group_end: unsafe extern "C" fn() -> c_int,
    init_all: unsafe extern "C" fn(*mut Handle, c_int, *const c_int) -> c_int,
    pub send: Half,
    pub receive: Half,
    /// The input, the output, the input's length and type, the communicator, the stream.
    pub all_gather: unsafe extern "C" fn(Buffer, Buffer, usize, c_int, Handle, CUstream) -> c_int,
    /// The same with the output's length, and with the reduction after the type.
    pub reduce_scatter:
        unsafe extern "C" fn(Buffer, Buffer, usize, c_int, c_int, Handle, CUstream) -> c_int,
    _library: Library,
}

pub(super) static NCCL: LazyLock<Option<Nccl>> = LazyLock::new(|| {
    // SAFETY: NVIDIA's library is safe to load, and the signatures are those of `nccl.h`.
    let load = |name: &str| unsafe {
        let library = Library::new(name).ok()?;
        Some(Nccl {
            get_unique_id: *library.get("ncclGetUniqueId").ok()?,
            init_rank: *library.get("ncclCommInitRank").ok()?,
            group_start: *library.get("ncclGroupStart").ok()?,
            group_end: *library.get("ncclGroupEnd").ok()?,
            init_all: *library.get("ncclCommInitAll").ok()?,
            send: *library.get("ncclSend").ok()?,
            receive: *library.get("ncclRecv").ok()?,
            all_gather: *library.get("ncclAllGather").ok()?,
            reduce_scatter: *library.get("ncclReduceScatter").ok()?,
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

/// One device's end of a group. Only that device's thread uses it.
#[derive(Clone, Copy)]
pub(super) struct Communicator(usize);

impl Communicator {
    pub fn handle(self) -> Handle {
        ptr::with_exposed_provenance_mut(self.0)
    }
}

/// By the indices of a group's devices, their communicators.
type Groups = HashMap<Vec<usize>, Vec<Communicator>>;

/// Hold this while a call is queued on all its devices. They then see their calls in one order,
/// without which they could wait for each other.
pub(super) fn groups() -> MutexGuard<'static, Groups> {
    static GROUPS: LazyLock<Mutex<Groups>> = LazyLock::new(Mutex::default);
    GROUPS.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Nccl {
    /// Adds these devices to the [`groups`].
    pub fn connect(&self, devices: &[usize]) -> Result<(), String> {
        let mut groups = groups();
        if groups.contains_key(devices) {
            return Ok(());
        }
        let indices: Vec<_> = devices.iter().map(|index| *index as c_int).collect();
        let mut handles = vec![ptr::null_mut(); devices.len()];
        let count = devices.len() as c_int;
        // SAFETY: both arrays have as many elements as it is told.
        succeeded(unsafe { (self.init_all)(handles.as_mut_ptr(), count, indices.as_ptr()) })?;
        let communicator = |handle: Handle| Communicator(handle.expose_provenance());
        groups.insert(
            devices.to_vec(),
            handles.into_iter().map(communicator).collect(),
        );
        Ok(())
    }

    /// The id of a new group of several processes.
    pub fn unique_id(&self) -> Result<UniqueId, String> {
        let mut id = UniqueId([0; _]);
        // SAFETY: it writes one id.
        succeeded(unsafe { (self.get_unique_id)(&raw mut id) }).map(|()| id)
    }

    /// Makes the current device a member of such a group, and waits for the others.
    pub fn join(
        &self,
        id: UniqueId,
        member: usize,
        members: usize,
    ) -> Result<Communicator, String> {
        let mut handle = ptr::null_mut();
        // SAFETY: it writes one handle.
        let status =
            unsafe { (self.init_rank)(&raw mut handle, members as c_int, id, member as c_int) };
        succeeded(status).map(|()| Communicator(handle.expose_provenance()))
    }
}

pub(super) fn succeeded(status: c_int) -> Result<(), String> {
    match status {
        0 => Ok(()),
        _ => Err(format!(
            "NCCL failed with status {status}; NCCL_DEBUG=WARN makes it say why"
        )),
    }
}
