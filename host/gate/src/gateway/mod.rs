//! The model gateway. It forwards inference routes with the real key, streams the reply, counts
//! what it sees, and enforces the budgets.

mod forward;
pub mod framing;
mod provider_tools;
mod request;
mod tally;
pub mod usage;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use axum::body::Body;
use bytes::Bytes;
use forward::Admitted;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::{Method, Request, Response, StatusCode};
use run_agent_base::lock;
use serde_json::{Map, Value, json};
use tally::Tally;
pub use tally::{Budget, Exhausted, Usage};
use tokio::sync::{OnceCell, Semaphore};

use crate::gate::Tasks;
use crate::provider::Upstream;

const MAX_REQUEST_BYTES: usize = 100 << 20;
const MAX_IN_FLIGHT: usize = 16;

pub struct Gateway {
    upstream: Upstream,
    /// Those among the provider's headers, which no error may bring into the sandbox.
    secrets: Vec<String>,
    budget: Budget,
    allows_provider_tools: bool,
    client: OnceCell<reqwest::Client>,
    /// With a token budget there is one place, so only one reply can overshoot it.
    places: Arc<Semaphore>,
    tally: Mutex<Tally>,
    renewal_failed: AtomicBool,
    /// Why the provider first could not be reached.
    unreachable: OnceLock<String>,
}

/// A request's body as it may go to the provider.
struct Screened {
    body: Bytes,
    model: Option<String>,
    hides_count: bool,
}

impl Gateway {
    pub fn new(
        upstream: Upstream,
        secrets: Vec<String>,
        budget: Budget,
        allows_provider_tools: bool,
    ) -> Self {
        let places = if budget.tokens.is_some() {
            1
        } else {
            MAX_IN_FLIGHT
        };
        Self {
            upstream,
            secrets,
            budget,
            allows_provider_tools,
            client: OnceCell::new(),
            places: Arc::new(Semaphore::new(places)),
            tally: Mutex::default(),
            renewal_failed: AtomicBool::new(false),
            unreachable: OnceLock::new(),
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
        lock(&self.tally).usage()
    }

    /// What the agent was told when the provider first could not be reached. Some agents retry for
    /// minutes, and never pass it on.
    pub fn unreachable(&self) -> Option<&str> {
        self.unreachable.get().map(String::as_str)
    }

    /// Whether the key command has failed after the provider refused a key.
    pub fn has_failed_to_renew_key(&self) -> bool {
        self.renewal_failed.load(Ordering::Relaxed)
    }

    pub async fn handle(
        self: Arc<Self>,
        request: Request<Incoming>,
        tasks: &Tasks,
    ) -> Result<Response<Body>, Response<Body>> {
        let (head, body) = request.into_parts();
        let route = self.upstream.route(head.uri.path(), head.uri.query());
        let route = route
            .filter(|_| head.method == Method::POST)
            .ok_or_else(|| {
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
        let body = Limited::new(body, MAX_REQUEST_BYTES)
            .collect()
            .await
            .map_err(|_| {
                refusal(
                    StatusCode::PAYLOAD_TOO_LARGE,
                    "the request is cut short, or over 100 MiB",
                )
            })?;

        let Screened {
            body,
            model,
            hides_count,
        } = self
            .screen(head.uri.path(), body.to_bytes())
            .map_err(|message| refusal(StatusCode::BAD_REQUEST, message))?;
        if !lock(&self.tally).admit(self.budget, route.infers, route.model.clone().or(model)) {
            return Err(refusal(
                StatusCode::FORBIDDEN,
                "this turn's budget is used up",
            ));
        }

        tracing::debug!(bytes = body.len(), "forwarding a model request");
        let admitted = Admitted {
            route,
            headers: head.headers,
            body,
            hides_count,
            _place: place,
        };
        // In a task of its own, so that an agent cannot hide a reply's cost by hanging up.
        let (reply, replied) = tokio::sync::oneshot::channel();
        tasks.spawn(self.forward(admitted, reply));
        replied
            .await
            .map_err(|_| refusal(StatusCode::BAD_GATEWAY, "the turn is over"))
    }

    /// A request that needs no change keeps its bytes.
    fn screen(&self, path: &str, body: Bytes) -> Result<Screened, &'static str> {
        let mut request = request::parse(&body)?;
        if request.get("background") == Some(&Value::Bool(true)) {
            return Err("a background request cannot be counted");
        }
        let model = request
            .get("model")
            .and_then(Value::as_str)
            .map(String::from);
        let hides_count = path.ends_with("/chat/completions") && ask_for_count(&mut request);
        let mut is_changed = hides_count;
        if !self.allows_provider_tools {
            if provider_tools::searches_the_web(&request) {
                return Err("this model searches the web; the user can allow that with \
                            --allow-provider-tools");
            }
            for name in provider_tools::take_out(&mut request) {
                tally::record(&mut lock(&self.tally).removed, name);
                is_changed = true;
            }
        }
        let body = if is_changed {
            Value::Object(request).to_string().into()
        } else {
            body
        };
        Ok(Screened {
            body,
            model,
            hides_count,
        })
    }
}

/// A streamed chat completion has no count unless its request asks for one. Returns whether that
/// had to be added.
fn ask_for_count(request: &mut Map<String, Value>) -> bool {
    // Some servers take any true-looking value.
    if matches!(
        request.get("stream"),
        None | Some(Value::Null | Value::Bool(false))
    ) {
        return false;
    }
    let options = request.entry("stream_options").or_insert(Value::Null);
    if !options.is_object() {
        *options = json!({});
    }
    std::mem::replace(&mut options["include_usage"], true.into()) != true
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
