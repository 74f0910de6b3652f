//! What Burn's remote client sends. Its types are private, so the bytes are read here.
//!
//! A message is a list of tasks in MessagePack. An enum's variant is a map of one entry, and a struct is
//! an array of its fields.

use std::net::SocketAddr;

use burn::{
    backend::ir::{CustomOpIr, OperationIr, TensorId, TensorIr},
    tensor::TensorData,
};
use burn_std::id::StreamId;
use rmpv::{Value, decode::read_value, encode::write_value};
use serde::{
    Serialize,
    de::{DeserializeOwned, IgnoredAny},
};

/// The id of the custom op that [`decode`] puts in the place of a cast between integer types.
pub const INT_CAST: &str = "IntCast";

/// From this size on, handing data over in memory is faster than sending it on.
const LARGE_DATA_BYTES: usize = 1 << 20;

/// Every variant of Burn's `RemoteMessage` and `Task`.
const VARIANTS: &str = "Init Close Seed RegisterOperation RegisterAndExecuteGraph ExecuteGraph \
    RegisterTensor RegisterAlias RegisterTensorRemote ExposeTensorRemote ExposeTensorLocal \
    RegisterTensorLocal ReadTensor SyncBackend DTypeUsage ProfileStart ProfileEnd ProfileAbandon";

#[expect(clippy::large_enum_variant, reason = "the large one is the usual one")]
pub enum ClientTask {
    Op(StreamId, OperationIr),
    LargeTensor(StreamId, TensorId, TensorData),
    /// With the number under which the answer is expected.
    Read(u64, StreamId, TensorIr),
    /// The two halves of a move between meshes, which have the same key.
    Send(StreamId, TensorIr, Vec<u8>),
    Receive(StreamId, TensorId, Vec<u8>),
    Other(Value),
}

/// Returns the tasks of a message, or `None` if it has any that Burn 0.22.1 does not send. An op that
/// `takes_op` refuses, and a move whose other end is no mesh, come as [`ClientTask::Other`].
pub fn decode(
    mut bytes: &[u8],
    takes_op: fn(&OperationIr) -> bool,
    is_mesh: fn(SocketAddr) -> bool,
) -> Option<Vec<ClientTask>> {
    let mut tasks = Vec::new();
    for remaining in (0..rmp::decode::read_array_len(&mut bytes).ok()?).rev() {
        if let Some(mut fields) = bytes.strip_prefix(b"\x81\xa4Task\x81\xb1RegisterOperation") {
            // The op is parsed twice, because `from_read` would compile a second decoder for every op.
            let (stream, op) = rmp_serde::from_slice(fields).ok()?;
            if takes_op(&op) {
                rmp_serde::from_read::<_, IgnoredAny>(&mut fields).ok()?;
                bytes = fields;
                tasks.push(ClientTask::Op(stream, op));
                continue;
            }
        }
        // Large data is always last, since the client sends its batch as soon as that is large.
        if remaining == 0
            && bytes.len() >= LARGE_DATA_BYTES
            && let Some(fields) = bytes.strip_prefix(b"\x81\xa4Task\x81\xaeRegisterTensor\x93")
        {
            tasks.push(large_tensor(fields)?);
            break;
        }
        tasks.push(small_task(read_value(&mut bytes).ok()?, is_mesh)?);
    }
    Some(tasks)
}

fn large_tensor(mut bytes: &[u8]) -> Option<ClientTask> {
    let stream = typed(&read_value(&mut bytes).ok()?)?;
    let id = typed(&read_value(&mut bytes).ok()?)?;
    bytes = bytes.strip_prefix(b"\x93")?;
    // The client writes the length modulo 4 GiB. Only the shape and the dtype follow the data.
    let stated = rmp::decode::read_bin_len(&mut bytes).ok()? as u64;
    let wrapped = (bytes.len() as u64).checked_sub(stated)? >> 32 << 32;
    let (values, mut rest) = bytes.split_at((stated + wrapped) as usize);
    let shape: Vec<usize> = typed(&read_value(&mut rest).ok()?)?;
    let dtype = typed(&read_value(&mut rest).ok()?)?;
    let data = TensorData::from_bytes_vec(values.to_vec(), shape, dtype);
    Some(ClientTask::LargeTensor(stream, id, data))
}

