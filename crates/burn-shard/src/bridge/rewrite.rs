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
//!
//! A message is a list of tasks in MessagePack. Enum variants are maps of one entry, and structs are
//! arrays of their fields.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use burn::{
    backend::ir::{OperationIr, TensorId, TensorIr, TensorStatus},
    tensor::TensorData,
};
use burn_shard_kernels::KernelKind;
use burn_std::id::StreamId;
use rmpv::{Value, decode::read_value, encode::write_value};
use serde::{
    Serialize,
    de::{DeserializeOwned, IgnoredAny},
};
use tokio_tungstenite::tungstenite::Message;

use super::mailbox::{Mailbox, Parcel, REQUEST, Request};

/// The id of the custom op that stands for the cast.
pub(super) const INT_CAST: &str = "IntCast";

/// From this size on, handing the data over is also faster than sending it again.
const LARGE_DATA_BYTES: usize = 1 << 20;

/// What the devices of all meshes call their servers.
static MESHES: Mutex<Vec<SocketAddr>> = Mutex::new(Vec::new());

/// Has moves to and from this address handed over in memory.
pub(super) fn add_mesh(address: SocketAddr) {
    let mut meshes = MESHES.lock().unwrap_or_else(PoisonError::into_inner);
    meshes.push(address);
}

fn is_mesh(address: SocketAddr) -> bool {
    let meshes = MESHES.lock().unwrap_or_else(PoisonError::into_inner);
    meshes.contains(&address)
}

pub(super) fn rewrite(message: Message, mailbox: &Mailbox) -> Message {
    match &message {
        Message::Binary(bytes) if let Some(tasks) = rewrite_tasks(bytes, mailbox) => {
            Message::binary(encode(&Value::Array(tasks)))
        }
        _ => message,
    }
}

fn rewrite_tasks(mut bytes: &[u8], mailbox: &Mailbox) -> Option<Vec<Value>> {
    let count = rmp::decode::read_array_len(&mut bytes).ok()?;
    let mut tasks = Vec::new();
    let mut run = Vec::new();
    for remaining in (0..count).rev() {
        if let Some((stream, op)) = take_op(&mut bytes) {
            if run.last().is_some_and(|(last, _)| *last != stream) {
                tasks.extend(as_one_request(&mut run, mailbox));
            }
            run.push((stream, op));
            continue;
        }
        tasks.extend(as_one_request(&mut run, mailbox));
        if remaining == 0
            && bytes.len() >= LARGE_DATA_BYTES
            && let Some(task) = without_data(bytes, mailbox)
        {
            tasks.push(task);
            break;
        }
        let task = read_value(&mut bytes).ok()?;
        let mut task = move_between_meshes(&task, mailbox).unwrap_or(task);
        rename_casts(&mut task);
        tasks.extend(prepared_read(&task, mailbox).unwrap_or_else(|| vec![task]));
    }
    tasks.extend(as_one_request(&mut run, mailbox));
    Some(tasks)
}

/// Reads the next task if it is an op that the backend can take as it is.
fn take_op(bytes: &mut &[u8]) -> Option<(StreamId, OperationIr)> {
    let mut rest = bytes.strip_prefix(b"\x81\xa4Task\x81\xb1RegisterOperation")?;
    // Reading it from `rest` in one pass would compile a second decoder of every op.
    let (stream, op) = rmp_serde::from_slice(rest).ok()?;
    rmp_serde::from_read::<_, IgnoredAny>(&mut rest).ok()?;
    match &op {
        OperationIr::Init(_) | OperationIr::Distributed(_) => return None,
        OperationIr::Custom(custom) if custom.id.parse::<KernelKind>().is_err() => return None,
        _ => {}
    }
    *bytes = rest;
    Some((stream, op))
}

/// Empties a run of one stream's ops into a request, unless there are none.
fn as_one_request(run: &mut Vec<(StreamId, OperationIr)>, mailbox: &Mailbox) -> Option<Value> {
    let stream = to_value(&run.first()?.0);
    let ops = run.drain(..).map(|(_, op)| op).collect();
    Some(request(&stream, None, Request::Run(ops), mailbox))
}

/// Takes the last task of a message, if it has a tensor's data. Large data is always last, as the
/// client sends its batch as soon as that is large.
fn without_data(mut bytes: &[u8], mailbox: &Mailbox) -> Option<Value> {
    bytes = bytes.strip_prefix(b"\x81\xa4Task\x81\xaeRegisterTensor\x93")?;
    let stream = read_value(&mut bytes).ok()?;
    let id = decode(&read_value(&mut bytes).ok()?)?;
    bytes = bytes.strip_prefix(b"\x93")?;
    // The client writes the length modulo 4 GiB. Only the shape and the dtype follow the data.
    let stated = rmp::decode::read_bin_len(&mut bytes).ok()? as u64;
    let wrapped = (bytes.len() as u64).checked_sub(stated)? >> 32 << 32;
    let (values, mut rest) = bytes.split_at((stated + wrapped) as usize);
    let shape: Vec<usize> = decode(&read_value(&mut rest).ok()?)?;
    let dtype = decode(&read_value(&mut rest).ok()?)?;

    let data = TensorData::from_bytes_vec(values.to_vec(), shape, dtype);
    Some(request(&stream, None, Request::Register(id, data), mailbox))
}

