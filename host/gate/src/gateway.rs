//! The model gateway. It forwards inference routes with the real key, streams the reply, counts
//! what it sees, and enforces the budgets.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::header::{HeaderMap, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};
use run_agent_base::lock;
use serde_json::{Value, json};
use tokio::sync::{OnceCell, OwnedSemaphorePermit, Semaphore, mpsc};

use super::gate::{Tasks, without_hop_headers};
use super::provider::{self, KeyKind, Upstream};
use super::provider_tools;
use super::usage::{Tokens, UsageScanner};

const MAX_REQUEST_BYTES: usize = 100 << 20;
const MAX_ERROR_BYTES: usize = 1 << 20;
const MAX_IN_FLIGHT: usize = 16;
const LONGEST_SILENCE: Duration = Duration::from_secs(30 * 60);
const LONGEST_UNHEARD_SILENCE: Duration = Duration::from_secs(5);
/// The most names of models, and of what was taken out of requests, that are recorded.
const MAX_NAMES: usize = 32;
const SUBSCRIPTION_BETA: &str = "oauth-2025-04-20";
/// Nothing by which the sandbox could choose an account, a method or an encoding goes upstream.
const DROPPED_HEADERS: [&str; 12] = [
    "host",
    "content-length",
    "accept-encoding",
    "authorization",
    "x-api-key",
    "x-goog-api-key",
    "api-key",
    "cookie",
    "openai-organization",
    "openai-project",
    "x-goog-user-project",
    "x-http-method-override",
];

#[derive(Clone, Copy, Default)]
pub struct Budget {
    pub requests: Option<u64>,
    pub tokens: Option<u64>,
}

/// The part of a [`Budget`] for which a request was refused.
#[derive(Clone, Copy)]
pub enum Exhausted {
    Requests,
    Tokens,
}

/// What has gone through a gateway.
pub struct Usage {
    pub models: Vec<String>,
    pub requests: u64,
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub uncounted_replies: u64,
}

#[derive(Default)]
struct Tally {
    models: BTreeSet<String>,
    /// What was taken out of requests.
    removed: BTreeSet<String>,
    requests: u64,
    tokens: Tokens,
    /// Requests that may have cost tokens, and have not given a final count.
    uncounted: u64,
    /// What those are charged against the budget: a token for every four bytes.
    estimated: u64,
    exhausted: Option<Exhausted>,
}

pub struct Gateway {
    upstream: Upstream,
    budget: Budget,
    allows_provider_tools: bool,
    client: OnceCell<reqwest::Client>,
    /// With a token budget there is one place, so only one reply can overshoot it.
    places: Arc<Semaphore>,
    tally: Mutex<Tally>,
}

impl Gateway {
    pub fn new(upstream: Upstream, budget: Budget, allows_provider_tools: bool) -> Self {
        let places = Arc::new(Semaphore::new(if budget.tokens.is_some() {
            1
        } else {
            MAX_IN_FLIGHT
        }));
        Self {
            upstream,
            budget,
            allows_provider_tools,
            client: OnceCell::new(),
            places,
            tally: Mutex::default(),
        }
    }

    /// The budget for which a request has been refused.
    pub fn exhausted(&self) -> Option<Exhausted> {
        lock(&self.tally).exhausted
    }

    /// What has been taken out of requests; `None` if the provider's tools are allowed.
    pub fn removed(&self) -> Option<Vec<String>> {
        (!self.allows_provider_tools).then(|| lock(&self.tally).removed.iter().cloned().collect())
    }

    pub fn usage(&self) -> Usage {
        let tally = lock(&self.tally);
        Usage {
            models: tally.models.iter().cloned().collect(),
            requests: tally.requests,
            input_tokens: tally.tokens.input,
            output_tokens: tally.tokens.output,
            uncounted_replies: tally.uncounted,
        }
    }

    pub async fn handle(
        self: Arc<Self>,
        request: Request<Incoming>,
        tasks: &Tasks,
    ) -> Result<Response<Body>, Response<Body>> {
        let (head, body) = request.into_parts();
        let route = provider::route(self.upstream.provider, head.uri.path())
            .filter(|_| head.method == Method::POST);
        let route = route.ok_or_else(|| {
            refusal(
                StatusCode::NOT_FOUND,
                "the gateway forwards only inference requests",
            )
        })?;
        let place = self
            .places
            .clone()
            .acquire_owned()
            .await
            .expect("the semaphore is never closed");
        let body = Limited::new(body, MAX_REQUEST_BYTES).collect().await;
        let body = body
            .map_err(|_| {
                refusal(
                    StatusCode::PAYLOAD_TOO_LARGE,
                    "the request is cut short, or over 100 MiB",
                )
            })?
            .to_bytes();

        let (body, model) = self
            .screen(body)
            .map_err(|message| refusal(StatusCode::BAD_REQUEST, message))?;
        self.admit(route.infers, route.model.or(model))
            .map_err(|message| refusal(StatusCode::FORBIDDEN, message))?;

        tracing::debug!(bytes = body.len(), "forwarding a model request");
        // In a task of its own, so that an agent cannot hide a reply's cost by hanging up.
        let (reply, replied) = tokio::sync::oneshot::channel();
        let url = self.upstream.url(head.uri.path(), head.uri.query());
        tasks.spawn(self.forward(url, head.headers, body, route.infers, place, reply));
        replied
            .await
            .map_err(|_| refusal(StatusCode::BAD_GATEWAY, "the turn is over"))
    }

