//! Puts a call of one of NVIDIA's libraries among CubeCL's own work, on the same stream.
//!
//! CubeCL's client has no method for that, but its server can be reached as the client reaches it.
//! The call is then queued like a launch, and nothing waits for the GPU.

use burn_backend::StreamId;
use burn_cubecl::CubeDevice;
use cubecl::{
    client::Client,
    cuda::CudaRuntime,
    device_handle::{CallResultExt, DeviceHandle},
    prelude::KernelId,
    server::{Handle, ServerError, ServerStorage},
};
use cubecl_environment::backtrace::BackTrace;
use cubecl_server::{
    runtime::Runtime,
    stream::{ExecuteScope, WriteScoped},
};
use cudarc::driver::sys::CUstream;

pub(super) type Server = <CudaRuntime as Runtime>::Server;

/// The addresses of a call's buffers, in the order in which they were given.
pub(super) struct Addresses {
    pub inputs: Vec<u64>,
    pub output: Option<u64>,
}

/// Queues `call` on the device's thread, where the device's context is current.
///
/// The stream first waits for buffers that come from other streams, and CubeCL keeps those until the
/// call's work is done. If an input has failed, or the call does, the output carries that failure.
pub(super) fn enqueue<F>(client: &Client, inputs: &[&Handle], output: Option<&Handle>, call: F)
where
    F: FnOnce(CUstream, Addresses) -> Result<(), String> + Send + 'static,
{
    let binding = |handle: &Handle| handle.clone().binding();
    let inputs: Vec<_> = inputs.iter().copied().map(binding).collect();
    let output = output.map(binding);
    let id = StreamId::current();

    server(client).submit(move |server| {
        // The output counts as read too: it may be added to, or may have found no memory.
        let all = || inputs.iter().chain(&output);
        let addresses: Result<Vec<_>, ServerError> = all()
            .map(|buffer| Ok(server.get_resource(buffer.clone(), id)?.resource().ptr))
            .collect();
        let written = output.iter().cloned().collect();
        let scope = ExecuteScope::launching(server, KernelId::new::<F>(), id, all(), written);
        scope.execute(|server| {
            let mut inputs = addresses?;
            let output = output.as_ref().and_then(|_| inputs.pop());
            let mut streams = server.write_streams().resolve(id, all())?;
            call(streams.current().sys, Addresses { inputs, output }).map_err(|reason| {
                log::error!("{reason}");
                ServerError::Generic {
                    reason,
                    backtrace: BackTrace::capture(),
                }
            })
        });
    });
}

/// Hands what is queued to the device's thread, which otherwise waits for a full batch.
pub(crate) fn flush(client: &Client) {
    server(client).flush_queue();
}

/// Runs `work` on the device's thread, after all that is queued there, and waits for it.
pub(super) fn on_thread<R: Send>(client: &Client, work: impl FnOnce() -> R + Send) -> R {
    server(client).exclusive(work).unwrap_or_resume()
}

pub(super) fn server(client: &Client) -> DeviceHandle<Server> {
    DeviceHandle::new(client.service_id().device)
}

/// The number in `cuda:N`, or `None` for another kind of device.
pub(super) fn index(device: &CubeDevice) -> Option<usize> {
    match device {
        CubeDevice::Cuda(device) => Some(device.index),
        _ => None,
    }
}

/// Fails if the device is not there. CubeCL would panic when it opened it.
pub(crate) fn check_exists(device: &CubeDevice) -> Result<(), String> {
    let index = index(device).expect("a CUDA device");
    match CudaRuntime::enumerate_devices(0).len() {
        count if index < count => Ok(()),
        count => Err(format!("there is no cuda device {index}: {count} found")),
    }
}
