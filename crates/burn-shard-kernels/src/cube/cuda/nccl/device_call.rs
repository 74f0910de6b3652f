//! One device's part in a collective.

use std::sync::{Arc, Barrier};

use burn_cubecl::tensor::CubeTensor;
use cudarc::driver::sys::CUstream;

use super::library::{CallArgs, NcclComm};
use crate::cube::cuda::{
    side_stream::{InFlight, SideStream},
    stream::{Addresses, index},
    switch::{self, Switch},
    watchdog::{self, QueuedCollective},
};

pub(super) struct DeviceCall<F> {
    pub input: CubeTensor,
    pub output_bytes: usize,
    /// Calls NCCL on the device's thread.
    pub call: F,
}

impl<F: FnOnce(CallArgs) -> Result<(), String> + Send + 'static> DeviceCall<F> {
    /// Queues the call. The threads of this process's devices meet at the `barrier` before and after it.
    ///
    /// A driver call that allocates, frees or loads a kernel can wait for any GPU, and so for one whose
    /// NCCL kernel waits in turn for the caller's. Only the devices' threads make such calls, and between
    /// the two meetings they make none.
    pub fn begin(
        self,
        output: &CubeTensor,
        communicator: NcclComm,
        barrier: Arc<Barrier>,
    ) -> InFlight {
        let Self { input, call, .. } = self;
        let device = index(&output.device).expect("a CUDA device");
        let call = move |stream: CUstream, at: Addresses| {
            let args = CallArgs {
                input: at.inputs[0],
                output: at.output.expect("a collective has an output"),
                communicator,
                stream: stream.cast(),
            };
            watchdog::in_nccl(device, || {
                barrier.wait();
                if let Err(reason) = call(args) {
                    fail(device, &reason);
                }
                barrier.wait();
            });
            Ok(())
        };
        let awaited = Awaited(device);
        let queued = move |interval| {
            std::mem::forget(awaited);
            let health = Arc::new(move || communicator.health());
            watchdog::follow(device, QueuedCollective { interval, health });
        };
        let inputs = [&input.handle];
        let side = SideStream::Collectives;
        side.transfer(&output.client, &inputs, Some(&output.handle), call, queued)
    }
}

/// Ends the process if a device's call is dropped unmade, since the other devices would wait for it.
struct Awaited(usize);

impl Drop for Awaited {
    fn drop(&mut self) {
        fail(self.0, "the GPU has crashed, and cannot take part");
    }
}

fn fail(device: usize, reason: &str) -> ! {
    watchdog::end_process(&format!(
        "a collective failed on cuda:{device}: {reason}. NCCL_DEBUG=WARN may say more, and {}={} does \
         without NCCL",
        switch::VARIABLE,
        Switch::Nccl
    ))
}
