//! What the server does with our custom ops.

use burn::backend::{
    ir::{CustomOpIr, HandleContainer, IrVisitorMut, OperationIr, TensorIr, TensorStatus},
    ops::IntTensorOps,
};
use burn_router::{RouterClient, RouterTensor};
use burn_shard_backend::{MeshClient, Placement, Sharded, ShardedTensor};
use burn_shard_kernels::MemberBackend;

use super::mailbox::{Mailbox, MeshRequest, Reply};
use crate::Error;

type Handles<B> = HandleContainer<ShardedTensor<B>>;

/// Takes an op's input. Burn sends an op to the device of one input, so the others may be on another mesh.
fn take<B: MemberBackend>(
    client: &MeshClient<B>,
    handles: &mut Handles<B>,
    input: &TensorIr,
) -> ShardedTensor<B> {
    if !handles.has_handle(&input.id) {
        return client.register_failure(burn_shard_backend::Error::Foreign(input.shape.clone()));
    }
    handles.get_tensor_handle(input).handle
}

pub(super) fn cast_ints<B: MemberBackend>(handles: &mut Handles<B>, op: &CustomOpIr) {
    let ([input], [output]) = op.as_fixed();
    let tensor = handles.get_tensor_handle(input).handle;
    let cast = Sharded::<B>::int_cast(tensor, output.dtype.into());
    handles.register_handle(output.id, cast);
}

/// Passes an op on to the sharding backend, under that backend's tensor ids.
pub(super) fn forward<B: MemberBackend>(
    client: &MeshClient<B>,
    handles: &mut Handles<B>,
    mut op: OperationIr,
) {
    if let OperationIr::Drop(tensor) = op {
        handles.remove_handle(tensor.id);
        return;
    }
    let mut renaming = Renaming { client, handles };
    op.visit_mut(&mut renaming);
    client.register_op(op);
}

struct Renaming<'a, B: MemberBackend> {
    client: &'a MeshClient<B>,
    handles: &'a mut Handles<B>,
}

impl<B: MemberBackend> IrVisitorMut for Renaming<'_, B> {
    fn visit_tensor_mut(&mut self, tensor: &mut TensorIr) {
        if tensor.status != TensorStatus::NotInit {
            *tensor = take(self.client, self.handles, tensor).into_ir();
            return;
        }
        let id = self.client.create_empty_handle();
        let output = RouterTensor::new(id, tensor.shape.clone(), tensor.dtype, self.client.clone());
        self.handles.register_handle(tensor.id, output);
        tensor.id = id;
    }
}

pub(super) fn answer<B: MemberBackend>(
    client: &MeshClient<B>,
    mailbox: &Mailbox,
    handles: &mut Handles<B>,
    op: &CustomOpIr,
) {
    // An input that stayed in `handles` would leak.
    let inputs = op.inputs.iter().map(|input| take(client, handles, input));
    let mut inputs: Vec<_> = inputs.collect();
    let ticket = op.scalars[0].elem();
    let Some(request) = mailbox.take(ticket) else {
        return;
    };
    let reply = match request {
        MeshRequest::Upload(data, source) => {
            let (tensor, placed) = client.upload(data, source);
            handles.register_handle(op.outputs[0].id, tensor);
            placed.map(|()| Reply::Done)
        }
        MeshRequest::Download => client.read(inputs.remove(0)).map(Reply::Data),
        MeshRequest::Placement => client.placement(&inputs[0]).map(Reply::Placement),
        MeshRequest::Place(target) => client.place(&inputs[0], target).map(|()| Reply::Done),
        MeshRequest::Pieces => {
            let pieces = inputs.iter().map(|input| Ok(client.pieces(input)?));
            Ok(Reply::Pieces(pieces.collect()))
        }
        MeshRequest::StartPool => return mailbox.answer(ticket, start_pool()),
        MeshRequest::Run(ops) => {
            for op in ops {
                forward(client, handles, op);
            }
            // CubeCL batches its launches too, and the next ops may be long in coming.
            return client.start_queued();
        }
        MeshRequest::Register(id, data) => {
            return handles.register_handle(id, client.register_tensor_data(data));
        }
        MeshRequest::PrepareRead(id) => {
            return handles.register_handle(id, client.download(inputs.remove(0)));
        }
        MeshRequest::Send(handover) => {
            handover.get_or_init(|| client.read(inputs.remove(0)));
            return;
        }
        MeshRequest::Receive(id, handover) => {
            let tensor = match handover.wait() {
                Ok(data) => client.register_tensor_data(data.clone()),
                Err(error) => client.register_failure(error.clone()),
            };
            return handles.register_handle(id, tensor);
        }
        MeshRequest::PlaceDeferredLater(targets) => {
            for (tensor, target) in inputs.iter().zip(targets) {
                if let Ok(Placement::Deferred) = client.placement(tensor) {
                    let _ = client.place(tensor, target);
                }
            }
            return;
        }
        MeshRequest::Taping(taping) => return client.set_taping(taping),
        MeshRequest::BeginUpdates(uses) => {
            client.begin_updates(&inputs, uses).map(|()| Reply::Done)
        }
        MeshRequest::EndUpdates => return client.end_updates(),
        MeshRequest::PlaceLater(target) => {
            // A tensor that has failed keeps its failure for whoever reads it.
            let _ = client.place(&inputs[0], target);
            return;
        }
    };
    mailbox.answer(ticket, reply.map_err(Error::from));
}

/// Makes this thread the first of a new pool. Whoever waits for the mesh may be holding every thread
/// of rayon's global one.
fn start_pool() -> Result<Reply, Error> {
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(rayon::current_num_threads())
        .thread_name(|index| format!("burn-shard-member-{index}"))
        .use_current_thread()
        .build()
        .map_err(|error| Error::Members(format!("no threads for its members: {error}")))?;
    // A link is never freed, so neither is its pool.
    std::mem::forget(pool);
    Ok(Reply::Done)
}
