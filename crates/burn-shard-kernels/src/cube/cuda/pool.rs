//! Takes each tensor from CUDA's own pool, in the order of the GPU's one stream for kernels.
//!
//! CubeCL would cut them from pages of its own. Those belong to one stream, grow to the size of the
//! largest tensor, hold at most a quarter of the card, and are allocated by calls that wait for the GPU.

#![allow(unsafe_code, reason = "the driver is a C library")]

use std::{iter, ptr};

use burn_backend::StreamId;
use burn_cubecl::CubeDevice;
use cubecl::{
    client::Client,
    config::{CubeClRuntimeConfig, memory::CudaAllocator},
    server::Server,
};
use cubecl_runtime::memory_management::MemoryAllocationMode;
use cubecl_server::stream::WriteScoped;
use cudarc::driver::{DriverError, result, sys};

use super::{
    guard::{self, FastPath},
    stream::{self, index},
    switch::Switch,
};

pub(super) fn configure(config: &mut CubeClRuntimeConfig) {
    if Switch::Pool.is_on() {
        config.memory.cuda.allocator = CudaAllocator::Async;
        // CubeCL makes no other stream wait for such a tensor. It folds all threads onto its streams, so
        // none of several could be kept for meshes alone.
        config.streaming.max_streams = 1;
    }
}

/// Whether the device's memory comes from CUDA's pool. The first call tries to switch it over.
pub(crate) fn serves(device: &CubeDevice) -> bool {
    index(device).is_some() && guard::passes(device, FastPath::Pool, || adopt(&device.client()))
}

/// Lets these devices reach each other's pools, since NCCL may write straight into a peer's buffer.
pub(super) fn share(indices: &[usize]) -> Result<(), DriverError> {
    for &owner in indices {
        for &peer in indices.iter().filter(|peer| **peer != owner) {
            let owning = result::device::get(owner as i32)?;
            let reaching = result::device::get(peer as i32)?;
            let mut can_reach = 0;
            // SAFETY: both are devices, the first call writes one integer, and the last reads one
            // descriptor.
            unsafe {
                sys::cuDeviceCanAccessPeer(&raw mut can_reach, reaching, owning).result()?;
                if can_reach != 0 {
                    let access = sys::CUmemAccessDesc {
                        location: sys::CUmemLocation {
                            type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
                            id: peer as i32,
                        },
                        flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
                    };
                    let pool = result::device::get_mem_pool(owning)?;
                    sys::cuMemPoolSetAccess(pool, &raw const access, 1).result()?;
                }
            }
        }
    }
    Ok(())
}

/// Makes each later tensor an allocation of its own.
fn adopt(client: &Client) -> Result<(), String> {
    if !has_one_stream(client) {
        return Err("the GPU held a tensor before its first mesh".to_owned());
    }
    keep_freed_memory(client)?;
    let id = StreamId::current();
    stream::server(client)
        .submit(move |server| server.allocation_mode(MemoryAllocationMode::Dedicated, id));
    Ok(())
}

/// Whether CubeCL has opened the device with the settings of [`configure`].
fn has_one_stream(client: &Client) -> bool {
    let are_one = stream::server(client).submit_blocking(|server| {
        let [first, second] = [0, 1].map(|value| {
            let streams = server
                .write_streams()
                .resolve(StreamId { value }, iter::empty());
            streams.map(|mut streams| streams.current().sys).ok()
        });
        first.is_some() && first == second
    });
    are_one.unwrap_or_default()
}

/// Finds the pool behind a new allocation, and tells it never to return freed memory to the system.
fn keep_freed_memory(client: &Client) -> Result<(), String> {
    let buffer = client.memory_dedicated_allocation((), |()| client.empty(1));
    let resource = client.get_resource::<stream::Server>(buffer);
    let resource = resource.map_err(|error| error.to_string())?;
    let address = resource.resource().ptr;
    let keep_memory = move || {
        let mut pool: sys::CUmemoryPool = ptr::null_mut();
        let mut kept_bytes = u64::MAX;
        // SAFETY: the address is that of a live allocation, and each attribute has the type that the
        // driver's manual gives it.
        unsafe {
            let attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE;
            sys::cuPointerGetAttribute((&raw mut pool).cast(), attribute, address).result()?;
            if !pool.is_null() {
                let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
                result::mem_pool::set_attribute(pool, attribute, (&raw mut kept_bytes).cast())?;
            }
        }
        Ok::<_, DriverError>(!pool.is_null())
    };
    match stream::on_thread(client, keep_memory) {
        Ok(true) => Ok(()),
        Ok(false) => Err("the GPU has no pool".to_owned()),
        Err(error) => Err(error.to_string()),
    }
}
