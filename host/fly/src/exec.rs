//! A command over the exec WebSocket.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use reqwest::Method;
use run_agent_sprite::{BackendError, BackendResult, Command, Event, Process};
use serde_json::Value;
use tokio_tungstenite::tungstenite::Message;

use super::api::{Api, DEAD_AFTER, Failure, PING_EVERY, SHORT, Socket};

const STDIN: u8 = 0;
const END_OF_STDIN: u8 = 4;

#[derive(Debug, PartialEq)]
pub enum Frame {
    Stdout(Bytes),
    Stderr(Bytes),
    Exit(i32),
    Session(String),
    Other,
}

impl Frame {
    pub fn binary(bytes: Bytes) -> Self {
        match bytes[..] {
            [1, ..] => Self::Stdout(bytes.slice(1..)),
            [2, ..] => Self::Stderr(bytes.slice(1..)),
            // One raw byte. A frame with none is not an exit code of zero.
            [3, code] => Self::Exit(code.into()),
            _ => Self::Other,
        }
    }

    pub fn text(text: &str) -> Self {
        let message: Value = serde_json::from_str(text).unwrap_or_default();
        match (message["type"].as_str(), &message["session_id"]) {
            (Some("exit"), _) => message["exit_code"]
                .as_i64()
                .and_then(|code| code.try_into().ok())
                .map_or(Self::Other, Self::Exit),
            (Some("session_info"), Value::String(id)) => Self::Session(id.clone()),
            (Some("session_info"), Value::Number(id)) => Self::Session(id.to_string()),
            _ => Self::Other,
        }
    }
}

pub struct RemoteProcess {
    api: Arc<Api>,
    sprite: String,
    socket: Socket,
    takes_input: bool,
    unsent: Vec<Message>,
    session: Option<String>,
    /// What `next` last returned, or the exit that `kill` met.
    frame: Frame,
    heard_at: Instant,
    pinged_at: Instant,
}

impl RemoteProcess {
    pub async fn start(api: Arc<Api>, sprite: &str, command: &Command) -> BackendResult<Self> {
        if !command.env.is_empty() {
            return Err(BackendError::failed(
                "variables would travel in a URL; put them in a file in the sprite",
            ));
        }
        let mut query: Vec<(&str, &str)> = command
            .argv
            .iter()
            .map(|argument| ("cmd", argument.as_str()))
            .collect();
        query.extend([
            ("path", command.argv.first().map_or_default(String::as_str)),
            ("dir", &command.dir),
        ]);
        query.extend(if command.repeatable {
            [
                ("stdin", "false"),
                ("max_run_after_disconnect", "0"),
                ("detachable", "true"),
            ]
        } else {
            [
                ("stdin", "true"),
                ("max_run_after_disconnect", "1s"),
                ("detachable", "false"),
            ]
        });
        let parts = [sprite, "exec"];
        // The command can start before the handshake ends.
        let connected = api.retry(Some(sprite), async || {
            match api.websocket(&parts, &query).await {
                Err(failure) if failure.is_uncertain() && !command.repeatable => {
                    Ok(Err(failure.into_error()))
                }
                connected => connected.map(Ok),
            }
        });
        let socket = connected.await??;
        let (takes_input, now) = (!command.repeatable, Instant::now());
        Ok(Self {
            api,
            sprite: sprite.into(),
            socket,
            takes_input,
            unsent: Vec::new(),
            session: None,
            frame: Frame::Other,
            heard_at: now,
            pinged_at: now,
        })
    }

    async fn receive(&mut self, wait: Duration) -> BackendResult<Frame> {
        let lost = || BackendError::failed("the connection ended with no exit code");
        // Pings keep a silent command's sprite awake, and show that the line is alive.
        if self.pinged_at.elapsed() > PING_EVERY {
            self.pinged_at = Instant::now();
            self.unsent.push(Message::Ping(Bytes::new()));
        }
        for message in std::mem::take(&mut self.unsent) {
            // If the line is gone, an exit code may still be waiting to be read.
            let _ = tokio::time::timeout(DEAD_AFTER, self.socket.send(message)).await;
        }
        let Ok(message) = tokio::time::timeout(wait, self.socket.next()).await else {
            return if self.heard_at.elapsed() > DEAD_AFTER {
                Err(lost())
            } else {
                Ok(Frame::Other)
            };
        };
        self.heard_at = Instant::now();
        match message {
            Some(Ok(Message::Binary(bytes))) => Ok(Frame::binary(bytes)),
            Some(Ok(Message::Text(text))) => Ok(Frame::text(&text)),
            Some(Ok(Message::Close(_)) | Err(_)) | None => Err(lost()),
            Some(Ok(_)) => Ok(Frame::Other),
        }
    }
}

impl Process for RemoteProcess {
    fn write(&mut self, bytes: &[u8]) {
        let frames = bytes
            .chunks(32 << 10)
            .map(|chunk| Message::binary([&[STDIN], chunk].concat()));
        self.unsent.extend(frames.filter(|_| self.takes_input));
    }

    fn close_stdin(&mut self) {
        self.unsent.extend(
            std::mem::take(&mut self.takes_input).then(|| Message::binary(vec![END_OF_STDIN])),
        );
    }

    fn next(&mut self, wait: Duration) -> BackendResult<Event<'_>> {
        // The server takes seconds to close after the exit, and nothing waits for that.
        if !matches!(self.frame, Frame::Exit(_)) {
            self.frame = run_agent_gate::block_on(self.receive(wait))?;
        }
        Ok(match &self.frame {
            Frame::Stdout(bytes) => Event::Stdout(bytes),
            Frame::Stderr(bytes) => Event::Stderr(bytes),
            Frame::Exit(code) => Event::Exited(*code),
            Frame::Session(id) => {
                self.session = Some(id.clone());
                Event::Idle
            }
            Frame::Other => Event::Idle,
        })
    }

    fn kill(&mut self) -> BackendResult<()> {
        let asked_at = Instant::now();
        while self.session.is_none() && asked_at.elapsed() < SHORT {
            if let Event::Exited(_) = self.next(Duration::from_secs(1))? {
                return Ok(());
            }
        }
        let session = self
            .session
            .as_deref()
            .ok_or_else(|| BackendError::failed("Sprites never named the command's session"))?;
        let api = &self.api;
        run_agent_gate::block_on(api.retry(Some(&self.sprite), async || {
            let request = api
                .request(Method::POST, &[&self.sprite, "exec", session, "kill"])
                .query(&[("signal", "SIGKILL"), ("timeout", "10s")]);
            match api.send(request, SHORT).await {
                Err(Failure::Status { status, .. }) if status == 410 => Ok(()),
                killed => killed.map(drop),
            }
        }))
    }
}
