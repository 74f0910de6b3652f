//! Copies between GPUs that neither race with the members' work nor wait for more of it than they must.
//!
//! CubeCL 0.11 runs NCCL on a stream of its own, and holds neither buffer for it. A plain `to_device`
//! may therefore land in memory that queued kernels still use, and its source may be reused before it
//! has been sent.

use burn_backend::{StreamId, ops::FloatTensorOps};
use burn_cubecl::{CubeBackend, CubeDevice, tensor::CubeTensor};
use cubecl::ir::{ElemType, UIntKind};

use super::launch::dense_copy;

/// From the stream that computes to the one that receives. CubeCL folds ids into a pool of 128
/// streams, and the ids next to a mesh's are likely to be other threads'.
const STREAM_OFFSET: u64 = 61;

/// Holds the source of a copy. Dropping it makes the sender's later work wait for the copy.
pub struct Sending {
    source: CubeTensor,
    stream: StreamId,
}

impl Drop for Sending {
    fn drop(&mut self) {
        let CubeTensor { client, handle, .. } = &self.source;
        self.stream.executes(|| {
            client.sync_collective();
            // This waits for the device's thread, not for the GPU. A thread that is behind would
            // give the source's memory to work that was issued before the line above.
            client.check([handle]).ok();
        });
    }
}

pub(super) fn send(tensor: CubeTensor, to: &CubeDevice) -> (CubeTensor, Option<Sending>) {
    if tensor.device == *to
        || tensor.device.runtime() != to.runtime()
        || !tensor.client.has_device_transport()
    {
        return (CubeBackend::float_to_device(tensor, to), None);
    }
    // One stream waits for another only for a buffer that is new to it, and a weight is updated in
    // place. A view would also be sent with all that lies between its rows.
    let (mut source, stream) = (dense_copy(tensor), StreamId::current());
    // CubeCL would refuse to send the result of a failed kernel, and the receiver would wait for ever.
    if let Err(error) = source.client.check([&source.handle]) {
        panic!("{error}");
    }
    let mut copy = source.clone();
    (copy.client, copy.device) = (to.client(), to.clone());

    // That stream's memory is only ever received into, and CubeCL frees it only once the streams
    // that read it are done. They wait for the copy when they first use it, and not before.
    let receiving = StreamId {
        value: stream.value.wrapping_add(STREAM_OFFSET),
    };
    // As bytes, since NCCL lacks some dtypes.
    let (handle, bytes) = (source.handle.clone(), ElemType::UInt(UIntKind::U8));
    copy.handle = receiving.executes(|| source.client.to_client(handle, &copy.client, bytes));
    (copy, Some(Sending { source, stream }))
}
