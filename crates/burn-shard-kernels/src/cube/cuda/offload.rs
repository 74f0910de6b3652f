//! Copies of whole allocations to and from the host, on streams of their own. Only the thread that asks
//! for a copy waits for it.

#![allow(unsafe_code, reason = "the driver is a C library")]

use std::{ptr, sync::Arc};

use burn_backend::{Bytes, StreamId};
use burn_cubecl::CubeDevice;
use cubecl::{
    bytes::AllocationProperty,
    client::Client,
    device_handle::CallResultExt,
    server::{Handle, Server},
};
use cudarc::driver::sys::{cuMemcpyDtoHAsync_v2, cuMemcpyHtoDAsync_v2};

use super::{
    side_stream::SideStream,
    stream::{Addresses, index, server},
    switch::Switch,
};
use crate::{Fault, cube::fault};

/// Whether these copies serve an allocation of so many bytes on the device.
pub(crate) fn serves(device: &CubeDevice, len: usize) -> bool {
    index(device).is_some() && len > 0 && Switch::Streams.is_on()
}

pub(crate) fn to_host(handle: &Handle, client: &Client) -> Result<Bytes, Fault> {
    let len = handle.size_in_used() as usize;
    let mut bytes = pinned(client, len)?;
    let target = bytes.as_mut_ptr().expose_provenance();
    let copy = move |stream, at: Addresses| {
        let target = ptr::with_exposed_provenance_mut(target);
        // SAFETY: both ends hold `len` bytes, and are kept until the copy has ended.
        let status = unsafe { cuMemcpyDtoHAsync_v2(target, at.inputs[0], len, stream) };
        status.result().map_err(|error| error.to_string())
    };
    let transfer = SideStream::Downloads.transfer(client, &[handle], None, copy, drop);
    transfer.wait().map_err(Fault::Other)?;
    Ok(bytes)
}

pub(crate) fn from_host(mut bytes: Arc<Bytes>, client: &Client) -> Result<Handle, Fault> {
    let len = bytes.len();
    if !matches!(bytes.property(), AllocationProperty::Pinned) {
        // The driver would copy them to pinned memory itself, on the device's thread.
        let mut staged = pinned(client, len)?;
        staged.copy_from_slice(&bytes);
        bytes = Arc::new(staged);
    }
    let handle = client.empty(len);
    fault::check_handle(client, &handle)?;
    let source = bytes.as_ptr().expose_provenance();
    let copy = move |stream, at: Addresses| {
        let source = ptr::with_exposed_provenance(source);
        let target = at.output.expect("an upload has an output");
        // SAFETY: both ends hold `len` bytes, and are kept until the copy has ended.
        let status = unsafe { cuMemcpyHtoDAsync_v2(target, source, len, stream) };
        status.result().map_err(|error| error.to_string())
    };
    let transfer = SideStream::Uploads.transfer(client, &[], Some(&handle), copy, drop);
    transfer.wait().map_err(Fault::Other)?;
    Ok(handle)
}

/// Allocates pinned host memory, or ordinary memory if no more can be pinned.
fn pinned(client: &Client, len: usize) -> Result<Bytes, Fault> {
    let id = StreamId::current();
    let buffers = server(client).submit_blocking(move |server| server.staging(&[len], id));
    let buffers = buffers.unwrap_or_resume();
    Ok(buffers
        .map_err(|error| fault::of(client, &error))?
        .remove(0))
}
