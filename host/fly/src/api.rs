//! HTTP calls to the Sprites API: time limits, retries, and what each error really means.

use std::collections::HashSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use reqwest::{Method, RequestBuilder, Response, StatusCode, Url};
use run_agent_base::{id, lock};
use run_agent_sprite::{BackendError, BackendResult};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::protocol::Role;

pub const SHORT: Duration = Duration::from_secs(30);
pub const LONG: Duration = Duration::from_secs(180);
pub const PING_EVERY: Duration = Duration::from_secs(10);
/// A WebSocket that is silent for this long, though it is pinged, is lost.
pub const DEAD_AFTER: Duration = Duration::from_secs(45);
/// About half a minute of trying.
pub const ATTEMPTS: u32 = 12;
const LONGEST_WAIT: Duration = Duration::from_secs(120);
const MAX_REPLY_BYTES: usize = 8 << 20;
const MAX_PAGES: usize = 10_000;
const PARTIAL_SERVER: &str = "the server does not have the whole Sprites API. Check SPRITES_BASE_URL; \
    a fake with only chant's part of it is not enough, and `run-agent emulate` is";

pub type Socket = WebSocketStream<reqwest::Upgraded>;

pub struct Api {
    client: reqwest::Client,
    base: Url,
    token: String,
    // An outage has given 401 and 404 for live sprites, so neither is believed at once of a token
    // or a sprite that has worked.
    token_worked: AtomicBool,
    seen_alive: Mutex<HashSet<String>>,
}

/// One attempt that did not succeed.
pub enum Failure {
    /// The call may or may not have happened.
    Transport(String),
    Status {
        status: StatusCode,
        body: Value,
        text: String,
        retry_after: Option<Duration>,
    },
}

impl Failure {
    pub fn into_error(self) -> BackendError {
        match self {
            Self::Transport(problem) => BackendError::Failed(problem),
            Self::Status {
                status: StatusCode::UNAUTHORIZED,
                ..
            } => BackendError::failed("Sprites refused the token; check SPRITES_API_TOKEN"),
            Self::Status { status, text, .. } => BackendError::failed(format!(
                "Sprites answered {status}: {}",
                text.chars().take(300).collect::<String>().trim()
            )),
        }
    }

    /// Whether the call may have happened.
    pub fn is_uncertain(&self) -> bool {
        !matches!(self, Self::Status { status, .. } if status.is_client_error())
    }
}

pub fn backoff(attempt: u32) -> Duration {
    let full = (50u64 << attempt.min(7)).min(5000);
    Duration::from_millis(full / 2 + id::random_u64() % (full / 2))
}

impl Api {
    pub fn new(base: Url, token: String) -> crate::Result<Self> {
        Ok(Self {
            client: run_agent_gate::client(&base)?,
            base,
            token,
            token_worked: AtomicBool::new(false),
            seen_alive: Mutex::default(),
        })
    }

    /// A request to `/v1/sprites/` and these parts, each of which is escaped.
    pub fn request(&self, method: Method, parts: &[&str]) -> RequestBuilder {
        let mut url = self.base.clone();
        url.path_segments_mut()
            .expect("the base is an HTTP URL")
            .pop_if_empty()
            .extend(["v1", "sprites"])
            .extend(parts);
        self.client.request(method, url).bearer_auth(&self.token)
    }

