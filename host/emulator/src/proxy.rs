//! The TCP proxy: one WebSocket for one connection to a port on the sprite's loopback.

use std::net::Ipv4Addr;
use std::sync::Arc;

use axum::extract::ws::{Message, WebSocket};
use axum::extract::{Path, State, WebSocketUpgrade};
use bytes::BytesMut;
use futures_util::{SinkExt, StreamExt};
use serde::Deserialize;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};

use super::{Emulator, Reply, Shared, blocking};

#[derive(Deserialize)]
struct Target {
    host: String,
    port: u16,
}

pub async fn open(
    State(emulator): Shared,
    Path(name): Path<String>,
    upgrade: WebSocketUpgrade,
) -> Reply {
    emulator.record(&name)?;
    Ok(upgrade.on_upgrade(async move |socket| drop(converse(&emulator, name, socket).await)))
}

async fn converse(
    emulator: &Arc<Emulator>,
    name: String,
    mut socket: WebSocket,
) -> Result<(), axum::Error> {
    let target: Option<Target> = match socket.recv().await.transpose()? {
        Some(Message::Text(text)) => serde_json::from_str(&text).ok(),
        _ => None,
    };
    let stream = match &target {
        Some(target) => connect(emulator, name, target).await,
        None => None,
    };
    let Some((Target { host, port }, stream)) = target.zip(stream) else {
        let refusal = json!({ "status": "error", "error": "connection refused" });
        socket.send(Message::text(refusal.to_string())).await?;
        return socket.close().await;
    };
    let connected = json!({ "status": "connected", "target": format!("{host}:{port}") });
    socket.send(Message::text(connected.to_string())).await?;
    carry(socket, stream).await
}

/// The socket is made in the sprite's network, so no target can be on the host.
async fn connect(emulator: &Arc<Emulator>, name: String, target: &Target) -> Option<TcpStream> {
    let address = if target.host == "localhost" {
        Ipv4Addr::LOCALHOST
    } else {
        target.host.parse().ok()?
    };
    let socket = blocking(emulator, move |emulator| Ok(emulator.new_socket(&name)))
        .await
        .ok()??;
    let socket = std::net::TcpStream::from(socket);
    socket
        .set_nonblocking(true)
        .and_then(|()| socket.set_nodelay(true))
        .ok()?;
    TcpSocket::from_std_stream(socket)
        .connect((address, target.port).into())
        .await
        .ok()
}

/// As on the service, the end of either direction ends both.
async fn carry(socket: WebSocket, mut stream: TcpStream) -> Result<(), axum::Error> {
    let ((mut outgoing, mut incoming), (mut reader, mut writer)) = (socket.split(), stream.split());
    let inward = async {
        while let Some(Ok(message)) = incoming.next().await {
            if let Message::Binary(bytes) = message {
                let _ = writer.write_all(&bytes).await;
            }
        }
        Ok(())
    };
    let outward = async {
        loop {
            let mut buffer = BytesMut::with_capacity(32 << 10);
            let Ok(1..) = reader.read_buf(&mut buffer).await else {
                break;
            };
            outgoing.send(Message::Binary(buffer.freeze())).await?;
        }
        outgoing.close().await?;
        // Hanging up with the peer's close unread would reset the connection.
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        Ok(())
    };
    tokio::select! { ended = inward => ended, ended = outward => ended }
}
