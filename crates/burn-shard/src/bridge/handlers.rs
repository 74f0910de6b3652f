//! What the server does with our custom ops.

use burn::backend::{
    ir::{CustomOpIr, HandleContainer, IrVisitorMut, OperationIr, TensorIr, TensorStatus},
    ops::IntTensorOps,
};
use burn_router::{RouterClient, RouterTensor};
use burn_shard_backend::{Control, Error, MeshClient, Sharded, ShardedTensor};
use burn_shard_kernels::MemberBackend;

use super::mailbox::{Mailbox, MeshRequest};

type Handles<B> = HandleContainer<ShardedTensor<B>>;

/// Takes an op's input. Burn sends an op to the device of one input, so the others may be on another mesh.
fn take<B: MemberBackend>(
    client: &MeshClient<B>,
    handles: &mut Handles<B>,
    input: &TensorIr,
) -> ShardedTensor<B> {
    if !handles.has_handle(&input.id) {
        return client.register_failure(Error::Foreign(input.shape.clone()));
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
    op.visit_mut(&mut Renaming { client, handles });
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
    let Some(request) = mailbox.take(op.scalars[0].elem()) else {
        return;
    };
    match request {
        MeshRequest::Call(call) => {
            // Through a clone, the call only borrows each input.
            let mut tensors: Vec<_> = inputs.iter().map(|own| own.clone().into_ir()).collect();
            for mut output in op.outputs.iter().cloned() {
                Renaming { client, handles }.visit_tensor_mut(&mut output);
                tensors.push(output);
            }
            call(client, &tensors);
        }
        MeshRequest::Run(ops) => {
            for op in ops {
                forward(client, handles, op);
            }
            // CubeCL batches its launches too, and the next ops may be long in coming.
            client.start_queued();
        }
        MeshRequest::Register(id, data) => {
            handles.register_handle(id, client.register_tensor_data(data));
        }
        MeshRequest::PrepareRead(id) => {
            handles.register_handle(id, client.download(inputs.remove(0)));
        }
        MeshRequest::Send(handover) => {
            handover.get_or_init(|| client.read(&inputs.remove(0).into_ir()));
        }
        MeshRequest::Receive(id, handover) => {
            let tensor = match handover.wait() {
                Ok(data) => client.register_tensor_data(data.clone()),
                Err(error) => client.register_failure(error.clone()),
            };
            handles.register_handle(id, tensor);
        }
    }
}
