//! A TCP connection into a sprite, over the API's proxy.

use std::os::unix::net::UnixStream;

use bytes::{Bytes, BytesMut};
use futures_util::{SinkExt, StreamExt};
use run_agent_sprite::{BackendError, BackendResult};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;
use tokio_tungstenite::tungstenite::Message;

use super::api::{Api, DEAD_AFTER, Failure, PING_EVERY, SHORT, Socket};

const READ_BYTES: usize = 32 << 10;

/// Makes one attempt. Returns one end of a socket pair, whose other end stands for the sprite's.
pub async fn connect(api: &Api, sprite: &str, port: u16) -> BackendResult<UnixStream> {
    let mut socket = api
        .websocket(&[sprite, "proxy"], &[])
        .await
        .map_err(Failure::into_error)?;
    let target = json!({ "host": "localhost", "port": port });
    socket
        .send(Message::text(target.to_string()))
        .await
        .map_err(BackendError::failed)?;
    let reply = match timeout(SHORT, socket.next()).await {
        Ok(Some(Ok(Message::Text(text)))) => serde_json::from_str(&text).unwrap_or_default(),
        _ => Value::Null,
    };
    if reply["status"] != "connected" {
        return Err(BackendError::failed(format!(
            "Sprites could not connect to port {port}"
        )));
    }
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    tokio::spawn(carry(socket, tokio::net::UnixStream::from_std(ours)?));
    Ok(theirs)
}

/// The proxy has no half-close, so the end of either direction ends both.
async fn carry(socket: Socket, mut stream: tokio::net::UnixStream) {
    let ((mut outgoing, mut incoming), (mut reader, mut writer)) = (socket.split(), stream.split());
    let inward = async {
        let mut pings =
            tokio::time::interval_at(tokio::time::Instant::now() + PING_EVERY, PING_EVERY);
        loop {
            let mut buffer = BytesMut::with_capacity(READ_BYTES);
            let message = tokio::select! {
                read = reader.read_buf(&mut buffer) => match read {
                    Ok(1..) => Message::Binary(buffer.freeze()),
                    _ => break,
                },
                _ = pings.tick() => Message::Ping(Bytes::new()),
            };
            if outgoing.send(message).await.is_err() {
                break;
            }
        }
        // The server's close ends the other direction. Hanging up before it could lose the last
        // bytes.
        let _ = outgoing.close().await;
        tokio::time::sleep(SHORT).await;
    };
    let outward = async {
        // The answers to the pings count, so this much silence means that the line is dead.
        while let Ok(Some(Ok(message))) = timeout(DEAD_AFTER, incoming.next()).await {
            match message {
                Message::Binary(bytes) => drop(writer.write_all(&bytes).await),
                Message::Close(_) => break,
                _ => {}
            }
        }
    };
    tokio::select! { () = inward => {}, () = outward => {} }
}
