//! Exec over WebSocket and over HTTP, with attach and kill.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{CloseFrame, Message, WebSocket};
use axum::extract::{Path, Query, RawQuery, State, WebSocketUpgrade};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::{SinkExt, StreamExt, stream};
use run_agent_base::lock;
use run_agent_local::TerminalSize;
use serde_json::{Value, json};
use tokio::sync::mpsc::Receiver;

use super::misbehave::Misbehaviour::{F1, F2, F3, F6, F7, F11, Idle, Lossy};
use super::session::{Asked, EXIT, STDOUT, Session};
use super::{Emulator, Refusal, Reply, Shared, blocking, events, timestamp_of};

const LONGEST_QUERY_BYTES: usize = 40_000;

type Started = (Arc<Session>, Receiver<Vec<u8>>);

async fn start(emulator: &Arc<Emulator>, name: String, query: Option<String>) -> Reply<Started> {
    let query = query.unwrap_or_default();
    if query.len() > LONGEST_QUERY_BYTES {
        return Err(Refusal::new(StatusCode::URI_TOO_LONG, "URI too long"));
    }
    let asked = Asked::parse(&query);
    let shared = emulator.clone();
    blocking(emulator, move |_| Session::start(&shared, &name, asked)).await
}

fn find(emulator: &Emulator, name: &str, id: &str) -> Reply<Arc<Session>> {
    emulator.record(name)?;
    let found = lock(&emulator.sessions)
        .iter()
        .find(|session| session.sprite == name && session.id == id)
        .cloned();
    found.ok_or_else(|| Refusal::new(StatusCode::GONE, "session has exited"))
}

