//! The way from a Burn `Device` to the sharding backend.
//!
//! Burn 0.22 reaches a third-party backend only as a remote device. So each mesh is served inside
//! the process, on loopback and behind a random token, and whatever is not a tensor op travels as a
//! custom op. Large tensors and calls stay in a [`mailbox`], and their op carries only a ticket. A
//! [`relay`] between Burn's client and Burn's server [rewrites](rewrite) what the server cannot take.
//! No public type mentions any of this.
//!
//! Burn's server has a `/data` route for transfers between servers, which takes no token. On Linux the
//! listeners accept no connection after the mesh's own. Elsewhere local users can reach the route, which
//! serves only a tensor that the program is moving to another Burn server, under a random 64-bit id.

mod handlers;
mod inner;
mod lazy;
mod mailbox;
mod pool;
#[cfg(feature = "mpi")]
mod ranks;
mod relay;
mod rewrite;
mod server;

use std::sync::{
    atomic::{AtomicBool, Ordering::Relaxed},
    mpsc,
};

use burn::{
    backend::{
        BackendTensor, DispatchKindConversion, DispatchTensor, Remote, RemoteDevice,
        ir::{CustomOpIr, ScalarIr, TensorId, TensorIr},
    },
    tensor::{DType, Device, TensorData},
};
use burn_remote::CustomOpClient;
use burn_shard_backend::{Control, Error as BackendError, Source, Use};
use burn_shard_kernels::Kernel;

use mailbox::{Mailbox, MeshRequest, REQUEST};
pub(crate) use pool::{Lease, find};

use crate::{Error, Offload};

/// A served group of members, and the device that is connected to it.
pub(crate) struct Link {
    pub device: Device,
    pub members: Vec<Device>,
    /// How many of them, from the first on, are in this process.
    pub own_members: usize,
    remote: RemoteDevice,
    mailbox: Mailbox,
    control: Box<dyn Control>,
    offloads: AtomicBool,
    is_limited: AtomicBool,
}

impl Link {
    /// Returns the backend, once it has run every op sent so far.
    pub fn control(&self) -> Result<&dyn Control, Error> {
        self.sync()?;
        Ok(&*self.control)
    }

    fn sync(&self) -> Result<(), Error> {
        let synced = self.device.sync();
        synced.map_err(|error| match self.mailbox.breakage.get() {
            Some(cause) => Error::Execution(cause.clone()),
            None => error.into(),
        })
    }

    pub fn set_memory_limit(&self, bytes: u64) -> Result<(), Error> {
        self.control()?.set_memory_limit(bytes)?;
        self.is_limited.store(true, Relaxed);
        Ok(())
    }

    /// Whether an op may be refused for lack of room, within a limit or on a disk.
    pub fn may_refuse_room(&self) -> bool {
        self.is_limited.load(Relaxed) || self.offloads()
    }

    pub fn set_offload(&self, offload: Offload) -> Result<(), Error> {
        self.control()?.set_offload(offload)?;
        self.offloads.store(true, Relaxed);
        Ok(())
    }

    pub fn offloads(&self) -> bool {
        self.offloads.load(Relaxed)
    }

    /// Makes a tensor in a weight's placement. The data is handed over, not serialised.
    pub fn upload(
        &self,
        data: TensorData,
        source: Option<Source>,
    ) -> Result<DispatchTensor, Error> {
        let id = self.client().create_empty_handle();
        let output = TensorIr::uninit(id, data.shape().clone(), data.dtype());
        let ((), mut outputs) = self.exchange([], &[output], |backend, made| {
            backend.upload(made[0].id, data, source)
        })?;
        Ok(outputs.remove(0))
    }

    /// Finds room for these updates. If there is any, no op is refused room until [`Link::end_updates`].
    pub fn begin_updates(&self, uses: Vec<(DispatchTensor, Use)>) -> Result<(), Error> {
        let (tensors, uses): (Vec<_>, Vec<_>) = uses.into_iter().unzip();
        let (sender, reply) = mpsc::channel();
        let ticket = self.tell(tensors, move |backend, tensors| {
            let ids = tensors.iter().map(|tensor| tensor.id);
            let _ = sender.send(backend.begin_updates(ids.zip(uses).collect()));
        });
        let synced = self.sync();
        match reply.try_recv() {
            Ok(Ok(())) => synced.inspect_err(|_| self.end_updates()),
            Ok(Err(refusal)) => Err(refusal.into()),
            Err(_) => synced.inspect_err(|_| drop(self.mailbox.take(ticket))),
        }
    }

    pub fn end_updates(&self) {
        self.tell([], |backend, _| backend.end_updates());
    }