    /// The request as it may go to the provider, and the model that it names. One that loses
    /// nothing keeps its bytes.
    fn screen(&self, body: Bytes) -> Result<(Bytes, Option<String>), &'static str> {
        let mut request = super::request::parse(&body)?;
        if request.get("background") == Some(&Value::Bool(true)) {
            return Err("a background request cannot be counted");
        }
        let model = request
            .get("model")
            .and_then(Value::as_str)
            .map(String::from);
        if self.allows_provider_tools {
            return Ok((body, model));
        }
        if provider_tools::searches_the_web(&request) {
            return Err(
                "this model searches the web; the user can allow that with --allow-provider-tools",
            );
        }
        let removed = provider_tools::take_out(&mut request);
        if removed.is_empty() {
            return Ok((body, model));
        }
        removed
            .into_iter()
            .for_each(|name| record(&mut lock(&self.tally).removed, name));
        Ok((Value::Object(request).to_string().into(), model))
    }

    fn admit(&self, infers: bool, model: Option<String>) -> Result<(), &'static str> {
        let mut tally = lock(&self.tally);
        let spent = tally
            .tokens
            .input
            .saturating_add(tally.tokens.output)
            .saturating_add(tally.estimated);
        if infers
            && self
                .budget
                .requests
                .is_some_and(|most| tally.requests >= most)
        {
            tally.exhausted.get_or_insert(Exhausted::Requests);
        } else if infers && self.budget.tokens.is_some_and(|most| spent >= most) {
            tally.exhausted.get_or_insert(Exhausted::Tokens);
        }
        if tally.exhausted.is_some() {
            return Err("this turn's budget is used up");
        }
        if infers {
            tally.requests += 1;
            tally.uncounted += 1;
            model
                .into_iter()
                .for_each(|model| record(&mut tally.models, model));
        }
        Ok(())
    }

    async fn forward(
        self: Arc<Self>,
        url: reqwest::Url,
        headers: HeaderMap,
        body: Bytes,
        infers: bool,
        _place: OwnedSemaphorePermit,
        mut reply: tokio::sync::oneshot::Sender<Response<Body>>,
    ) {
        let mut meter = Meter {
            tally: infers.then_some(&self.tally),
            bytes: body.len(),
            scanner: UsageScanner::default(),
            counted: false,
        };
        let mut response = match patiently(self.send(url, headers, body), reply.closed()).await {
            Some(Ok(response)) if response.status().is_success() => response,
            Some(Ok(response)) => {
                meter.set_counted(true);
                return drop(reply.send(self.relay_error(response).await));
            }
            unanswered => {
                meter.set_counted(matches!(unanswered, Some(Err((true, _)))));
                let problem = unanswered
                    .and_then(Result::err)
                    .map_or("it did not answer in time".into(), |(_, problem)| problem);
                return drop(reply.send(refusal(
                    StatusCode::BAD_GATEWAY,
                    &format!("the model cannot be reached: {problem}"),
                )));
            }
        };
        let (pieces, mut unsent) = mpsc::channel::<std::io::Result<Bytes>>(2);
        let _ = reply.send(with_head_of(
            &response,
            Body::from_stream(futures_util::stream::poll_fn(move |context| {
                unsent.poll_recv(context)
            })),
        ));
        loop {
            match patiently(response.chunk(), pieces.closed()).await {
                Some(Ok(None)) => return,
                Some(Ok(Some(piece))) => {
                    // Counted first, so that the tally is never behind what the agent has seen.
                    meter.feed(&piece);
                    let _ = pieces.send(Ok(piece)).await;
                }
                _ => {
                    meter.set_counted(false);
                    return drop(
                        pieces
                            .send(Err(std::io::ErrorKind::UnexpectedEof.into()))
                            .await,
                    );
                }
            }
        }
    }

    /// The error says whether the request certainly never left.
    async fn send(
        &self,
        url: reqwest::Url,
        headers: HeaderMap,
        body: Bytes,
    ) -> Result<reqwest::Response, (bool, String)> {
        let client = self
            .client
            .get_or_try_init(async || super::client(&self.upstream.base))
            .await
            .map_err(|error| (true, error.to_string()))?;
        let mut headers = without_hop_headers(headers);
        for name in DROPPED_HEADERS {
            headers.remove(name);
        }
        let has_beta = headers.get_all("anthropic-beta").iter().any(|value| {
            value
                .to_str()
                .is_ok_and(|list| list.contains(SUBSCRIPTION_BETA))
        });
        if self.upstream.kind == KeyKind::Subscription && !has_beta {
            headers.append(
                "anthropic-beta",
                HeaderValue::from_static(SUBSCRIPTION_BETA),
            );
        }
        let (name, credential) = self.upstream.credential();
        client
            .post(url)
            .headers(headers)
            .header(name, credential)
            .header("accept-encoding", "identity")
            .body(body)
            .send()
            .await
            .map_err(|error| (error.is_connect(), super::describe(error)))
    }

    /// An error may quote the key that caused it.
    async fn relay_error(&self, response: reqwest::Response) -> Response<Body> {
        let mut relayed = with_head_of(&response, Body::empty());
        relayed.headers_mut().remove("content-length");
        if [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN].contains(&response.status()) {
            relayed
                .headers_mut()
                .insert("x-should-retry", HeaderValue::from_static("false"));
        }
        let quoting: Vec<_> = relayed
            .headers()
            .iter()
            .filter(|(_, value)| {
                value
                    .to_str()
                    .is_ok_and(|text| text.contains(&self.upstream.key))
            })
            .map(|(name, _)| name.clone())
            .collect();
        quoting
            .iter()
            .for_each(|name| drop(relayed.headers_mut().remove(name)));
        let text = super::body(response, MAX_ERROR_BYTES, Duration::from_secs(30))
            .await
            .unwrap_or_default();
        relayed.map(|_| {
            String::from_utf8_lossy(&text)
                .replace(&self.upstream.key, "***")
                .into()
        })
    }
}

