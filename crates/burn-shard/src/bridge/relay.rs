//! A relay between Burn's client and Burn's server, for the requests that the server cannot take
//! or is slow at. It ends the connection at a message that it does not know.

use std::{io, net::SocketAddr};

use futures_util::{SinkExt, TryStreamExt};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::protocol::{Message, Role, WebSocketConfig},
};

use super::{mailbox::Mailbox, rewrite::rewrite};

const MAX_HANDSHAKE_BYTES: u64 = 1 << 14;

/// Ends at the first connection that it cannot accept, as when the process is out of descriptors. A
/// connection that fails later is closed, which tells both of its ends.
pub(super) async fn relay(listener: TcpListener, server: SocketAddr, mailbox: Mailbox) {
    while let Ok((client, _)) = listener.accept().await {
        tokio::spawn(connect(client, server, mailbox.clone()));
    }
}

async fn connect(client: TcpStream, server: SocketAddr, mailbox: Mailbox) -> io::Result<()> {
    let server = TcpStream::connect(server).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (from_client, mut to_client) = client.into_split();
    let (from_server, to_server) = server.into_split();
    let mut from_server = BufReader::with_capacity(1 << 16, from_server);
    tokio::select! {
        sent = requests(BufReader::new(from_client), to_server, mailbox.clone()) => sent,
        _ = mailbox.breakage.wait() => Ok(()),
        answered = tokio::io::copy_buf(&mut from_server, &mut to_client) => answered.map(drop),
    }
}

async fn requests(
    mut client: BufReader<OwnedReadHalf>,
    mut server: OwnedWriteHalf,
    mailbox: Mailbox,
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
        .max_message_size(None)
        .max_frame_size(None);
    let client = tokio::io::join(client, tokio::io::sink());
    let server = tokio::io::join(tokio::io::empty(), server);
    let mut client = WebSocketStream::from_raw_socket(client, Role::Server, Some(config)).await;
    let mut server = WebSocketStream::from_raw_socket(server, Role::Client, Some(config)).await;
    while let Some(mut message) = client.try_next().await.map_err(io::Error::other)? {
        mailbox.until_there_is_room().await;
        if message.is_binary() || message.is_text() {
            let Some(rewritten) = rewrite(&message.into_data(), &mailbox) else {
                return Err(io::ErrorKind::InvalidData.into());
            };
            message = Message::binary(rewritten);
        }
        server.send(message).await.map_err(io::Error::other)?;
    }
    server.close(None).await.map_err(io::Error::other)
}
