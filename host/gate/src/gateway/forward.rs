//! Sending a request on with the real key, and streaming its reply back.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use hyper::{Response, StatusCode};
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};

use super::framing::{AwsEvents, WithoutCount};
use super::tally::Meter;
use super::{Gateway, provider_tools, refusal};
use crate::gate::without_hop_headers;
use crate::provider::{KeyKind, Route};

const MAX_ERROR_BYTES: usize = 1 << 20;
const LONGEST_SILENCE: Duration = Duration::from_secs(30 * 60);
const LONGEST_UNHEARD_SILENCE: Duration = Duration::from_secs(5);
const BETAS: &str = "anthropic-beta";
const SUBSCRIPTION_BETA: &str = "oauth-2025-04-20";
/// Nothing by which the sandbox could choose an account, a method or an encoding goes upstream.
const DROPPED_HEADERS: [&str; 13] = [
    "host",
    "content-length",
    "content-encoding",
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

/// Gateways and proxies take a request's destination, its key or its logging from such headers.
const ROUTING_HEADER_STARTS: [&str; 10] = [
    "cf-aig-",
    "forwarded",
    "helicone-",
    "x-bf-",
    "x-envoy-",
    "x-forwarded-",
    "x-litellm-",
    "x-original-",
    "x-portkey-",
    "x-rewrite-",
];

/// A request that has been screened and admitted.
pub struct Admitted {
    pub route: Route,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// Whether the gateway asked for a count that the agent does not expect.
    pub hides_count: bool,
    pub _place: OwnedSemaphorePermit,
}

/// Why no reply came.
struct Unanswered {
    problem: String,
    /// Whether the request certainly cost nothing.
    is_free: bool,
}

impl Unanswered {
    fn unsent(problem: impl ToString) -> Self {
        Self {
            problem: problem.to_string(),
            is_free: true,
        }
    }
}

impl Gateway {
    pub(super) async fn forward(
        self: Arc<Self>,
        request: Admitted,
        mut reply: oneshot::Sender<Response<Body>>,
    ) {
        let mut meter = Meter::new(
            request.route.infers.then_some(&self.tally),
            request.body.len(),
        );
        let answered = patiently(self.send_with_fresh_key(&request), reply.closed()).await;
        let answered = answered.unwrap_or_else(|| {
            Err(Unanswered {
                problem: "it did not answer in time".into(),
                is_free: false,
            })
        });
        match answered {
            Ok((response, _)) if response.status().is_success() => {
                stream(response, request.hides_count, meter, reply).await
            }
            Ok((response, key)) => {
                meter.set_counted(true);
                drop(reply.send(self.relay_error(response, key).await));
            }
            Err(Unanswered { problem, is_free }) => {
                meter.set_counted(is_free);
                let origin = self.upstream.base.origin().ascii_serialization();
                let message = format!("the model at {origin} cannot be reached: {problem}");
                drop(reply.send(refusal(StatusCode::BAD_GATEWAY, &message)));
                if is_free {
                    let _ = self.unreachable.set(message);
                }
            }
        }
    }

    /// Returns the reply, and the key that was sent. A key that a command printed may have expired,
    /// so once it is refused the request goes once more, with a new one.
    async fn send_with_fresh_key(
        &self,
        request: &Admitted,
    ) -> Result<(reqwest::Response, Option<String>), Unanswered> {
        let Some(source) = &self.upstream.key else {
            return Ok((self.send(request, None).await?, None));
        };
        let mut key = source.get().await.map_err(Unanswered::unsent)?;
        let mut response = self.send(request, Some(&key)).await?;
        if refuses_key(response.status()) {
            match source.renew(&key).await {
                Ok(fresh) if fresh != key => {
                    (response, key) = (self.send(request, Some(&fresh)).await?, fresh)
                }
                Ok(_) => {}
                Err(_) => self.renewal_failed.store(true, Ordering::Relaxed),
            }
        }
        if response.status().is_success() {
            source.note_accepted();
        }
        Ok((response, Some(key)))
    }

    async fn send(
        &self,
        request: &Admitted,
        key: Option<&str>,
    ) -> Result<reqwest::Response, Unanswered> {
        let client = self
            .client
            .get_or_try_init(async || crate::client(&self.upstream.base));
        let client = client.await.map_err(Unanswered::unsent)?;
        let headers = self.headers_for(request, key).map_err(Unanswered::unsent)?;
        let sent = client
            .post(request.route.url.clone())
            .headers(headers)
            .body(request.body.clone());
        sent.send().await.map_err(|error| Unanswered {
            is_free: error.is_connect(),
            problem: crate::describe(error),
        })
    }

    fn headers_for(
        &self,
        request: &Admitted,
        key: Option<&str>,
    ) -> Result<HeaderMap, hyper::http::Error> {
        let mut headers = without_hop_headers(request.headers.clone());
        remove_headers(&mut headers, may_steer);
        // It was screened as JSON, so it must be read as that.
        headers.insert("content-type", HeaderValue::from_static("application/json"));
        let has_beta = |value: &HeaderValue| {
            value
                .to_str()
                .is_ok_and(|list| list.contains(SUBSCRIPTION_BETA))
        };
        if self.upstream.kind == KeyKind::Subscription
            && !headers.get_all(BETAS).iter().any(has_beta)
        {
            headers.append(BETAS, HeaderValue::from_static(SUBSCRIPTION_BETA));
        }
        for (name, value) in self
            .upstream
            .credentials(key)
            .iter()
            .chain(&self.upstream.headers)
        {
            let (name, value) = (HeaderName::try_from(name)?, HeaderValue::try_from(value)?);
            // The agent's requests need the betas that it asked for too.
            if name == BETAS {
                headers.append(name, value);
            } else {
                headers.insert(name, value);
            }
        }
        headers.insert("accept-encoding", HeaderValue::from_static("identity"));
        Ok(headers)
    }

    /// An error may quote the key or the header that caused it.
    async fn relay_error(
        &self,
        response: reqwest::Response,
        key: Option<String>,
    ) -> Response<Body> {
        let secrets: Vec<&String> = key.iter().chain(&self.secrets).collect();
        let mut relayed = with_head_of(&response, Body::empty());
        let headers = relayed.headers_mut();
        headers.remove("content-length");
        if refuses_key(response.status()) {
            headers.insert("x-should-retry", HeaderValue::from_static("false"));
        }
        remove_headers(headers, |_, value| {
            secrets.iter().any(|secret| value.contains(*secret))
        });
        let body = crate::body(response, MAX_ERROR_BYTES, Duration::from_secs(30)).await;
        let text = String::from_utf8_lossy_owned(body.unwrap_or_default());
        relayed.map(|_| {
            secrets
                .iter()
                .fold(text, |text, secret| text.replace(*secret, "***"))
                .into()
        })
    }
}

fn remove_headers(headers: &mut HeaderMap, is_unwanted: impl Fn(&str, &str) -> bool) {
    let unwanted = headers.iter().filter(|(name, value)| {
        is_unwanted(name.as_str(), &String::from_utf8_lossy(value.as_bytes()))
    });
    for name in unwanted.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
        headers.remove(name);
    }
}

