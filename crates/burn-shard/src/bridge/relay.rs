//! A relay between Burn's client and Burn's server, for the one op that the server cannot take.
//!
//! In Burn 0.22.1 the client sends a cast between integer types, and the server's interpreter calls
//! it unreachable: the panic comes before any backend sees the op, and ends the device for good. So
//! the relay renames that op to a custom one. Everything else passes unchanged.

use std::{io, net::SocketAddr, time::Duration};

use futures_util::{StreamExt, TryStreamExt};
use rmpv::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{
        Message,
        protocol::{Role, WebSocketConfig},
    },
};

/// The id of the custom op that stands for the cast.
pub(super) const INT_CAST: &str = "IntCast";

/// How `OperationIr::BaseInt(BaseOperationIr::Cast(_))` starts in MessagePack.
const CAST_PREFIX: &[u8] = b"\xa7BaseInt\x81\xa4Cast";
/// Burn's own limit.
const MAX_MESSAGE_BYTES: usize = 1 << 30;
const MAX_HANDSHAKE_BYTES: u64 = 1 << 14;

pub(super) async fn relay(listener: TcpListener, server: SocketAddr) {
    loop {
        match listener.accept().await {
            // A connection that fails is closed, which tells both of its ends.
            Ok((client, _)) => drop(tokio::spawn(connect(client, server))),
            // The process is out of descriptors, perhaps not for long.
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

async fn connect(client: TcpStream, server: SocketAddr) -> io::Result<()> {
    let server = TcpStream::connect(server).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (from_client, mut to_client) = client.into_split();
    let (from_server, to_server) = server.into_split();
    let mut from_server = BufReader::with_capacity(1 << 16, from_server);
    tokio::select! {
        sent = requests(BufReader::new(from_client), to_server) => sent,
        answered = tokio::io::copy_buf(&mut from_server, &mut to_client) => answered.map(drop),
    }
}

async fn requests(
    mut client: BufReader<OwnedReadHalf>,
    mut server: OwnedWriteHalf,
) -> io::Result<()> {
    let mut handshake = Vec::new();
    let mut head = (&mut client).take(MAX_HANDSHAKE_BYTES);
    while !handshake.ends_with(b"\r\n\r\n") {
        if head.read_until(b'\n', &mut handshake).await? == 0 {
            return Ok(());
        }
    }
    server.write_all(&handshake).await?;

    // Only this direction is decoded. The server's answers, to pings too, travel as bytes.
    let config = WebSocketConfig::default()
        .max_message_size(Some(MAX_MESSAGE_BYTES))
        .max_frame_size(Some(MAX_MESSAGE_BYTES));
    let client = tokio::io::join(client, tokio::io::sink());
    let server = tokio::io::join(tokio::io::empty(), server);
    let client = WebSocketStream::from_raw_socket(client, Role::Server, Some(config)).await;
    let server = WebSocketStream::from_raw_socket(server, Role::Client, Some(config)).await;
    let forwarded = client.map_ok(rewrite).forward(server).await;
    forwarded.map_err(io::Error::other)
}

fn rewrite(message: Message) -> Message {
    if let Message::Binary(bytes) = &message
        && memchr::memmem::find(bytes, CAST_PREFIX).is_some()
        && let Ok(mut batch) = rmpv::decode::read_value(&mut &bytes[..])
    {
        rename_casts(&mut batch);
        let mut bytes = Vec::with_capacity(bytes.len());
        rmpv::encode::write_value(&mut bytes, &batch).expect("a vector takes any bytes");
        return Message::binary(bytes);
    }
    message
}

/// Enum variants are maps of one entry, and structs are arrays of their fields.
fn rename_casts(value: &mut Value) {
    if let Some([input, output]) = value["BaseInt"]["Cast"].as_array().map(Vec::as_slice) {
        let list = |tensor: &Value| Value::Array(vec![tensor.clone()]);
        let scalars = Value::Array(Vec::new());
        let custom_op = vec![INT_CAST.into(), list(input), list(output), scalars];
        *value = Value::Map(vec![("Custom".into(), Value::Array(custom_op))]);
        return;
    }
    match value {
        Value::Array(items) => items.iter_mut().for_each(rename_casts),
        Value::Map(entries) => entries.iter_mut().for_each(|(_, item)| rename_casts(item)),
        _ => {}
    }
}