/// The name is the agent's own text, and is attested, so only a short and plain one is kept.
fn record(names: &mut BTreeSet<String>, name: String) {
    let is_plain = name.len() <= 128
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-._:/@[]".contains(c));
    if is_plain && names.len() < MAX_NAMES {
        names.insert(name);
    }
}

/// One request's share of the tally. It is uncounted from its admission until its last totals.
struct Meter<'a> {
    /// `None` for a request that is free.
    tally: Option<&'a Mutex<Tally>>,
    /// Of the request and the reply.
    bytes: usize,
    scanner: UsageScanner,
    counted: bool,
}

impl Meter<'_> {
    fn feed(&mut self, piece: &[u8]) {
        let Some(tally) = self.tally else { return };
        let before = self.scanner.tokens.unwrap_or_default();
        self.bytes += piece.len();
        self.scanner.feed(piece);
        let after = self.scanner.tokens.unwrap_or_default();
        {
            let total = &mut lock(tally).tokens;
            *total = Tokens {
                input: total.input.saturating_add(after.input - before.input),
                output: total.output.saturating_add(after.output - before.output),
            };
        }
        self.set_counted(self.scanner.settled);
    }

    fn set_counted(&mut self, counted: bool) {
        if let Some(tally) = self.tally.filter(|_| counted != self.counted) {
            let uncounted = &mut lock(tally).uncounted;
            *uncounted = if counted {
                *uncounted - 1
            } else {
                *uncounted + 1
            };
        }
        self.counted = counted;
    }
}

impl Drop for Meter<'_> {
    fn drop(&mut self) {
        if let Some(tally) = self.tally.filter(|_| !self.counted) {
            lock(tally).estimated += self.bytes as u64 / 4;
        }
    }
}

/// `None` if the model is silent for too long, which is soon once the agent has `hung_up`.
async fn patiently<T>(
    answer: impl Future<Output = T>,
    hung_up: impl Future<Output = ()>,
) -> Option<T> {
    tokio::select! {
        answer = tokio::time::timeout(LONGEST_SILENCE, answer) => answer.ok(),
        () = async { hung_up.await; tokio::time::sleep(LONGEST_UNHEARD_SILENCE).await } => None,
    }
}

fn with_head_of(upstream: &reqwest::Response, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    *response.status_mut() = upstream.status();
    *response.headers_mut() = without_hop_headers(upstream.headers().clone());
    response.headers_mut().remove("set-cookie");
    response
}

/// In a shape that all three providers' clients show.
pub fn refusal(status: StatusCode, message: &str) -> Response<Body> {
    let error = json!({
        "type": "error",
        "error": {
            "type": "run_agent",
            "code": status.as_u16(),
            "message": format!("run-agent: {message}"),
        },
    });
    let response = Response::builder()
        .status(status)
        .header("content-type", "application/json");
    response
        .header("x-should-retry", status.is_server_error().to_string())
        .body(error.to_string().into())
        .expect("the headers are valid")
}