    pub fn run(&self, kernel: Kernel, inputs: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
        let client = self.client();
        let inputs: Vec<_> = inputs.into_iter().map(into_ir).collect();
        self.register(kernel.to_ir(&inputs, || client.create_empty_handle()))
    }

    /// Sends the ops so far. That fails only on a dead device, which the next sync or read reports.
    pub fn flush(&self) {
        let _ = self.device.flush();
    }

    /// Has the backend run `call` in order with this thread's ops, without waiting for it. The call gets
    /// the tensors, which must be without autodiff, under the backend's ids. Returns the request's ticket.
    pub fn tell(
        &self,
        tensors: impl IntoIterator<Item = DispatchTensor>,
        call: impl FnOnce(&dyn Control, &[TensorIr]) + Send + 'static,
    ) -> u64 {
        self.send(tensors, &[], MeshRequest::Call(Box::new(call))).0
    }

    /// Like [`Link::tell`], but waits for the result.
    pub fn ask<R: Send + 'static>(
        &self,
        tensors: impl IntoIterator<Item = DispatchTensor>,
        call: impl FnOnce(&dyn Control, &[TensorIr]) -> Result<R, BackendError> + Send + 'static,
    ) -> Result<R, Error> {
        Ok(self.exchange(tensors, &[], call)?.0)
    }

    /// Like [`Link::ask`], for a call that also makes tensors. It gets those after its inputs.
    fn exchange<R: Send + 'static>(
        &self,
        inputs: impl IntoIterator<Item = DispatchTensor>,
        outputs: &[TensorIr],
        call: impl FnOnce(&dyn Control, &[TensorIr]) -> Result<R, BackendError> + Send + 'static,
    ) -> Result<(R, Vec<DispatchTensor>), Error> {
        let (sender, reply) = mpsc::channel();
        let request = MeshRequest::Call(Box::new(move |backend, tensors| {
            let _ = sender.send(call(backend, tensors));
        }));
        let (ticket, outputs) = self.send(inputs, outputs, request);
        // Ops are sent in batches, and a dead device never answers: only a sync settles both.
        self.sync()
            .inspect_err(|_| drop(self.mailbox.take(ticket)))?;
        let lost = |_| Error::Execution("the mesh did not answer".to_owned());
        Ok((reply.try_recv().map_err(lost)??, outputs))
    }

    fn send(
        &self,
        inputs: impl IntoIterator<Item = DispatchTensor>,
        outputs: &[TensorIr],
        request: MeshRequest,
    ) -> (u64, Vec<DispatchTensor>) {
        let inputs: Vec<_> = inputs.into_iter().map(into_ir).collect();
        let ticket = self.mailbox.post(request);
        let op = CustomOpIr::with_scalars(REQUEST, &inputs, outputs, vec![ScalarIr::UInt(ticket)]);
        // Burn's fusion may reorder custom ops unless they are flushed alone.
        self.flush();
        let outputs = self.register(op);
        self.flush();
        (ticket, outputs)
    }

    fn register(&self, op: CustomOpIr) -> Vec<DispatchTensor> {
        let dtypes: Vec<_> = op.outputs.iter().map(|output| output.dtype).collect();
        let wrap = |(tensor, dtype): (_, DType)| {
            let tensor = match dtype {
                DType::Bool(_) => BackendTensor::Bool(tensor),
                dtype if dtype.is_float() => BackendTensor::Float(tensor),
                _ => BackendTensor::Int(tensor),
            };
            <DispatchTensor as DispatchKindConversion<Remote>>::from_backend(tensor)
        };
        let outputs = self.client().register(op);
        outputs.into_iter().zip(dtypes).map(wrap).collect()
    }

    fn client(&self) -> CustomOpClient {
        CustomOpClient::new(&self.remote)
    }
}

/// Returns the id of a mesh's tensor, which must be without autodiff.
pub(crate) fn id_of(tensor: DispatchTensor) -> TensorId {
    into_ir(tensor).id
}

/// The tensor must be a mesh's, and without autodiff.
fn into_ir(tensor: DispatchTensor) -> TensorIr {
    match <DispatchTensor as DispatchKindConversion<Remote>>::try_into_backend(tensor) {
        Ok(
            BackendTensor::Float(tensor) | BackendTensor::Int(tensor) | BackendTensor::Bool(tensor),
        ) => tensor.into_ir(),
        _ => unreachable!("callers pass plain tensors of this mesh"),
    }
}

pub(crate) const MAX_MEMBERS: usize = 1024;

pub(crate) fn check_count(members: usize) -> Result<(), String> {
    match members {
        1..=MAX_MEMBERS => Ok(()),
        _ => Err(format!("it takes 1 to {MAX_MEMBERS} members")),
    }
}