pub async fn start_or_list(
    State(emulator): Shared,
    Path(name): Path<String>,
    RawQuery(query): RawQuery,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Reply {
    if let Ok(upgrade) = upgrade {
        // As on the service, the command starts before the handshake ends.
        let started = start(&emulator, name, query).await?;
        return Ok(connect(emulator, upgrade, started));
    }
    emulator.record(&name)?;
    let describe = |session: &Arc<Session>| {
        let time = timestamp_of(session.created);
        json!({
            "id": session.id,
            "command": session.command,
            "workdir": session.dir,
            "created": time,
            "last_activity": time,
            "bytes_per_second": 0,
            "is_active": session.is_attached(),
            "tty": session.terminal.is_some(),
        })
    };
    let sessions: Value = lock(&emulator.sessions)
        .iter()
        .filter(|session| session.sprite == name)
        .map(describe)
        .collect();
    Ok(Json(json!({ "sessions": sessions })).into_response())
}

pub async fn attach(
    State(emulator): Shared,
    Path((name, id)): Path<(String, String)>,
    upgrade: WebSocketUpgrade,
) -> Reply {
    let session = find(&emulator, &name, &id)?;
    let frames = session.attach();
    Ok(connect(emulator, upgrade, (session, frames)))
}

fn connect(emulator: Arc<Emulator>, upgrade: WebSocketUpgrade, started: Started) -> Response {
    let response =
        upgrade.on_upgrade(async move |socket| drop(converse(&emulator, socket, started).await));
    ([("x-sprite-capabilities", "signal")], response).into_response()
}

async fn converse(
    emulator: &Emulator,
    socket: WebSocket,
    (session, mut frames): Started,
) -> Result<(), axum::Error> {
    let misbehaviours = &emulator.misbehaviours;
    let close = Message::Close(Some(CloseFrame {
        code: 1000,
        reason: "".into(),
    }));
    let (mut outgoing, mut incoming) = socket.split();
    // With a terminal there is one stream, so frames have no first byte to name theirs.
    let has_terminal = session.terminal.is_some();
    if misbehaviours.strikes(F11, 3)
        && tokio::time::timeout(
            Duration::from_secs(1),
            session.exit_code.clone().wait_for(Option::is_some),
        )
        .await
        .is_ok()
    {
        return outgoing.send(close).await;
    }
    let info = json!({
        "type": "session_info",
        "session_id": session.id,
        "command": session.command,
        "created": session.created,
        "cols": session.terminal.map_or(80, |size| size.columns),
        "rows": session.terminal.map_or(24, |size| size.rows),
        "is_owner": true,
        "tty": has_terminal,
    });
    outgoing.send(Message::text(info.to_string())).await?;

    let silence = Duration::from_secs(if misbehaviours.has(Idle) { 30 } else { 1 << 30 });
    let listen = async {
        while let Ok(Some(Ok(message))) = tokio::time::timeout(silence, incoming.next()).await {
            match message {
                Message::Binary(bytes) => match &bytes[..] {
                    [] => {}
                    input if has_terminal => drop(session.input.send(input.into()).await),
                    [0, input @ ..] if !input.is_empty() => {
                        drop(session.input.send(input.into()).await)
                    }
                    [4] => drop(session.input.send(Vec::new()).await),
                    _ => {}
                },
                Message::Text(text) => {
                    obey(&session, &serde_json::from_str(&text).unwrap_or_default())
                }
                _ => {}
            }
        }
    };
    let speak = async {
        let mut sent = 0;
        while let Some(mut frame) = frames.recv().await {
            if let [EXIT, code] = frame[..] {
                if code == 137 && misbehaviours.has(F7) && !has_terminal {
                    return outgoing.send(Message::binary(frame)).await;
                }
                if !misbehaviours.strikes(F2, 2) {
                    if !has_terminal {
                        outgoing.send(Message::binary(frame)).await?;
                    }
                    if has_terminal || !misbehaviours.has(F1) {
                        outgoing
                            .send(Message::text(
                                json!({ "type": "exit", "exit_code": code }).to_string(),
                            ))
                            .await?;
                    }
                }
                tokio::time::sleep(Duration::from_secs(if misbehaviours.has(F3) {
                    5
                } else {
                    0
                }))
                .await;
                outgoing.send(close).await?;
                // Hanging up with the peer's close unread would reset the connection.
                tokio::time::sleep(Duration::from_secs(1)).await;
                break;
            }
            sent += frame.len();
            if misbehaviours.has(Lossy) {
                frame[0] = STDOUT;
            }
            frame.drain(..usize::from(has_terminal));
            if !(misbehaviours.strikes(Lossy, 3) || sent > 512_000 && misbehaviours.strikes(F6, 2))
            {
                outgoing.send(Message::binary(frame)).await?;
            }
        }
        Ok(())
    };
    tokio::select! { () = listen => Ok(()), spoken = speak => spoken }
}

/// Acts on a client's text message.
fn obey(session: &Session, message: &Value) {
    let number = |name: &str| u16::try_from(message[name].as_u64()?).ok();
    if let Some(signal) = message["signal"].as_str().and_then(signal_number) {
        session.signal(signal);
    } else if let Some((rows, columns)) = number("rows").zip(number("cols")) {
        session.running.resize(TerminalSize { rows, columns });
    }
}

fn signal_number(name: &str) -> Option<i32> {
    let signals = [
        ("HUP", libc::SIGHUP),
        ("INT", libc::SIGINT),
        ("QUIT", libc::SIGQUIT),
        ("KILL", libc::SIGKILL),
        ("USR1", libc::SIGUSR1),
        ("USR2", libc::SIGUSR2),
        ("TERM", libc::SIGTERM),
    ];
    signals
        .into_iter()
        .find(|(known, _)| name.trim_start_matches("SIG") == *known)
        .map(|(_, number)| number)
}

/// The reply's frames have no lengths: each is one chunk.
pub async fn over_http(
    State(emulator): Shared,
    Path(name): Path<String>,
    RawQuery(query): RawQuery,
    input: Bytes,
) -> Reply {
    let (session, mut frames) = start(&emulator, name, query).await?;
    for bytes in [input.to_vec(), Vec::new()] {
        let _ = session.input.send(bytes).await;
    }
    Ok(
        Body::from_stream(
            stream::poll_fn(move |context| frames.poll_recv(context)).map(Ok::<_, !>),
        )
        .into_response(),
    )
}

pub async fn kill(
    State(emulator): Shared,
    Path((name, id)): Path<(String, String)>,
    Query(query): Query<HashMap<String, String>>,
    body: Bytes,
) -> Reply {
    let session = find(&emulator, &name, &id)?;
    let body: Value = serde_json::from_slice(&body).unwrap_or_default();
    let name = query
        .get("signal")
        .map(String::as_str)
        .or(body["signal"].as_str())
        .unwrap_or("SIGTERM");
    let grace = query
        .get("timeout")
        .and_then(|text| humantime::parse_duration(text).ok())
        .or(body["timeout"].as_u64().map(Duration::from_secs));
    session.signal(
        signal_number(name)
            .ok_or_else(|| Refusal::new(StatusCode::BAD_REQUEST, "unknown signal"))?,
    );

    let mut lines =
        vec![json!({ "type": "signal", "signal": name, "message": format!("Signaling {name}") })];
    let mut exit_code = session.exit_code.clone();
    if tokio::time::timeout(
        grace.unwrap_or(Duration::from_secs(10)),
        exit_code.wait_for(Option::is_some),
    )
    .await
    .is_err()
    {
        session.signal(libc::SIGKILL);
        lines.extend([json!({ "type": "timeout" }), json!({ "type": "killed" })]);
    } else {
        lines.push(json!({ "type": "exited" }));
    }
    let code = exit_code
        .wait_for(Option::is_some)
        .await
        .ok()
        .and_then(|code| *code);
    lines.push(json!({ "type": "complete", "exit_code": code }));
    Ok(events(stream::iter(lines)))
}
