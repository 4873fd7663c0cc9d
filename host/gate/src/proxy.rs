//! The egress proxy: CONNECT tunnels and plain HTTP, to allowed hosts only.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use axum::body::Body;
use hyper::body::Incoming;
use hyper::client::conn::http1::SendRequest;
use hyper::{Method, Request, Response, StatusCode, Uri};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use run_agent_base::lock;
use tokio::net::TcpStream;

use super::egress::{self, Policy, Refusal};
use super::gate::{SocketSource, Tasks, without_hop_headers};

const CONNECT_LIMIT: Duration = Duration::from_secs(20);
/// The most hosts of each kind that are recorded.
const MAX_RECORDED: usize = 200;

/// The user's own proxy, by the usual variables.
static UPSTREAM: LazyLock<Matcher> = LazyLock::new(Matcher::from_env);

#[derive(Clone, Default)]
pub struct Seen {
    /// Whether there were more hosts of either kind than are recorded.
    pub has_omitted: bool,
    pub allowed: BTreeSet<String>,
    /// Each with the `--allow-host` value that would let it through.
    pub refused: BTreeMap<String, String>,
}

impl Seen {
    fn note_allowed(&mut self, endpoint: &str) {
        if self.allowed.len() < MAX_RECORDED {
            self.allowed.insert(endpoint.into());
        }
        self.has_omitted |= !self.allowed.contains(endpoint);
    }

    fn note_refused(&mut self, endpoint: String, flag: String) {
        if self.refused.len() < MAX_RECORDED {
            self.refused.insert(endpoint.clone(), flag);
        }
        self.has_omitted |= !self.refused.contains_key(&endpoint);
    }
}

pub struct Proxy {
    pub policy: Mutex<Policy>,
    pub seen: Mutex<Seen>,
}

enum Route {
    Direct(Vec<SocketAddr>),
    Through(Box<Intercept>),
    /// To a server on the sandbox's own loopback, once.
    Inside(Mutex<Option<TcpStream>>),
}

fn text(status: StatusCode, message: String) -> Response<Body> {
    let mut response = Response::new(Body::from(format!("{message}\n")));
    *response.status_mut() = status;
    // Most clients show nothing else of a refused tunnel.
    if let Ok(reason) = hyper::ext::ReasonPhrase::try_from(message) {
        response.extensions_mut().insert(reason);
    }
    response
}

impl Proxy {
    pub async fn handle(
        &self,
        request: Request<Incoming>,
        inside: SocketSource,
        tasks: &Tasks,
    ) -> Result<Response<Body>, Response<Body>> {
        let tunnels = request.method() == Method::CONNECT;
        let host = request
            .uri()
            .host()
            .and_then(egress::normalize)
            .filter(|_| tunnels || request.uri().scheme_str() == Some("http"));
        let host = host.ok_or_else(|| {
            text(
                StatusCode::BAD_REQUEST,
                "run-agent: that is not a host to connect to".into(),
            )
        })?;
        let port = request
            .uri()
            .port_u16()
            .unwrap_or(if tunnels { 443 } else { 80 });
        let endpoint = egress::endpoint(&host, port);

        let route = match self.route(&host, port, tunnels).await {
            Ok(route) => {
                lock(&self.seen).note_allowed(&endpoint);
                route
            }
            Err(refusal) => connect_inside(inside, &host, port)
                .await
                .ok_or_else(|| self.refuse(&host, port, refusal))?,
        };
        let relayed = if tunnels {
            tunnel(request, &endpoint, route, tasks).await
        } else {
            forward(request, route, tasks).await
        };
        relayed.map_err(|error| {
            text(
                StatusCode::BAD_GATEWAY,
                format!("run-agent: {endpoint} is allowed, but cannot be reached: {error}"),
            )
        })
    }

    /// The name is resolved once, and the addresses that were judged are the ones that are used.
    async fn route(&self, host: &str, port: u16, tunnels: bool) -> Result<Route, Refusal> {
        lock(&self.policy).admit_name(host, port)?;
        // Behind a proxy, names often do not resolve here at all.
        let resolved =
            tokio::time::timeout(CONNECT_LIMIT, tokio::net::lookup_host((host, port))).await;
        let addresses: Vec<IpAddr> = resolved
            .into_iter()
            .flatten()
            .flatten()
            .map(|address| address.ip())
            .collect();
        let usable = lock(&self.policy).admit_addresses(&addresses, port)?;
        let destination = format!(
            "{}://{}",
            if tunnels { "https" } else { "http" },
            egress::endpoint(host, port)
        )
        .parse::<Uri>();
        let upstream = destination
            .ok()
            .and_then(|uri| UPSTREAM.intercept(&uri))
            .filter(|_| !usable.iter().any(IpAddr::is_loopback));
        Ok(upstream.map_or_else(
            || {
                Route::Direct(
                    usable
                        .iter()
                        .map(|&address| (address, port).into())
                        .collect(),
                )
            },
            |proxy| Route::Through(proxy.into()),
        ))
    }

    fn refuse(&self, host: &str, port: u16, refusal: Refusal) -> Response<Body> {
        let endpoint = egress::endpoint(host, port);
        let (why, flag) = match refusal {
            Refusal::NotAllowed if port == 80 || port == 443 => {
                ("it is not an allowed host".into(), host.to_owned())
            }
            Refusal::NotAllowed => ("it is not an allowed host".into(), endpoint.clone()),
            Refusal::Private(address) => (
                format!("it leads to the private address {address}"),
                egress::endpoint(&address.to_string(), port),
            ),
        };
        let message = format!(
            "run-agent refused {endpoint}: {why}. The user can allow it with --allow-host {flag}"
        );
        lock(&self.seen).note_refused(endpoint, flag);
        text(StatusCode::FORBIDDEN, message)
    }
}

