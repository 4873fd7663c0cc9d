//! Reading, writing and removing a sprite's files.

use std::io::{self, Read};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use reqwest::{Method, RequestBuilder, Response};
use run_agent_sprite::{BackendError, BackendResult, Contents, File};
use serde_json::json;

use super::api::{ATTEMPTS, Api, Failure, SHORT};

/// An upload gets this long for each MiB, on top of the usual limit.
const TIME_PER_MIB: Duration = Duration::from_secs(10);

fn request(api: &Api, method: Method, sprite: &str, route: &str, path: &str) -> RequestBuilder {
    api.request(method, &[sprite, "fs", route])
        .query(&[("path", path), ("workingDir", "/")])
}

pub fn read_request(api: &Api, sprite: &str, path: &str) -> RequestBuilder {
    request(api, Method::GET, sprite, "read", path)
}

pub async fn write(api: &Api, sprite: &str, file: &File) -> BackendResult<()> {
    let written = api.retry(Some(sprite), async || {
        let (body, size) = match &file.contents {
            Contents::Bytes(bytes) => (reqwest::Body::from(bytes.clone()), bytes.len() as u64),
            Contents::HostFile(path) => {
                let opened =
                    async { Ok((tokio::fs::File::open(path).await?, path.metadata()?.len())) };
                let (source, size) = opened
                    .await
                    .map_err(|error: io::Error| Failure::Transport(error.to_string()))?;
                (
                    reqwest::Body::wrap_stream(tokio_util::io::ReaderStream::with_capacity(
                        source,
                        256 << 10,
                    )),
                    size,
                )
            }
            // The sources disagree on whether this takes a query or a body.
            Contents::Absent => {
                let removal = request(api, Method::DELETE, sprite, "delete", &file.path)
                    .query(&[("recursive", "true")]);
                return api
                    .send(
                        removal.json(
                            &json!({ "path": file.path, "workingDir": "/", "recursive": true }),
                        ),
                        SHORT * 4,
                    )
                    .await;
            }
        };
        let put = request(api, Method::PUT, sprite, "write", &file.path).query(&[
            ("mode", "0600"),
            ("mkdir", "true"),
            ("mkdirParents", "true"),
        ]);
        api.send(
            put.header("content-length", size).body(body),
            SHORT + TIME_PER_MIB * (size >> 20) as u32,
        )
        .await
    });
    match (written.await, &file.contents) {
        (Ok(_), _) | (Err(BackendError::NoSuchFile), Contents::Absent) => Ok(()),
        (Err(error), _) => Err(error),
    }
}

/// A download that carries on when its connection is cut. The API has no ranges, so it starts
/// again and skips what it has.
pub struct Download {
    api: Arc<Api>,
    sprite: String,
    path: String,
    response: Response,
    unread: Bytes,
    /// Bytes that have been passed on, and bytes that this response has brought.
    delivered: u64,
    received: u64,
    cuts: u32,
}

impl Download {
    pub async fn start(api: Arc<Api>, sprite: &str, path: &str) -> BackendResult<Self> {
        let response = Self::fetch(&api, sprite, path).await?;
        Ok(Self {
            api,
            sprite: sprite.into(),
            path: path.into(),
            response,
            unread: Bytes::new(),
            delivered: 0,
            received: 0,
            cuts: 0,
        })
    }

    async fn fetch(api: &Api, sprite: &str, path: &str) -> BackendResult<Response> {
        api.retry(Some(sprite), async || {
            api.send(read_request(api, sprite, path), SHORT).await
        })
        .await
    }

    /// Empty at the end.
    async fn next_piece(&mut self) -> BackendResult<Bytes> {
        loop {
            match tokio::time::timeout(SHORT * 2, self.response.chunk()).await {
                Ok(Ok(Some(chunk))) => {
                    let repeated = (self.delivered - self.received.min(self.delivered))
                        .min(chunk.len() as u64) as usize;
                    self.received += chunk.len() as u64;
                    if repeated < chunk.len() {
                        self.delivered = self.received;
                        return Ok(chunk.slice(repeated..));
                    }
                }
                Ok(Ok(None)) if self.received == self.delivered => return Ok(Bytes::new()),
                Ok(Ok(None)) => {
                    return Err(BackendError::failed(format!(
                        "{} changed while it was read",
                        self.path
                    )));
                }
                _ if self.cuts == 2 * ATTEMPTS => {
                    return Err(BackendError::failed(format!(
                        "the download of {} kept being cut",
                        self.path
                    )));
                }
                _ => {
                    self.cuts += 1;
                    (self.response, self.received) =
                        (Self::fetch(&self.api, &self.sprite, &self.path).await?, 0);
                }
            }
        }
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.unread.is_empty() {
            self.unread = run_agent_gate::block_on(self.next_piece()).map_err(io::Error::other)?;
        }
        let piece = self.unread.split_to(buffer.len().min(self.unread.len()));
        buffer[..piece.len()].copy_from_slice(&piece);
        Ok(piece.len())
    }
}