/// Whether the sandbox could use this header to steer a request that has the user's key. Other
/// headers pass, since the CLIs add some with each release.
fn may_steer(name: &str, value: &str) -> bool {
    let name = name.replace('_', "-");
    DROPPED_HEADERS.contains(&name.as_str())
        || ROUTING_HEADER_STARTS
            .iter()
            .any(|start| name.starts_with(start))
        || provider_tools::is_url(value)
}

fn refuses_key(status: StatusCode) -> bool {
    [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN].contains(&status)
}

/// Passes a reply on as it arrives, and reads it to its end even if the agent hangs up.
async fn stream(
    mut response: reqwest::Response,
    hides_count: bool,
    mut meter: Meter<'_>,
    reply: oneshot::Sender<Response<Body>>,
) {
    let media_type = response.headers().get("content-type");
    let is_aws = media_type.is_some_and(|value| {
        value
            .as_bytes()
            .starts_with(AwsEvents::MEDIA_TYPE.as_bytes())
    });
    let mut aws_events = is_aws.then(AwsEvents::default);
    let mut filter = hides_count.then(WithoutCount::default);

    let (pieces, mut unsent) = mpsc::channel::<std::io::Result<Bytes>>(2);
    let body = Body::from_stream(futures_util::stream::poll_fn(move |context| {
        unsent.poll_recv(context)
    }));
    let mut relayed = with_head_of(&response, body);
    if hides_count {
        relayed.headers_mut().remove("content-length");
    }
    let _ = reply.send(relayed);
    let end = loop {
        match patiently(response.chunk(), pieces.closed()).await {
            Some(Ok(Some(piece))) => {
                // Counted first, so that the tally is never behind what the agent has seen.
                match &mut aws_events {
                    Some(events) => events.feed(&piece, |json| meter.feed(json)),
                    None => meter.feed(&piece),
                }
                let piece = filter
                    .as_mut()
                    .map(|filter| filter.feed(&piece))
                    .unwrap_or(piece);
                let _ = pieces.send(Ok(piece)).await;
            }
            Some(Ok(None)) => break Ok(filter.map_or_default(|mut filter| filter.finish())),
            _ => {
                meter.set_counted(false);
                break Err(std::io::ErrorKind::UnexpectedEof.into());
            }
        }
    };
    let _ = pieces.send(end).await;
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