fn move_between_meshes(task: &Value, mailbox: &Mailbox) -> Option<Value> {
    let fields = |name: &str| task["Task"][name].as_array().map(Vec::as_slice);
    if let Some([stream, tensor, _, key, target]) = fields("ExposeTensorRemote") {
        let send = Request::Send(parcel(key, target)?);
        return Some(request(stream, Some(tensor), send, mailbox));
    }
    let [stream, source, id] = fields("RegisterTensorRemote")? else {
        return None;
    };
    let receive = Request::Receive(decode::<TensorId>(id)?, parcel(&source[0], &source[1])?);
    Some(request(stream, None, receive, mailbox))
}

/// A request that does the read's work, and then a read of its result.
fn prepared_read(task: &Value, mailbox: &Mailbox) -> Option<Vec<Value>> {
    /// The client counts its ids upwards.
    static NEXT_ID: AtomicU64 = AtomicU64::new(u64::MAX);

    let [reply_to, stream, tensor] = task["Task"]["ReadTensor"].as_array()?.as_slice() else {
        return None;
    };
    let result = TensorIr {
        id: TensorId::new(NEXT_ID.fetch_sub(1, Relaxed)),
        status: TensorStatus::ReadWrite,
        ..decode(tensor)?
    };
    let prepare = Request::PrepareRead(result.id);
    let read = Value::Array(vec![reply_to.clone(), stream.clone(), to_value(&result)]);
    Some(vec![
        request(stream, Some(tensor), prepare, mailbox),
        variant("Task", variant("ReadTensor", read)),
    ])
}

/// The parcel of the move that has this key, if its other end is a mesh. Each end asks once.
fn parcel(key: &Value, peer: &Value) -> Option<Parcel> {
    static WAITING: Mutex<BTreeMap<Vec<u8>, Parcel>> = Mutex::new(BTreeMap::new());

    let address = &peer["WebSocket"];
    let address = format!("{}:{}", address[1].as_str()?, address[2].as_u64()?);
    if !is_mesh(address.parse().ok()?) {
        return None;
    }
    let mut waiting = WAITING.lock().unwrap_or_else(PoisonError::into_inner);
    let key = encode(key);
    match waiting.remove(&key) {
        Some(parcel) => Some(parcel),
        None => Some(waiting.entry(key).or_default().clone()),
    }
}

/// The task that has the server answer a request.
fn request(stream: &Value, input: Option<&Value>, request: Request, mailbox: &Mailbox) -> Value {
    let ticket = variant("UInt", mailbox.post(request).into());
    let op = custom_op(REQUEST, [input, None, Some(&ticket)]);
    let task = variant("RegisterOperation", vec![stream.clone(), op].into());
    variant("Task", task)
}

fn rename_casts(value: &mut Value) {
    if let Some([input, output]) = value["BaseInt"]["Cast"].as_array().map(Vec::as_slice) {
        *value = custom_op(INT_CAST, [Some(input), Some(output), None]);
        return;
    }
    match value {
        Value::Array(items) => items.iter_mut().for_each(rename_casts),
        Value::Map(entries) => entries.iter_mut().for_each(|(_, item)| rename_casts(item)),
        _ => {}
    }
}

/// With at most one input, one output and one scalar.
fn custom_op(id: &str, operands: [Option<&Value>; 3]) -> Value {
    let [inputs, outputs, scalars] = operands.map(|one| one.into_iter().cloned().collect());
    variant(
        "Custom",
        Value::Array(vec![id.into(), inputs, outputs, scalars]),
    )
}

fn variant(name: &str, content: Value) -> Value {
    Value::Map(vec![(name.into(), content)])
}

fn encode(value: &Value) -> Vec<u8> {
    let mut bytes = Vec::new();
    write_value(&mut bytes, value).expect("a vector takes any bytes");
    bytes
}

fn to_value(value: &impl Serialize) -> Value {
    let bytes = rmp_serde::to_vec(value).expect("the client has serialised one like it");
    read_value(&mut bytes.as_slice()).expect("it is MessagePack")
}

fn decode<T: DeserializeOwned>(value: &Value) -> Option<T> {
    rmp_serde::from_slice(&encode(value)).ok()
}
