//! Copies from one GPU to another.

use std::ffi::c_int;

use burn_backend::{DType, TensorMetadata};
use burn_cubecl::{CubeDevice, tensor::CubeTensor};

use super::{
    copying_stream, index,
    library::{BYTES, Half, NCCL, groups, succeeded},
};
use crate::{
    SendFault,
    cube::{
        cuda::{
            guard::{self, FastPath},
            stream::{enqueue, flush},
        },
        fault,
    },
};

/// Whether NCCL copies from one device to the other.
pub(in crate::cube) fn serves(from: &CubeDevice, to: &CubeDevice) -> bool {
    let (Some(sender), Some(receiver)) = (index(from), index(to)) else {
        return false;
    };
    NCCL.as_ref().is_some_and(|nccl| {
        guard::passes(from, FastPath::Copy { to: receiver }, || {
            nccl.connect(&pair(sender, receiver))?;
            let (source, want) = guard::input(from, &[1000], DType::F32, 0);
            let copy = send(source, to).map_err(|fault| match fault {
                SendFault::Sender(fault) => format!("the sender {fault}"),
                SendFault::Receiver(fault) => format!("the receiver {fault}"),
            });
            guard::compare(copy?, want)
        })
    })
}

/// Both directions share a group.
fn pair(sender: usize, receiver: usize) -> [usize; 2] {
    [sender.min(receiver), sender.max(receiver)]
}

/// Begins a copy of a dense tensor that nothing will write to. The receiver's work waits for it when
/// it first uses it, and the sender's never.
///
/// # Errors
///
/// If either end has no buffer. CubeCL would skip that half, and the other would wait for ever.
pub(in crate::cube) fn send(source: CubeTensor, to: &CubeDevice) -> Result<CubeTensor, SendFault> {
    fault::check(&source).map_err(SendFault::Sender)?;
    let nccl = NCCL.as_ref().expect("callers ask `serves`");
    let [sender, receiver] = [&source.device, to].map(|end| index(end).expect("it is CUDA's"));
    let bytes = source.shape().num_elements() * source.dtype.size();
    copying_stream().executes(|| {
        let mut copy = source.clone();
        copy.client = to.client();
        copy.device = to.clone();
        copy.handle = copy.client.empty(bytes);
        fault::check(&copy).map_err(SendFault::Receiver)?;

        let groups = groups();
        let ends = &groups[pair(sender, receiver).as_slice()];
        let ends = [ends[0], ends[1]];
        let run = move |half: Half, rank: usize, buffer: u64, stream| {
            let peer = 1 - rank as c_int;
            // SAFETY: the buffer holds `bytes`, and CubeCL keeps it until the stream has done this.
            succeeded(unsafe { half(buffer, bytes, BYTES, peer, ends[rank].handle(), stream) })
        };
        let rank = usize::from(sender > receiver);
        enqueue(
            &source.client,
            &[&source.handle],
            None,
            move |stream, at| run(nccl.send, rank, at.inputs[0], stream),
        );
        enqueue(&copy.client, &[], Some(&copy.handle), move |stream, at| {
            run(
                nccl.receive,
                1 - rank,
                at.output.expect("it has one"),
                stream,
            )
        });
        // Each half may block its thread until the other has been called.
        flush(&source.client);
        flush(&copy.client);
        Ok(copy)
    })
}