fn small_task(mut task: Value, is_mesh: fn(SocketAddr) -> bool) -> Option<ClientTask> {
    let is_mesh = |peer| address(peer).is_some_and(is_mesh);
    let (name, fields) = task["Task"].as_map().or(task.as_map())?.first()?;
    Some(match name.as_str()? {
        "ReadTensor" => {
            let (number, stream, tensor) = typed(fields)?;
            ClientTask::Read(number, stream, tensor)
        }
        "ExposeTensorRemote" if is_mesh(&fields[4]) => {
            ClientTask::Send(typed(&fields[0])?, typed(&fields[1])?, encode(&fields[3]))
        }
        "RegisterTensorRemote" if is_mesh(&fields[1][1]) => {
            let key = encode(&fields[1][0]);
            ClientTask::Receive(typed(&fields[0])?, typed(&fields[2])?, key)
        }
        name if VARIANTS.split(' ').any(|known| known == name) => {
            replace_int_casts(&mut task);
            ClientTask::Other(task)
        }
        _ => return None,
    })
}

fn address(peer: &Value) -> Option<SocketAddr> {
    let url = &peer["WebSocket"];
    let address = format!("{}:{}", url[1].as_str()?, url[2].as_u64()?);
    address.parse().ok()
}

/// Casts also come inside the graphs of Burn's fusion.
fn replace_int_casts(value: &mut Value) {
    if let Some([input, output]) = value["BaseInt"]["Cast"].as_array().map(Vec::as_slice) {
        let [inputs, outputs] = [input, output].map(|one| Value::Array(vec![one.clone()]));
        let op = vec![INT_CAST.into(), inputs, outputs, Value::Array(Vec::new())];
        *value = variant("Custom", op.into());
        return;
    }
    match value {
        Value::Array(items) => items.iter_mut().for_each(replace_int_casts),
        Value::Map(entries) => entries.iter_mut().for_each(|(_, v)| replace_int_casts(v)),
        _ => {}
    }
}

pub fn custom_op_task(stream: StreamId, op: &CustomOpIr) -> Value {
    let fields = vec![untyped(&stream), variant("Custom", untyped(op))];
    variant("Task", variant("RegisterOperation", fields.into()))
}

pub fn read_task(number: u64, stream: StreamId, tensor: &TensorIr) -> Value {
    let fields = untyped(&(number, stream, tensor));
    variant("Task", variant("ReadTensor", fields))
}

pub fn encode(value: &Value) -> Vec<u8> {
    let mut bytes = Vec::new();
    write_value(&mut bytes, value).expect("a vector takes any bytes");
    bytes
}

fn variant(name: &str, content: Value) -> Value {
    Value::Map(vec![(name.into(), content)])
}

fn untyped(value: &impl Serialize) -> Value {
    let bytes = rmp_serde::to_vec(value).expect("the client has serialised one like it");
    read_value(&mut bytes.as_slice()).expect("it is MessagePack")
}

fn typed<T: DeserializeOwned>(value: &Value) -> Option<T> {
    rmp_serde::from_slice(&encode(value)).ok()
}

#[test]
fn the_tasks_that_the_relay_rewrites_are_known() {
    use burn::tensor::{DType, Int, Tensor};

    let meshes = [1, 2].map(|members| crate::Mesh::cpu(members).unwrap());
    let data = TensorData::new(vec![7i32; LARGE_DATA_BYTES], [LARGE_DATA_BYTES]);
    let large = Tensor::<1, Int>::from_data(data, &meshes[0].device());
    let moved = large.cast(DType::I64).to_device(&meshes[1].device());
    assert_eq!(moved.max().into_data(), TensorData::from([7i64]));
}