    /// One attempt. `limit` is for the reply's headers.
    pub async fn send(
        &self,
        request: RequestBuilder,
        limit: Duration,
    ) -> Result<Response, Failure> {
        let response = tokio::time::timeout(limit, request.send())
            .await
            .map_err(|_| Failure::Transport("Sprites did not answer in time".into()))?;
        let response = response.map_err(|error| {
            Failure::Transport(format!(
                "Sprites cannot be reached: {}",
                run_agent_gate::describe(error)
            ))
        })?;
        let status = response.status();
        if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
            self.token_worked.store(true, Ordering::Relaxed);
            return Ok(response);
        }
        let header = response
            .headers()
            .get("retry-after")
            .and_then(|value| value.to_str().ok()?.parse().ok());
        let bytes = run_agent_gate::body(response, MAX_REPLY_BYTES, SHORT)
            .await
            .map_err(Failure::Transport)?;
        let body: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        let retry_after = body["retry_after_seconds"]
            .as_u64()
            .or(header)
            .map(Duration::from_secs);
        Err(Failure::Status {
            status,
            body,
            text: String::from_utf8_lossy(&bytes).replace(&self.token, "***"),
            retry_after,
        })
    }

    /// One attempt.
    pub async fn websocket(
        &self,
        parts: &[&str],
        query: &[(&str, &str)],
    ) -> Result<Socket, Failure> {
        let request = self
            .request(Method::GET, parts)
            .query(query)
            .header("connection", "upgrade")
            .header("upgrade", "websocket")
            .header("sec-websocket-version", "13")
            .header("sec-websocket-key", generate_key());
        let upgraded = self.send(request, SHORT).await?.upgrade().await;
        let upgraded =
            upgraded.map_err(|error| Failure::Transport(run_agent_gate::describe(error)))?;
        Ok(WebSocketStream::from_raw_socket(upgraded, Role::Client, None).await)
    }

    /// Repeats a call that is safe to repeat, for as long as its failure may pass.
    pub async fn retry<T>(
        &self,
        sprite: Option<&str>,
        mut call: impl AsyncFnMut() -> Result<T, Failure>,
    ) -> BackendResult<T> {
        let mut attempt = 0;
        loop {
            let failure = match call().await {
                Ok(value) => {
                    lock(&self.seen_alive).extend(sprite.map(String::from));
                    return Ok(value);
                }
                Err(failure) => failure,
            };
            attempt += 1;
            let wait = self
                .judge(sprite, &failure, attempt)
                .await?
                .filter(|_| attempt < ATTEMPTS);
            tokio::time::sleep(wait.ok_or_else(|| failure.into_error())?).await;
        }
    }

    /// How long to wait before another attempt; `None` if none would help.
    async fn judge(
        &self,
        sprite: Option<&str>,
        failure: &Failure,
        attempt: u32,
    ) -> BackendResult<Option<Duration>> {
        let Failure::Status {
            status,
            body,
            retry_after,
            ..
        } = failure
        else {
            return Ok(Some(backoff(attempt)));
        };
        let about_a_file = body["path"].is_string();
        let again = match (status.as_u16(), sprite) {
            _ if body["code"] == "EISDIR" => return Err(BackendError::NotAFile),
            (404, _) if about_a_file => return Err(BackendError::NoSuchFile),
            // A missing sprite has been recorded as a 500 too. The list is the second witness.
            (404 | 500, Some(name)) if !about_a_file => {
                let has_worked = lock(&self.seen_alive).contains(name);
                if (!has_worked || attempt >= 4)
                    && !Box::pin(self.list(name))
                        .await?
                        .iter()
                        .any(|listed| listed == name)
                {
                    return Err(BackendError::NoSuchSprite);
                }
                true
            }
            (401, _) => attempt < 4 || self.token_worked.load(Ordering::Relaxed),
            (404, None) if attempt < 4 => true,
            (404 | 405, None) => return Err(BackendError::failed(PARTIAL_SERVER)),
            (status, _) => status == 429 || status == 408 || status >= 500,
        };
        Ok(again
            .then(|| retry_after.unwrap_or_else(|| backoff(attempt)))
            .filter(|wait| *wait <= LONGEST_WAIT))
    }

    pub fn forget(&self, sprite: &str) {
        lock(&self.seen_alive).remove(sprite);
    }

    pub async fn get<T: DeserializeOwned>(
        &self,
        parts: &[&str],
        query: &[(&str, &str)],
    ) -> BackendResult<T> {
        let bytes = self.retry(parts.first().copied(), async || {
            let response = self
                .send(self.request(Method::GET, parts).query(query), SHORT)
                .await?;
            run_agent_gate::body(response, MAX_REPLY_BYTES, SHORT)
                .await
                .map_err(Failure::Transport)
        });
        serde_json::from_slice(&bytes.await?).map_err(|error| {
            BackendError::failed(format!("a reply from Sprites makes no sense: {error}"))
        })
    }

    pub async fn list(&self, prefix: &str) -> BackendResult<Vec<String>> {
        #[derive(Deserialize)]
        struct Named {
            name: String,
        }
        #[derive(Deserialize)]
        struct Page {
            sprites: Option<Vec<Named>>,
            has_more: Option<bool>,
            next_continuation_token: Option<String>,
        }
        let (mut names, mut tokens) = (Vec::new(), Vec::<String>::new());
        loop {
            let query = [
                ("max_results", "50"),
                ("prefix", prefix),
                (
                    "continuation_token",
                    tokens.last().map_or_default(String::as_str),
                ),
            ];
            let query: Vec<_> = query
                .into_iter()
                .filter(|(_, value)| !value.is_empty())
                .collect();
            let page: Page = self.get(&[], &query).await?;
            names.extend(page.sprites.into_iter().flatten().map(|sprite| sprite.name));
            // `has_more` has come with no token, and a token has come twice.
            match page.next_continuation_token.filter(|token| {
                page.has_more != Some(false) && !token.is_empty() && !tokens.contains(token)
            }) {
                Some(_) if tokens.len() == MAX_PAGES => {
                    return Err(BackendError::failed("the list of sprites does not end"));
                }
                Some(token) => tokens.push(token),
                None => break,
            }
        }
        names.sort();
        names.dedup();
        Ok(names)
    }
}
