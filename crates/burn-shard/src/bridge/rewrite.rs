//! The requests of Burn 0.22.1's client that the relay turns into custom ops.
//!
//! - A run of ops. The server would hand each from thread to thread, and take it apart only to put it
//!   together again, which takes longer than a small op does.
//! - A cast between integer types. The server's interpreter calls it unreachable, and the panic comes
//!   before any backend sees the op.
//! - A large tensor's data. The server drops the connection at a message of 1 GiB.
//! - A move between two meshes. One server would fetch the tensor from the other, by a route that takes
//!   no token and has the same limit.
//! - A read. The server finishes it on the thread that serves all connections. That thread has no pool
//!   for the members, and must not be kept by all the work that the read waits for.
//!
//! Each ends with the first version of Burn whose server takes that request as it is.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use burn::backend::ir::{CustomOpIr, OperationIr, ScalarIr, TensorId, TensorIr, TensorStatus};
use burn_shard_kernels::Kernel;
use burn_std::id::StreamId;
use parking_lot::Mutex;
use rmpv::Value;

use super::mailbox::{Handover, Mailbox, MeshRequest, REQUEST};
use crate::compat::messages::{self, ClientTask};

/// The addresses of all meshes. Moves between them are handed over in memory.
pub(super) static MESHES: Mutex<Vec<SocketAddr>> = Mutex::new(Vec::new());

/// Returns the message that the server is to get. At one that it does not know, it stops the mesh and
/// returns `None`, since passing that on could skip a workaround unnoticed.
pub(super) fn rewrite(message: &[u8], mailbox: &Mailbox) -> Option<Vec<u8>> {
    /// The client counts its ids upwards.
    static NEXT_ID: AtomicU64 = AtomicU64::new(u64::MAX);

    let is_mesh = |address| MESHES.lock().contains(&address);
    let Some(tasks) = messages::decode(message, backend_takes, is_mesh) else {
        let cause = "the mesh has stopped, since Burn sent a message that burn-shard does not know";
        mailbox.break_off(cause.to_owned());
        // Burn's own calls report only that the connection has closed.
        eprintln!("burn-shard: {cause}");
        return None;
    };
    let request = |stream: StreamId, inputs: &[TensorIr], request| {
        let ticket = vec![ScalarIr::UInt(mailbox.post(request))];
        let op = CustomOpIr::with_scalars(REQUEST, inputs, &[], ticket);
        messages::custom_op_task(stream, &op)
    };
    let mut rewritten = Vec::new();
    let mut tasks = tasks.into_iter().peekable();
    while let Some(task) = tasks.next() {
        let task = match task {
            ClientTask::Op(stream, first) => {
                let mut ops = vec![first];
                let follows = |t: &ClientTask| matches!(t, ClientTask::Op(s, _) if *s == stream);
                while let Some(ClientTask::Op(_, op)) = tasks.next_if(follows) {
                    ops.push(op);
                }
                request(stream, &[], MeshRequest::Run(ops))
            }
            ClientTask::LargeTensor(stream, id, data) => {
                request(stream, &[], MeshRequest::Register(id, data))
            }
            ClientTask::Send(stream, tensor, key) => {
                request(stream, &[tensor], MeshRequest::Send(handover(key)))
            }
            ClientTask::Receive(stream, id, key) => {
                request(stream, &[], MeshRequest::Receive(id, handover(key)))
            }
            ClientTask::Read(number, stream, tensor) => {
                let result = TensorIr {
                    id: TensorId::new(NEXT_ID.fetch_sub(1, Relaxed)),
                    status: TensorStatus::ReadWrite,
                    ..tensor.clone()
                };
                let prepare = MeshRequest::PrepareRead(result.id);
                rewritten.push(request(stream, &[tensor], prepare));
                messages::read_task(number, stream, &result)
            }
            ClientTask::Other(task) => task,
        };
        rewritten.push(task);
    }
    Some(messages::encode(&Value::Array(rewritten)))
}

/// Whether the backend can run the op as it is.
fn backend_takes(op: &OperationIr) -> bool {
    match op {
        OperationIr::Init(_) | OperationIr::Distributed(_) => false,
        OperationIr::Custom(custom) => Kernel::NAMES.contains(&custom.id.as_str()),
        _ => true,
    }
}

/// Returns the place for the value of the move that has this key. Each end asks once.
fn handover(key: Vec<u8>) -> Handover {
    static WAITING: Mutex<BTreeMap<Vec<u8>, Handover>> = Mutex::new(BTreeMap::new());
    let mut waiting = WAITING.lock();
    let first = waiting.remove(&key);
    first.unwrap_or_else(|| waiting.entry(key).or_default().clone())
}

#[test]
fn an_unknown_or_garbled_task_stops_the_mesh() {
    let stops = |task: &[u8]| {
        let mailbox = Mailbox::default();
        let rewritten = rewrite(&[b"\x91\x81\xa4Task\x81", task].concat(), &mailbox);
        assert_eq!(rewritten.is_none(), mailbox.breakage.initialized());
        rewritten.is_none()
    };
    assert!(!stops(b"\xa4Seed\x01"));
    assert!(stops(b"\xa4Weed\x01") && stops(b"\xaaReadTensor\x01") && stops(b"\xa4Se"));
}
