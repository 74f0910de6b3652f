//! The way from a Burn `Device` to the sharding backend.
//!
//! Burn 0.22 reaches a third-party backend only as a remote device. So each mesh is served inside
//! the process, on loopback and behind a random token, and whatever is not a tensor op travels as a
//! custom op. Large tensors and queries stay in a [`mailbox`], and their op carries only a ticket. A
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

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use burn::{
    backend::{
        BackendTensor, DispatchKindConversion, DispatchTensor, Remote, RemoteDevice,
        ir::{CustomOpIr, ScalarIr, TensorId, TensorIr},
    },
    tensor::{DType, Device, TensorData},
};
use burn_remote::CustomOpClient;
use burn_shard_backend::{Pieces, Placement, Source, Taping, Target, Use};
use burn_shard_kernels::Kernel;

use mailbox::{Mailbox, MeshRequest, REQUEST, Reply};
pub(crate) use pool::{Lease, find};
pub(crate) use server::Control;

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
        synced.map_err(|error| match self.mailbox.breakage().get() {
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
        let (_, mut outputs) = self.ask(MeshRequest::Upload(data, source), &[], &[output])?;
        Ok(outputs.remove(0))
    }

    pub fn download(&self, tensor: DispatchTensor) -> Result<TensorData, Error> {
        match self.ask(MeshRequest::Download, &[into_ir(tensor)], &[])?.0 {
            Reply::Data(data) => Ok(data),
            _ => unreachable!("a download is answered with data"),
        }
    }

    pub fn placement(&self, tensor: DispatchTensor) -> Result<Placement, Error> {
        match self.ask(MeshRequest::Placement, &[into_ir(tensor)], &[])?.0 {
            Reply::Placement(placement) => Ok(placement),
            _ => unreachable!("a query is answered with a placement"),
        }
    }

    /// Moves a tensor between members. That changes no value, so autodiff need not know of it.
    pub fn place(&self, tensor: DispatchTensor, target: Target) -> Result<(), Error> {
        self.ask(MeshRequest::Place(target), &[into_ir(tensor)], &[])?;
        Ok(())
    }

    /// Like [`Link::place`], without waiting. A tensor that has failed keeps its failure.
    pub fn place_later(&self, tensor: DispatchTensor, target: Target) {
        self.send(MeshRequest::PlaceLater(target), &[into_ir(tensor)], &[]);
    }

    /// Like [`Link::place_later`], for those of these tensors that are deferred.
    pub fn place_deferred_later(&self, tensors: Vec<(DispatchTensor, Target)>) {
        let into_input = |(tensor, target)| (into_ir(tensor), target);
        let (inputs, targets): (Vec<_>, _) = tensors.into_iter().map(into_input).unzip();
        self.send(MeshRequest::PlaceDeferredLater(targets), &inputs, &[]);
    }

    /// Snapshots of tensors, to be read a slice at a time and on any thread.
    pub fn pieces(
        &self,
        tensors: Vec<DispatchTensor>,
    ) -> Result<Vec<Result<Pieces, Error>>, Error> {
        let inputs: Vec<_> = tensors.into_iter().map(into_ir).collect();
        match self.ask(MeshRequest::Pieces, &inputs, &[])?.0 {
            Reply::Pieces(pieces) => Ok(pieces),
            _ => unreachable!("a snapshot is answered with pieces"),
        }
    }

    /// Takes effect in order with this thread's ops, without waiting for them.
    pub fn set_taping(&self, taping: Taping) {
        self.send(MeshRequest::Taping(taping), &[], &[]);
    }

    /// Finds room for these updates. If there is any, no op is refused room until [`Link::end_updates`].
    pub fn begin_updates(&self, uses: Vec<(DispatchTensor, Use)>) -> Result<(), Error> {
        let into_input = |(tensor, using)| (into_ir(tensor), using);
        let (inputs, uses): (Vec<_>, _) = uses.into_iter().map(into_input).unzip();
        let (ticket, _) = self.send(MeshRequest::BeginUpdates(uses), &inputs, &[]);
        let synced = self.sync();
        match self.mailbox.collect(ticket) {
            Some(Ok(_)) => synced.inspect_err(|_| self.end_updates()),
            Some(Err(refusal)) => Err(refusal),
            None => synced,
        }
    }

    pub fn end_updates(&self) {
        self.send(MeshRequest::EndUpdates, &[], &[]);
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

    fn ask(
        &self,
        request: MeshRequest,
        inputs: &[TensorIr],
        outputs: &[TensorIr],
    ) -> Result<(Reply, Vec<DispatchTensor>), Error> {
        let (ticket, outputs) = self.send(request, inputs, outputs);
        // Ops are sent in batches, and a dead device never answers: only a sync settles both.
        let synced = self.sync();
        let reply = self.mailbox.collect(ticket);
        synced?;
        let lost = || Error::Execution("the mesh did not answer".to_owned());
        Ok((reply.ok_or_else(lost)??, outputs))
    }

    fn send(
        &self,
        request: MeshRequest,
        inputs: &[TensorIr],
        outputs: &[TensorIr],
    ) -> (u64, Vec<DispatchTensor>) {
        let ticket = self.mailbox.post(request);
        let op = CustomOpIr::with_scalars(REQUEST, inputs, outputs, vec![ScalarIr::UInt(ticket)]);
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