/// Once one port of the host's loopback is allowed, clients send all of them to the proxy. The
/// others are still the sandbox's own.
async fn connect_inside(new_socket: SocketSource, host: &str, port: u16) -> Option<Route> {
    if !egress::is_loopback_name(host) || port == run_agent_base::paths::GATEWAY_ADDRESS.port() {
        return None;
    }
    let socket = std::net::TcpStream::from(
        tokio::task::spawn_blocking(move || new_socket())
            .await
            .ok()??,
    );
    socket.set_nonblocking(true).ok()?;
    let stream = tokio::net::TcpSocket::from_std_stream(socket)
        .connect((std::net::Ipv4Addr::LOCALHOST, port).into())
        .await
        .ok()?;
    Some(Route::Inside(Mutex::new(Some(stream))))
}

async fn connect(route: &Route) -> io::Result<TcpStream> {
    let connecting = async {
        match route {
            Route::Direct(addresses) if addresses.is_empty() => {
                Err(io::Error::other("its name does not resolve"))
            }
            Route::Direct(addresses) => TcpStream::connect(&addresses[..]).await,
            Route::Inside(stream) => lock(stream)
                .take()
                .ok_or(io::ErrorKind::NotConnected.into()),
            Route::Through(proxy) if proxy.uri().scheme_str() != Some("http") => Err(
                io::Error::other("only an http:// upstream proxy can be used"),
            ),
            Route::Through(proxy) => {
                TcpStream::connect((
                    proxy
                        .uri()
                        .host()
                        .unwrap_or_default()
                        .trim_matches(['[', ']']),
                    proxy.uri().port_u16().unwrap_or(80),
                ))
                .await
            }
        }
    };
    let stream = tokio::time::timeout(CONNECT_LIMIT, connecting).await??;
    stream.set_nodelay(true)?;
    Ok(stream)
}

/// Sends one request on a new connection.
async fn send(
    route: &Route,
    mut request: Request<Body>,
    tasks: &Tasks,
) -> io::Result<Response<Incoming>> {
    if let Route::Through(proxy) = route {
        request.headers_mut().extend(
            proxy
                .basic_auth()
                .map(|login| (hyper::header::PROXY_AUTHORIZATION, login.clone())),
        );
    }
    let (mut sender, connection): (SendRequest<Body>, _) =
        hyper::client::conn::http1::handshake(TokioIo::new(connect(route).await?))
            .await
            .map_err(io::Error::other)?;
    tasks.spawn(connection.with_upgrades());
    sender.send_request(request).await.map_err(io::Error::other)
}

async fn tunnel(
    request: Request<Incoming>,
    endpoint: &str,
    route: Route,
    tasks: &Tasks,
) -> io::Result<Response<Body>> {
    let mut far = match route {
        Route::Direct(_) | Route::Inside(_) => {
            tokio_util::either::Either::Left(connect(&route).await?)
        }
        Route::Through(_) => {
            let connect = Request::connect(endpoint)
                .header("host", endpoint)
                .body(Body::empty())
                .map_err(io::Error::other)?;
            let response = send(&route, connect, tasks).await?;
            if !response.status().is_success() {
                return Err(io::Error::other(format!(
                    "the upstream proxy answered {}",
                    response.status()
                )));
            }
            tokio_util::either::Either::Right(TokioIo::new(
                hyper::upgrade::on(response)
                    .await
                    .map_err(io::Error::other)?,
            ))
        }
    };
    tasks.spawn(async move {
        let mut near = TokioIo::new(
            hyper::upgrade::on(request)
                .await
                .map_err(io::Error::other)?,
        );
        tokio::io::copy_bidirectional_with_sizes(&mut near, &mut far, 64 << 10, 64 << 10).await
    });
    Ok(Response::new(Body::empty()))
}

async fn forward(
    request: Request<Incoming>,
    route: Route,
    tasks: &Tasks,
) -> io::Result<Response<Body>> {
    let (mut head, body) = request.into_parts();
    head.headers = without_hop_headers(head.headers);
    // The host that was judged is the one that the server is told.
    let authority = head
        .uri
        .authority()
        .and_then(|authority| authority.as_str().rsplit('@').next())
        .unwrap_or_default();
    head.headers
        .insert("host", authority.parse().map_err(io::Error::other)?);
    if !matches!(route, Route::Through(_)) {
        head.uri = head
            .uri
            .path_and_query()
            .map_or("/", |path| path.as_str())
            .parse()
            .map_err(io::Error::other)?;
    }
    let (mut head, body) = send(&route, Request::from_parts(head, Body::new(body)), tasks)
        .await?
        .into_parts();
    head.headers = without_hop_headers(head.headers);
    Ok(Response::from_parts(head, Body::new(body)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_that_leaves_a_host_out_says_so() {
        let mut seen = Seen::default();
        for port in (1..=MAX_RECORDED).chain([1]) {
            seen.note_allowed(&format!("a:{port}"));
            seen.note_refused(format!("b:{port}"), String::new());
        }
        assert!(!seen.has_omitted);
        let (mut allowing, mut refusing) = (seen.clone(), seen);
        allowing.note_allowed("c:1");
        refusing.note_refused("c:1".into(), String::new());
        assert!(allowing.has_omitted && refusing.has_omitted);
        assert_eq!(
            (allowing.allowed.len(), refusing.refused.len()),
            (MAX_RECORDED, MAX_RECORDED)
        );
    }
}
