//! One device's part in a collective.

use std::sync::{Arc, Barrier};

use burn_cubecl::tensor::CubeTensor;
use cudarc::driver::sys::CUstream;

use super::library::Communicator;
use crate::cube::cuda::{
    side_stream::{InFlight, SideStream},
    stream::{Addresses, index},
    switch::{self, Switch},
    watchdog::{self, Collective},
};

pub(super) struct Share<F> {
    pub input: CubeTensor,
    pub output_bytes: usize,
    /// Calls NCCL on the device's thread.
    pub call: F,
}

/// All that a call of NCCL takes of its device.
pub(super) struct Site {
    pub input: u64,
    pub output: u64,
    pub communicator: Communicator,
    pub stream: CUstream,
}

impl<F: FnOnce(Site) -> Result<(), String> + Send + 'static> Share<F> {
    /// Queues the call. The threads of this process's devices meet at the `barrier` before and after it.
    ///
    /// A driver call that allocates, frees or loads a kernel can wait for any GPU, and so for one whose
    /// NCCL kernel waits in turn for the caller's. Only the devices' threads make such calls, and between
    /// the two meetings they make none.
    pub fn begin(
        self,
        output: &CubeTensor,
        communicator: Communicator,
        barrier: Arc<Barrier>,
    ) -> InFlight {
        let Self { input, call, .. } = self;
        let device = index(&output.device).expect("it is CUDA's");
        let call = move |stream, at: Addresses| {
            let site = Site {
                input: at.inputs[0],
                output: at.output.expect("it has one"),
                communicator,
                stream,
            };
            watchdog::in_nccl(device, || {
                barrier.wait();
                if let Err(reason) = call(site) {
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
            watchdog::follow(device, Collective { interval, health });
        };
        let (inputs, handle) = ([&input.handle], Some(&output.handle));
        SideStream::Collectives.transfer(&output.client, &inputs, handle, call, queued)
    }
}

/// A device that the others wait for. It is dropped only if its call is not made.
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
